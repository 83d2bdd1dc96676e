"""`SamplingParams` and `SamplingBatch`."""

import copy
import dataclasses
import enum
import json
import math
import pickle

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.rows import normal

import rowseed
from rowseed import SamplingBatch, SamplingParams

any_params = st.builds(
    SamplingParams,
    seed=st.integers(-(2**63), 2**64 - 1),
    temperature=st.floats(min_value=0),
    top_k=st.integers(-1, 2**22),
    top_p=st.floats(0, 1),
    min_p=st.floats(0, 1),
    filter_order=st.sampled_from(["top_k_first", "min_p_first", "joint"]),
    repetition_penalty=st.floats(0.1, 10),
    frequency_penalty=st.floats(-2, 2),
    presence_penalty=st.floats(-2, 2),
    logit_bias=st.dictionaries(st.integers(0, 39), st.floats(allow_nan=False), max_size=3),
)


@given(any_params)
def test_json_and_pickle_keep_every_value(params):
    assert SamplingParams.from_json(params.to_json()) == pickle.loads(pickle.dumps(params)) == params
    assert hash(params) == hash(dataclasses.replace(params))


@given(any_params)
def test_json_survives_a_reader_whose_numbers_are_doubles(params):
    read = json.loads(params.to_json(), parse_int=lambda text: int(float(text)), parse_constant=pytest.fail)
    assert SamplingParams.from_json(json.dumps(read)) == params
    assert (read["stream"], read["filter_order"]) == (1, params.filter_order)


def test_enums_and_numpy_scalars_are_stored_as_their_values():
    number, order = enum.Enum("Number", {"A": 7}, type=int), enum.Enum("Order", {"A": "joint"}, type=str)
    half = enum.Enum("Real", {"A": 0.5}, type=float)
    plain = SamplingParams(seed=7, top_k=7, top_p=0.5, filter_order="joint", logit_bias={7: 0.5})
    for seven, real in (number.A, half.A), (numpy.uint8(7), numpy.float32(0.5)):
        params = SamplingParams(seed=seven, top_k=seven, top_p=real, filter_order=order.A, logit_bias={seven: real})
        assert params.to_json() == plain.to_json() and pickle.loads(pickle.dumps(params)) == plain


def test_a_missing_seed_is_drawn_once_and_not_from_torch():
    torch.manual_seed(0)
    first = SamplingParams()
    torch.manual_seed(0)
    assert first.seed != SamplingParams().seed
    assert SamplingParams.from_json(first.to_json()).seed == first.seed


def test_it_is_frozen_and_copies_its_bias():
    bias = {3: 1.0}
    params = SamplingParams(logit_bias=bias)
    bias[3] = 2.0
    assert params.logit_bias == ((3, 1.0),)
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.seed = 1


def test_split_derives_seeds_and_keeps_the_rest():
    parent = SamplingParams(seed=5, top_k=3, logit_bias={1: 2})
    assert parent.split(3) == [dataclasses.replace(parent, seed=rowseed.derive_seed(5, i)) for i in range(3)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("seed", value) for value in (2**64, 1.5, "1")),
        *(("temperature", value) for value in (-1, math.nan, "1", torch.tensor(1.0))),
        ("top_k", 1.5),
        ("top_p", -0.5),
        ("min_p", 1.5),
        ("filter_order", 0),
        ("repetition_penalty", 0),
        ("frequency_penalty", math.inf),
        ("presence_penalty", math.nan),
        *(("logit_bias", value) for value in ({-1: 1}, {"a": 1}, {1: math.nan}, [(1, 1), (1, 2)], 5)),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"stream": 1, "seed": "1",}', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="unclosed brackets"),
        pytest.param(
            f'{{"stream": 1, "seed": {"[" * 800}{"]" * 800}}}', r"got `array` - at `\$.seed`", id="deep value"
        ),
        ("[]", "Expected `object`"),
        ('{"seed": "1"}', 'needs a "stream"'),
        ('{"stream": 1, "seed": null}', 'and a "seed"'),
        ('{"stream": 2, "seed": "1"}', "for stream 2"),
        ('{"stream": 1, "seed": 1.8446744073709552e19}', r"got `float` - at `\$.seed`"),
        ('{"stream": 1, "seed": "1", "topp": 0.5}', "unknown field `topp`"),
        ('{"stream": 1, "seed": "1", "top_k": 1, "top_k": 2}', '"top_k" twice'),
        ('{"stream": 1, "seed": "1", "top_p": "0,9"}', r"'0,9' - at `\$.top_p`"),
        ('{"stream": 1, "seed": "1", "top_p": -1}', "top_p must be at least 0"),
        ('{"stream": 1, "seed": "1", "logit_bias": {"a": 1}}', "a token id in logit_bias must be an integer"),
    ],
)
def test_bad_json_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams.from_json(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(encoding):
    text = '{\r\n\t"stream": 1,\r\n\t"seed": 42,\r\n\t"top_p": 0.9\r\n}\r\n'
    assert SamplingParams.from_json(text.encode(encoding)) == SamplingParams(seed=42, top_p=0.9)


@given(st.lists(any_params, min_size=1, max_size=4))
def test_a_batch_gives_each_request_the_results_of_its_own_settings(params):
    logits, history = normal(len(params), 40), torch.tensor([[1, 2, 2]] * len(params))
    batch = SamplingBatch(params, "cpu")
    tokens = batch.step(logits, history[:, :1], history[:, 1:], 3)
    for row, p in enumerate(params):
        alone = rowseed.apply_penalties(
            logits[row, None],
            history[:1, :1],
            history[:1, 1:],
            repetition=p.repetition_penalty,
            frequency=p.frequency_penalty,
            presence=p.presence_penalty,
            bias_tokens=torch.tensor([[token for token, _ in p.logit_bias]], dtype=torch.int64),
            bias_values=torch.tensor([[value for _, value in p.logit_bias]]),
        )
        settings = {name: getattr(p, name) for name in ("temperature", "top_k", "top_p", "min_p", "filter_order")}
        assert tokens[row] == rowseed.sample(alone, p.seed, 3, **settings)


def test_a_slot_is_replaced_in_place():
    with torch.inference_mode():
        batch = SamplingBatch([SamplingParams(seed=0, logit_bias={5: 100})] * 3, "cpu")
    seeds, top_k = batch.seed, batch._slots.columns["top_k"]
    batch[1] = arrival = SamplingParams(seed=2**64 - 1, top_k=4)
    assert (seeds.tolist(), top_k.tolist(), batch[1]) == ([0, -1, 0], [0, 4, 0], arrival)
    logits, index, none = torch.zeros(3, 40), torch.tensor([1, 0, -1]), torch.zeros(3, 0, dtype=torch.int64)
    tokens = batch.step(logits, none, none, 0, index)
    assert tokens.tolist() == [rowseed.sample(logits[:1], -1, 0, top_k=4), 5, rowseed.NO_TOKEN]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_copy_of_a_batch_has_working_slots_of_its_own(duplicate):
    batch = SamplingBatch([SamplingParams(seed=1), SamplingParams(seed=2)], "cpu", max_logit_bias=400)
    with torch.inference_mode():
        other = duplicate(batch)
    other[0] = SamplingParams(seed=3, top_k=4, logit_bias=dict.fromkeys(range(400), 1))
    assert (other.seed.tolist(), other._slots.columns["top_k"].tolist(), batch.seed.tolist()) == (
        [3, 2],
        [4, 0],
        [1, 2],
    )
    assert b"rowseed._" not in pickle.dumps(batch)


def test_a_batch_refuses_what_does_not_fit():
    batch = SamplingBatch([SamplingParams()] * 2, "cpu", max_logit_bias=1)
    for slot in -1, 2:
        with pytest.raises(IndexError, match=rf"slot must be in \[0, 2\), got {slot}"):
            batch[slot] = SamplingParams()
    with pytest.raises(ValueError, match="larger max_logit_bias"):
        batch[0] = SamplingParams(logit_bias={1: 1, 2: 2})
    with pytest.raises(TypeError, match=r"params\[0\] must be a SamplingParams, got dict"):
        SamplingBatch([{"seed": 1}], "cpu")
    with pytest.raises(ValueError, match="a row for each of the 2 slots, got 3"):
        batch.sample(torch.zeros(3, 5), 0)
