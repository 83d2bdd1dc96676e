"""The requests that every engine is given, and their tokens from decoding each alone with `rowseed.sample`."""

import dataclasses
import functools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rowseed
from rowseed import SamplingParams

MODEL = "distilbert/distilgpt2"
END = 50256
LENGTH = 32

# No penalty here counts only the output, so any of these can move to another engine half-way.
_MOVABLE = [
    ("The capital of France is", dict(seed=0)),
    ("Once upon a time, in a village at the edge of a very old forest, there lived", dict(seed=1, temperature=0.7)),
    ("def fibonacci(n):", dict(seed=-2, temperature=1.2, top_k=40)),
    ("In the news today,", dict(seed=2**63 - 1, top_p=0.9)),
    ("My favourite recipe calls for", dict(seed=2**40 + 5, temperature=1.1, min_p=0.05)),
    ("The three filters", dict(seed=6, temperature=1.5, top_k=30, top_p=0.7, min_p=0.1)),
    ("one two three one two three one two three one", dict(seed=7, temperature=0.0)),
    ("red green blue, red green blue, red green", dict(seed=8, temperature=0.6, top_k=5)),
    ("It is what it is, and it is", dict(seed=9, top_p=0.95, repetition_penalty=1.3, logit_bias={262: 3, 11: -20})),
]
_COUNTING = ("A list of words:", dict(seed=10, temperature=0.5, frequency_penalty=0.8, presence_penalty=0.4))
# The samplers that the engines lack, by the settings of their own requests and the extra ones. The prompts repeat
# themselves, so that DRY has work and drafts are found.
_WITH_OTHER_SAMPLERS = [
    (
        "red green blue, red green blue, red green",
        dict(seed=11, temperature=0.8, repetition_penalty=1.1, frequency_penalty=0.2, presence_penalty=0.1),
        dict(dry_multiplier=0.8, dry_breakers=(11,), xtc_probability=0.5),
    ),
    (
        "one two three one two three one two",
        dict(seed=12, temperature=0.7, top_k=20, presence_penalty=0.5),
        dict(no_repeat_ngram_size=4, typical_p=0.9, samplers=("top_k", "typical", "temperature", "penalties")),
    ),
    ("to be or not to be or not to be or", dict(seed=13, temperature=1.4), dict(dynatemp_range=0.9, top_n_sigma=1.5)),
]
_EXTRA_NAMES = {name for _, _, extra in _WITH_OTHER_SAMPLERS for name in extra}


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    params: SamplingParams
    seeded: bool = True

    def changed(self, **settings):
        return Request(self.prompt, dataclasses.replace(self.params, **settings))

    def after(self, output):
        return Request((*self.prompt, *output), self.params)

    def split(self, n):
        return [Request(self.prompt, params) for params in self.params.split(n)]


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@functools.cache
def language_model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def request(text, **settings):
    return Request(tuple(tokenizer().encode(text)), SamplingParams(**settings))


def movable_requests():
    return [request(text, **settings) for text, settings in _MOVABLE]


def all_requests():
    return [*movable_requests(), request(_COUNTING[0], **_COUNTING[1])]


def with_other_samplers():
    return [request(text, **own, **extra) for text, own, extra in _WITH_OTHER_SAMPLERS]


def extra_settings(params):
    """For `vllm_xargs` or `custom_params`, as JSON has them."""
    off = SamplingParams()
    given = {name: getattr(params, name) for name in _EXTRA_NAMES if getattr(params, name) != getattr(off, name)}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()} or None


def settings(params):
    return {name: getattr(params, name) for name in ("temperature", "top_k", "top_p", "min_p", "filter_order")}


def penalised(request, output, logits):
    params = request.params
    return rowseed.apply_penalties(
        logits,
        torch.tensor([request.prompt]),
        torch.tensor([output], dtype=torch.int64),
        repetition=params.repetition_penalty,
        frequency=params.frequency_penalty,
        presence=params.presence_penalty,
        bias_tokens=torch.tensor([[token for token, _ in params.logit_bias]], dtype=torch.int64),
        bias_values=torch.tensor([[value for _, value in params.logit_bias]]),
    )


def processed(request, output, logits, filtered):
    """The penalised logits over the temperature. Engines report a greedy request's unscaled and unfiltered."""
    scores = penalised(request, output, logits)
    if request.params.temperature == 0:
        return scores
    if filtered:
        scores = rowseed.filter_logits(scores, **settings(request.params))
    return scores / request.params.temperature


def draw(request, output, logits, allowed=None):
    """The token that follows `output`, from the model's [1, V] logits."""
    offset = len(request.prompt) + len(output)
    if extra_settings(request.params):
        history = rowseed.History(torch.tensor([request.prompt]), torch.tensor([output], dtype=torch.int64))
        batch = rowseed.SamplingBatch([request.params], "cpu")
        return batch.sample(logits, offset, history=history, allowed=allowed, backend="torch").item()
    scores = penalised(request, output, logits)
    return rowseed.sample(scores, request.params.seed, offset, allowed=allowed, **settings(request.params)).item()


@functools.cache
@torch.no_grad()
def decode_alone(request, length=LENGTH, model=None, end=END):
    model = model or language_model()
    output, fed, cache = [], request.prompt, {}
    while len(output) < length and end not in output:
        step = model(torch.tensor([fed]), use_cache=True, **cache)
        name = "cache" if "cache" in step else "past_key_values"  # renamed within transformers 5
        cache = {name: step[name]}
        output.append(draw(request, output, step.logits[:, -1]))
        fed = output[-1:]
    return output


def expected(requests, length=LENGTH):
    return [decode_alone(request, length) for request in requests]


@torch.no_grad()
def logits_before(request, output):
    """The model's [len(output), V] logits before each token of `output`."""
    return language_model()(torch.tensor([[*request.prompt, *output[:-1]]])).logits[0, -len(output) :]


def left_padded(requests, pad=END):
    width = max(len(request.prompt) for request in requests)
    ids = [[pad] * (width - len(request.prompt)) + list(request.prompt) for request in requests]
    mask = [[0] * (width - len(request.prompt)) + [1] * len(request.prompt) for request in requests]
    return torch.tensor(ids), torch.tensor(mask)


def on_transformers(requests, length=LENGTH, model=None, end=END, **kwargs):
    """Each sequence's output, up to its end token, from one batch."""
    from rowseed.integrations.transformers import generate

    ids, mask = left_padded(requests, end)
    params = [request.params for request in requests]
    model = model or language_model()
    rows = generate(model, ids, params, attention_mask=mask, max_new_tokens=length, eos_token_id=end, **kwargs)
    return [row[: row.index(end) + 1] if end in row else row for row in rows[:, ids.shape[1] :].tolist()]
