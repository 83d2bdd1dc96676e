"""vLLM on a CPU, taking the requests of `workload`."""

import contextlib
import logging.handlers
import math

import pytest
import vllm
from engines import workload
from engines.contract import assert_scores
from vllm.platforms.cpu import CpuPlatform
from vllm.sampling_params import StructuredOutputsParams

ARGUMENTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 2**28,
    "compilation_config": {"custom_ops": ["none"]},
    "worker_cls": "torch_ops_worker.Worker",
}
CONFIRMED = "Sampling with rowseed on every worker: backend cpu, filter order top_k_first"
NGRAM_DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def sampling_arguments(request, length=workload.LENGTH):
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
    return {
        **{name: getattr(request.params, name) for name in names},
        "seed": request.params.seed if request.seeded else None,
        "logit_bias": dict(request.params.logit_bias) or None,
        "max_tokens": length,
    }


def params(request, length=workload.LENGTH, **options):
    options = {"extra_args": workload.extra_settings(request.params), **options}
    return vllm.SamplingParams(**sampling_arguments(request, length), **options)


def with_no_token(request, length, **options):
    """Settings whose only allowed token is a bad word."""
    return params(request, length, allowed_token_ids=workload.tokenizer().encode(" cat"), bad_words=["cat"], **options)


def prompt(request):
    return {"prompt_token_ids": list(request.prompt)}


class Engine:
    def __init__(self, **arguments):
        self.llm = vllm.LLM(**{"model": workload.MODEL, "disable_log_stats": False, **ARGUMENTS, **arguments})

    def generate(self, requests, all_params):
        results = self.llm.generate([prompt(request) for request in requests], all_params, use_tqdm=False)
        return [sample for result in results for sample in result.outputs]

    def samples(self, requests, length=workload.LENGTH, **options):
        return self.generate(requests, [params(request, length, **options) for request in requests])

    def run(self, requests, length=workload.LENGTH, **options):
        return [list(sample.token_ids) for sample in self.samples(requests, length, **options)]

    def scored(self, request, length):
        asked = params(request, length, logprobs=0, prompt_logprobs=0)
        [result] = self.llm.generate([prompt(request)], asked, use_tqdm=False)
        steps = zip(result.prompt_logprobs[1:], request.prompt[1:], strict=True)
        [sample] = result.outputs
        of_output = [step[token] for step, token in zip(reported(sample), sample.token_ids, strict=True)]
        return [step[token].logprob for step, token in steps], list(sample.token_ids), of_output

    def regex(self, pattern):
        return {"structured_outputs": StructuredOutputsParams(regex=pattern)}

    def extra(self, settings):
        return {"extra_args": settings}

    def count(self, name):
        return sum(metric.value for metric in self.llm.get_metrics() if metric.name == f"vllm:{name}")


def reported(sample):
    return [{token: entry.logprob for token, entry in step.items()} for step in sample.logprobs]


def assert_logprobs_mode(engine):
    """The scores of the best tokens, of chosen ones, and of a request with no token are those of the engine's mode."""
    mode, requests = engine.llm.model_config.logprobs_mode, workload.all_requests()[5:]
    processed = mode.startswith("processed")
    *samples, chosen, ended = engine.generate(
        [*requests, *requests[:2]],
        [
            *(params(request, 6, logprobs=3) for request in requests),
            params(requests[0], 1, logprob_token_ids=[7, 9]),
            with_no_token(requests[1], 1, logprobs=1),
        ],
    )
    for request, sample in zip(requests, samples, strict=True):
        meaning = {"processed": processed, "filtered": True, "normalised": mode.endswith("logprobs")}
        assert_scores(request, list(sample.token_ids), reported(sample), **meaning)

    first, [scores] = samples[0].token_ids[0], reported(chosen)
    assert scores.keys() == {first, 7, 9}
    assert scores[first] == pytest.approx(reported(samples[0])[0][first], abs=1e-3)
    assert (scores[7] == -math.inf) == processed
    assert (reported(ended)[0][workload.END] == -math.inf) == processed


def allow_async_scheduling(monkeypatch):
    """It is the default on a GPU. The CPU platform turns it off."""
    check = CpuPlatform.check_and_update_config

    def keep_it(config):
        check(config)
        config.scheduler_config.async_scheduling = True

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_it))


@contextlib.contextmanager
def logged():
    """The messages of rowseed's logger."""
    handler, logger = logging.handlers.BufferingHandler(100), logging.getLogger("vllm.rowseed")
    logger.addHandler(handler)
    messages = []
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]


@contextlib.contextmanager
def started(**arguments):
    engine = Engine(**arguments)
    try:
        yield engine
    finally:
        engine.llm.llm_engine.engine_core.shutdown()
