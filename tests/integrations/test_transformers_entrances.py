"""Pipelines and continuous batching give the tokens of decoding each request alone."""

import contextlib

import pytest
import tokenizers
import torch
import transformers
from engines.workload import Request
from integrations.small_models import END, LENGTH, PARAMS, REQUESTS, VOCAB, alone, small_gpt2, together
from integrations.test_transformers_settings import CHANGES_THE_RESULT, PASSED_ON
from transformers import ContinuousBatchingConfig, GenerationConfig

from rowseed import SamplingParams
from rowseed.integrations.transformers import continuous_batching, run_pipeline

SERVED = {"max_new_tokens", "eos_token_id", "suppress_tokens", "pad_token_id", "bos_token_id"}
TEXTS = [" ".join(map(str, request.prompt)) for request in REQUESTS]
WITHOUT_HISTORY = [
    request.changed(repetition_penalty=1, frequency_penalty=0, presence_penalty=0) for request in REQUESTS
]


def pipeline(**kwargs):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(VOCAB)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=str(END))
    arguments = {"tokenizer": tokenizer, "device": "cpu", "return_full_text": False, **kwargs}
    return transformers.pipeline("text-generation", small_gpt2(), **arguments)


def tokens_of(outputs):
    texts = [sample["generated_text"] for samples in outputs for sample in samples]
    return [[int(word) for word in text.split()] for text in texts]


def wanted(requests):
    return [[token for token in output if token != END] for output in alone(small_gpt2(), requests)]


@pytest.mark.parametrize("batch_size", [1, 2, 3, 8])
def test_a_pipeline_with_any_batch_size(batch_size):
    pipe = pipeline()
    model = pipe.model
    assert tokens_of(run_pipeline(pipe, TEXTS, PARAMS, batch_size=batch_size, max_new_tokens=LENGTH)) == wanted(
        REQUESTS
    )
    assert pipe.model is model


def test_a_pipeline_with_a_stream_of_inputs_and_several_samples():
    arguments = {"batch_size": 3, "max_new_tokens": LENGTH, "num_return_sequences": 2}
    outputs = run_pipeline(pipeline(), (text for text in TEXTS), PARAMS, **arguments)
    assert tokens_of(outputs) == wanted([child for request in REQUESTS for child in request.split(2)])


@pytest.mark.parametrize(
    ("built_with", "params", "arguments", "message"),
    [
        ({}, PARAMS[:3], {}, "params has 3 entries, but the pipeline has come to row 4"),
        ({}, PARAMS * 2, {}, "params has 8 entries, but the pipeline generated from 4"),
        ({}, PARAMS, {"temperature": 0.7}, "temperature"),
        ({}, PARAMS, {"generation_config": GenerationConfig(do_sample=False)}, "do_sample"),
        ({}, PARAMS, {"generation_config": GenerationConfig(do_sample=True, temperature=0.7)}, "temperature"),
        ({}, PARAMS, {"generation_config": GenerationConfig(do_sample=True, top_k=50)}, "top_k"),
        ({"top_k": 3}, PARAMS, {}, "top_k"),
    ],
)
def test_a_pipelines_refusals(built_with, params, arguments, message):
    with pytest.raises(ValueError, match=message):
        run_pipeline(pipeline(**built_with), TEXTS, params, batch_size=2, max_new_tokens=1, **arguments)


@contextlib.contextmanager
def started(config=None, **batching):
    batching = ContinuousBatchingConfig(**{"num_blocks": 16, "max_batch_tokens": 32, **batching})
    model = small_gpt2()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=2.0)
    manager = continuous_batching(model, config, continuous_batching_config=batching)
    manager.start()
    try:
        yield manager
    finally:
        manager.stop()


def results(manager, requests):
    names = [manager.add_request(list(r.prompt), max_new_tokens=LENGTH, params=r.params) for r in requests]
    done = {result.request_id: result for result in (manager.get_result(timeout=120) for _ in names)}
    assert [done[name].error for name in names] == [None] * len(names)
    return [done[name].generated_tokens for name in names]


@pytest.mark.parametrize("batching", [{}, {"max_batch_tokens": 4}], ids=["whole prompts", "chunked prefill"])
def test_continuous_batching_with_a_seed_for_each_request(batching):
    expected = alone(small_gpt2(), WITHOUT_HISTORY)
    with started(**batching) as manager:
        assert results(manager, WITHOUT_HISTORY) == expected
        state = torch.get_rng_state()  # transformers' thread seeds it when it starts
        assert results(manager, WITHOUT_HISTORY[::-1]) == expected[::-1]
        assert torch.equal(torch.get_rng_state(), state)


def test_continuous_batching_runs_the_configs_processors_first():
    with started(GenerationConfig(suppress_tokens=list(range(VOCAB)), eos_token_id=7)) as manager:
        assert results(manager, WITHOUT_HISTORY[:1]) == [[7]]  # no token is left, so it gets its end token


def test_several_requests_at_once_and_the_model_s_end_token():
    expected = alone(small_gpt2(), WITHOUT_HISTORY)
    with started(GenerationConfig(max_new_tokens=LENGTH)) as manager:
        assert manager.generation_config.eos_token_id == END
        prompts, params = zip(*((list(r.prompt), r.params) for r in WITHOUT_HISTORY), strict=True)
        names = manager.add_requests(prompts, params=params)
        done = {
            result.request_id: result.generated_tokens for result in (manager.get_result(timeout=120) for _ in names)
        }
    assert [done[name] for name in names] == expected


@pytest.mark.parametrize("name", sorted({*CHANGES_THE_RESULT, "stop_strings"} - SERVED))
def test_continuous_batching_refuses_what_it_would_ignore(name):
    config = GenerationConfig()
    setattr(config, name, PASSED_ON[name][0])
    with pytest.raises(ValueError, match=name), started(config):
        pass


def test_continuous_batchings_refusals():
    for config, batching, message in [
        (GenerationConfig(do_sample=True, temperature=0.5), {}, "temperature"),
        (GenerationConfig(do_sample=True, typical_p=0.5), {}, "typical_p"),
        (GenerationConfig(do_sample=True, num_return_sequences=2), {}, "num_return_sequences"),
        (None, {"return_logprobs": True}, "return_logprobs"),
    ]:
        with pytest.raises(ValueError, match=message), started(config, **batching):
            pass
    with started() as manager:
        with pytest.raises(TypeError, match="each request needs params="):
            manager.add_request([1, 2])
        with pytest.raises(ValueError, match="one SamplingParams for 2 rows"):
            manager.add_requests([[1, 2]] * 2, params=PARAMS[0])
        for settings in {"presence_penalty": 1}, {"min_tokens": 1}, {"dry_multiplier": 1}:
            with pytest.raises(ValueError, match="no history"):
                manager.add_request([1, 2], params=SamplingParams(**settings))
        with pytest.raises(ValueError, match="logit_bias"):
            manager.add_request([1, 2], params=SamplingParams(logit_bias={VOCAB: 1}))


def test_continuous_batching_gives_its_slots_to_new_requests_with_any_filter():
    params = SamplingParams(seed=1, typical_p=0.8, xtc_probability=0.5, xtc_threshold=0.05).split(7)
    requests = [Request((5, 6), own) for own in params]
    with started(max_requests_per_batch=2) as manager:
        assert results(manager, requests) == together(small_gpt2(), requests)
