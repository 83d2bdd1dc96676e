"""Generation that keeps what a trainer needs of each step, and no logits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import rowseed
from rowseed import RolloutResult, SamplingParams
from rowseed._core.batch import Mode

from ._generate import generate_from
from ._rows import Draw
from ._run import unfinished_rows
from ._settings import Settings

_OUTPUTS = ["return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states"]
# transformers' own settings that change the odds of live tokens before rowseed sees the logits.
_REWEIGHTINGS = ["sequence_bias", "guidance_scale", "encoder_repetition_penalty", "exponential_decay_length_penalty"]


def rollout(
    model: Any,
    input_ids: Tensor | None,
    params: SamplingParams | Sequence[SamplingParams],
    *,
    attention_mask: Tensor | None = None,
    mode: Mode = "filtered",
    kept_width: int | None = None,
    **generate_kwargs: Any,
) -> RolloutResult:
    """The new tokens of `generate`, with their log-probabilities and kept sets.

    A row ends with its end-of-sequence token, or where a stopping criterion ends it. One that had no token to draw
    gets the end-of-sequence token, with a log-probability of NaN.

    Args:
        model: a transformers model that can generate.
        input_ids: [B, P], the prompts, padded on the left; None if the input comes as a keyword.
        params: one `SamplingParams` for each row.
        attention_mask: 0 at padding.
        mode: "filtered" is the distribution that the token was drawn from. "raw" scores the logits before the bias, the
            penalties and the filters, and "scaled" scores those over `params.temperature`, as a trainer does.
        kept_width: the most ids that a kept set may have, or None to record none. A larger set is an error. So are, in
            the "filtered" mode, a finite bias, a penalty and a dynamic temperature, which no replay would apply.
        **generate_kwargs: as for `generate`, but without its other outputs.

    Example:
        >>> from transformers import AutoModelForCausalLM
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> prompt = torch.tensor([[7454, 2402, 257, 640]])  # "Once upon a time"
        >>> drawn = rollout(model, prompt, rowseed.SamplingParams(seed=1, top_k=8), kept_width=8, max_new_tokens=3)
        >>> drawn.logprobs.shape, (drawn.kept_tokens == drawn.tokens[..., None]).any(-1)
        (torch.Size([1, 3]), tensor([[True, True, True]]))
    """
    if refused := [name for name in _OUTPUTS if generate_kwargs.get(name)]:
        raise ValueError(f"rollout cannot return what {refused[0]} asks for: use generate")
    if attention_mask is not None:
        generate_kwargs["attention_mask"] = attention_mask
    settings = Settings(model, generate_kwargs)
    reweighted = [name for name in _REWEIGHTINGS if settings[name] not in (None, 1)]
    if reweighted and (kept_width or mode != "filtered"):
        raise ValueError(f"{reweighted[0]} changes the logits, so a replay on the model's would differ: pass None")

    def measure(draw: Draw) -> list[Tensor]:
        if kept_width and mode == "filtered" and any(map(_reweights, draw.batch)):
            raise ValueError(
                "a replay of kept sets applies no bias, penalty or dynamic temperature, so its log-probabilities "
                'would not be the rollout\'s: record mode="scaled" without kept_width'
            )
        arguments: dict[str, Any] = {"history": draw.history, "mode": mode, "kept_width": kept_width}
        drawn = draw.batch.sample_with_logprobs(draw.logits, draw.offset, **arguments)
        logprobs = drawn.logprobs
        if mode == "scaled":  # the batch's own come after its bias and penalties
            temperatures = [own.temperature for own in draw.batch]
            logprobs = rowseed.logprobs(draw.logits, draw.tokens, mode=mode, temperature=temperatures)
        return [logprobs] if drawn.kept_tokens is None else [logprobs, drawn.kept_tokens]

    tokens, (logprobs, *kept) = record(model, input_ids, params, generate_kwargs, measure)
    ended = tokens < 0
    if kept and (lost := int(((kept[0][..., 0] < 0) & ~ended & ~logprobs.isnan()).sum())):
        raise ValueError(f"{lost} kept sets do not fit kept_width={kept_width}: raise it, or set top_k to it")
    return RolloutResult(
        tokens, logprobs.masked_fill(ended, 0), kept[0].masked_fill(ended[..., None], -1) if kept else None
    )


def _reweights(params: SamplingParams) -> bool:
    """A ban only drops tokens, which a kept set shows."""
    penalties = params.repetition_penalty - 1, params.frequency_penalty, params.presence_penalty, params.dry_multiplier
    return any((*penalties, params.dynatemp_range, *(bias for _, bias in params.logit_bias if bias > -math.inf)))


def record(
    model: Any,
    input_ids: Tensor | None,
    params: Any,
    arguments: dict[str, Any],
    measure: Callable[[Draw], list[Tensor]],
) -> tuple[Tensor, list[Tensor]]:
    """The new tokens, with -1 after a row's end; and each of `measure`'s results, with the steps on its second axis."""
    steps: dict[int, list[Tensor]] = {}

    def watch(draw: Draw) -> None:
        # Any other loop has one row, and stops at its end.
        going = unfinished_rows()
        tokens = draw.tokens if going is None else draw.tokens.masked_fill(~going.to(draw.tokens.device), -1)
        steps[draw.length] = [tokens, *measure(draw)]

    output = generate_from(model, input_ids, params, arguments, watch)
    new = getattr(output, "sequences", output)[:, min(steps) :]
    used = [steps[length] for length in sorted(steps)[: new.shape[1]]]
    if len({len(step[0]) for step in used}) == 1:
        tokens, *measured = (torch.stack(column, 1) for column in zip(*used, strict=True))
        if tokens.shape == new.shape and ((tokens == new.to(tokens)) | (tokens < 0)).all():
            return tokens, measured
    raise ValueError(f"{type(model).__name__}.generate does not return its tokens as they were drawn: use generate")
