"""vLLM on a CPU, taking the requests of `workload`."""

import contextlib
import math

import pytest
import vllm
from engines import workload
from engines.contract import assert_scores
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
    return vllm.SamplingParams(**sampling_arguments(request, length), **options)


def with_no_token(request, length, **options):
    """Settings whose only allowed token is a bad word."""
    return params(request, length, allowed_token_ids=workload.tokenizer().encode(" cat"), bad_words=["cat"], **options)


def prompt(request):
    return {"prompt_token_ids": list(request.prompt)}


class Engine:
    def __init__(self, **arguments):
        self.llm = vllm.LLM(workload.MODEL, disable_log_stats=False, **{**ARGUMENTS, **arguments})

    def generate(self, requests, all_params):
        results = self.llm.generate([prompt(request) for request in requests], all_params, use_tqdm=False)
        return [sample for result in results for sample in result.outputs]

    def samples(self, requests, length=workload.LENGTH, **options):
        return self.generate(requests, [params(request, length, **options) for request in requests])

    def run(self, requests, length=workload.LENGTH, **options):
        return [list(sample.token_ids) for sample in self.samples(requests, length, **options)]

    def regex(self, pattern):
        return {"structured_outputs": StructuredOutputsParams(regex=pattern)}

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


@contextlib.contextmanager
def started(**arguments):
    engine = Engine(**arguments)
    try:
        yield engine
    finally:
        engine.llm.llm_engine.engine_core.shutdown()
