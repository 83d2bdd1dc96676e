"""Programs keep working, and what users stored keeps opening. Add to tests/stored, but never change what is there."""

import dataclasses
import importlib
import inspect
import json
import math
import pickle
import re
from pathlib import Path

import pytest
import torch

import rowseed
from rowseed import SamplingParams
from rowseed._cli import main
from rowseed._runs.record import Record

STORED = Path(__file__).parents[1] / "stored"
MODULES = (
    "rowseed",
    "rowseed.filters",
    "rowseed.distributed",
    "rowseed.integrations.transformers",
    "rowseed.integrations.trl",
    "rowseed.integrations.flashinfer",
    "rowseed.integrations.lm_eval",
    "rowseed.jax",
    "rowseed.integrations.sglang_jax",
)
PARAMS = [
    SamplingParams(seed=0),
    SamplingParams(seed=2**64 - 1, temperature=0.95, top_k=50, top_p=0.9, min_p=0.01, filter_order="min_p_first"),
    SamplingParams(seed=-(2**63), temperature=math.inf, top_k=-1, top_p=0.5, filter_order="joint"),
    SamplingParams(
        seed=2**53 + 1,
        repetition_penalty=1.3,
        frequency_penalty=-0.25,
        presence_penalty=0.1,
        logit_bias={7: -math.inf, 300: 4.5},
    ),
]


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [f"{p.kind.name.lower()} {p.replace(annotation=p.empty)}" for p in listed]


def public_surface():
    """Each public name, and its parameters if it has any."""
    surface = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            surface[path] = parameters(value) if callable(value) else [repr(value)]
            if inspect.isclass(value):
                fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
                surface |= {f"{path}.{field}": [] for field in fields}
                for key, member in vars(value).items():
                    if not key.startswith("_") or key in ("__call__", "__len__", "__getitem__", "__setitem__"):
                        surface[f"{path}.{key}"] = parameters(member) if inspect.isfunction(member) else []
    return surface


def draws(params):
    logits = (torch.arange(1000) * 37 % 101 / 16).expand(len(params), -1)
    batch, history = rowseed.SamplingBatch(params, "cpu"), torch.arange(30).expand(len(params), -1) * 11
    return [batch.step(logits, history[:, :10], history[:, 5:], offset).tolist() for offset in range(8)]


def test_the_public_surface_is_the_stored_one():
    """A new name, or a new parameter with a default, goes into the file. One that leaves is in CHANGELOG.md."""
    assert public_surface() == json.loads((STORED / "signatures.json").read_text())


@pytest.mark.parametrize(("command", "flags"), json.loads((STORED / "flags.json").read_text()).items())
def test_a_command_keeps_its_flags(command, flags, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) == set(flags)


def test_stored_json_opens_and_draws_the_stored_tokens():
    params = [SamplingParams.from_json(line) for line in (STORED / "params-1.jsonl").read_text().splitlines()]
    assert params == PARAMS
    assert draws(params) == json.loads((STORED / "tokens-1.json").read_text())


@pytest.mark.parametrize("form", ["protocol-2", "protocol-5", "by-new"])
def test_a_stored_pickle_opens(form):
    assert pickle.loads((STORED / f"params-1.{form}.pickle").read_bytes()) == PARAMS


@pytest.mark.parametrize("form", ["by-class", "by-new"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_stored_checkpoint_opens(form, weights_only):
    """A pickle names either the class or `rowseed._new`. Both must lead to the class, wherever its source is."""
    stored = torch.load(STORED / f"checkpoint-1.{form}.pt", weights_only=weights_only)
    assert list(stored["batch"]) == PARAMS and stored["batch"].seed[1] == -1
    assert stored["drawn"].ranks.tolist() == [1, 1] and stored["verified"].accepted.tolist() == [1]


def test_a_new_pickle_names_no_private_module():
    drawn = rowseed.sample_with_logprobs(torch.eye(2), 1, 0)
    assert b"rowseed._" not in pickle.dumps([drawn, rowseed.SamplingBatch(PARAMS, "cpu")])


def test_the_source_of_each_public_name_can_be_inspected():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            assert not callable(getattr(module, name)) or name in inspect.getsource(getattr(module, name))


def test_a_stored_record_of_generate_opens_whole():
    stored = (STORED / "record-1.json").read_bytes()
    assert json.loads(Record.from_json(stored).to_json()) == json.loads(stored)
