"""SGLang on a CPU, taking the requests of `workload`."""

import contextlib

import sglang
from engines import workload

ARGUMENTS = {
    "model_path": workload.MODEL,
    "dtype": "float32",
    "device": "cpu",
    "attention_backend": "torch_native",
    "disable_overlap_schedule": True,
    "max_total_tokens": 2048,
    "max_running_requests": 16,
    "context_length": 128,
}
CONFIRMED = "Sampling with rowseed on every worker: backend cpu"


def params(request, length=workload.LENGTH, **options):
    names = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
    return {
        **{name: getattr(request.params, name) for name in names},
        "top_k": request.params.top_k or -1,
        "sampling_seed": request.params.seed if request.seeded else None,
        "logit_bias": {str(token): value for token, value in request.params.logit_bias} or None,
        "max_new_tokens": length,
        "custom_params": workload.extra_settings(request.params),
        **options,
    }


class Engine:
    def __init__(self, kind=sglang.Engine, **arguments):
        self.engine = kind(**{**ARGUMENTS, **arguments})

    def generate(self, requests, all_params, **arguments):
        prompts = [list(request.prompt) for request in requests]
        return self.engine.generate(input_ids=prompts, sampling_params=all_params, **arguments)

    def run(self, requests, length=workload.LENGTH, **options):
        results = self.generate(requests, [params(request, length, **options) for request in requests])
        return [result["output_ids"] for result in results]

    def scores(self, requests):
        """Each request's tokens, and for each step the log-probabilities of its token, the best 3 and ids 7 and 11."""
        asked = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [7, 11]}
        for result in self.generate(requests, [params(request, 6) for request in requests], **asked):
            parts = [result["meta_info"][f"output_{name}_logprobs"] for name in ("token", "top", "token_ids")]
            steps = zip(*parts, strict=True)
            reported = [{token: score for score, token, _ in [drawn, *best, *ids]} for drawn, best, ids in steps]
            assert all({7, 11} <= scores.keys() for scores in reported)
            yield result["output_ids"], reported

    def scored(self, request, length):
        [result] = self.generate([request], [params(request, length)], return_logprob=True, logprob_start_len=0)
        of_prompt, of_output = (result["meta_info"][f"{side}_token_logprobs"] for side in ("input", "output"))
        return [entry[0] for entry in of_prompt[1:]], result["output_ids"], [entry[0] for entry in of_output]

    def regex(self, pattern):
        return {"regex": pattern}

    def extra(self, settings):
        return {"custom_params": settings}


@contextlib.contextmanager
def started(**arguments):
    engine = Engine(**arguments)
    try:
        yield engine
    finally:
        engine.engine.shutdown()
