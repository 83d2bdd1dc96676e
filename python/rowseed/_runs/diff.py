"""Where the samples of two runs part, and why."""

from typing import NamedTuple

from rowseed._requests.samplers import order_of

from .samples import Sample, common, differences
from .source import WEIGHTS, differing

_NEAR_TIE = 0.5  # nats; bfloat16 moves a logit of 16 to 32 by up to 0.06, and a deep model by a few times that


class Parting(NamedTuple):
    position: int  # of the first token that differs, from 0
    cause: str  # "prompt", "settings", "weights" or "logits"
    detail: str
    tokens: list[int | None]  # of each run; None past its end
    leads: list[float | None]


def parting(a: Sample, b: Sample) -> Parting | None:
    if a.tokens == b.tokens:
        return None
    at = common(a.tokens, b.tokens)
    tokens = [it.tokens[at] if at < len(it.tokens) else None for it in (a, b)]
    leads = [it.leads[at] if it.leads and at < len(it.leads) else None for it in (a, b)]
    if a.prompt_tokens != b.prompt_tokens:
        cause, detail = "prompt", f"they differ from token {common(a.prompt_tokens, b.prompt_tokens)} on"
    elif None in tokens:
        limits = differences(a, b, ("max_new_tokens", "stop", "end_tokens"))
        cause, detail = "settings", "; ".join(["one run stops earlier", *limits])
    elif settings := differences(_in_effect(a), _in_effect(b), ("params",)):
        cause, detail = "settings", "; ".join(settings)
    elif (sources := differing(a, b)) and sources[0] in WEIGHTS:
        cause, detail = "weights", "; ".join(differences(a, b, sources))
    elif a.batch_invariant and not sources:
        cause, detail = (
            "logits",
            "both runs are batch-invariant, so one was edited, or its weights are not as it states",
        )
    else:
        closeness = _closeness(leads, a.leads is not None or b.leads is not None)
        cause, detail = "logits", "; ".join([*differences(a, b, sources), closeness])
    return Parting(at, cause, detail, tokens, leads)


def _in_effect(sample: Sample) -> Sample:
    """Without what cannot change a token."""
    params, on = sample.params, order_of(sample.params)
    idle: dict[str, object] = {"seed": params.seed % (1 << 64), "top_k": max(params.top_k, 0)}
    if params.temperature == 0 and "xtc" not in on and not params.dynatemp_range:
        idle["seed"] = 0
        if "typical" not in on:  # only it can drop the likeliest token
            idle |= {"top_k": 0, "top_p": 1, "min_p": 0, "filter_order": "top_k_first"}
    if "top_p" not in on or {"min_p_first": "min_p", "joint": "top_k"}.get(params.filter_order) not in on:
        idle["filter_order"] = "top_k_first"
    return sample.with_settings(**idle)


def _closeness(leads: list[float | None], recorded: bool) -> str:
    if not recorded:
        return "neither run has leads"
    known = [lead for lead in leads if lead is not None]
    words = f"leads of {' and '.join(f'{lead:.3g}' for lead in known)} nats" if known else "no runner-up"
    if known and max(known) < _NEAR_TIE:
        return f"{words}: a near tie, which rounding can turn"
    return f"{words}: the logits moved far, or a token crossed a filter's edge"
