"""FlashInfer's draws. Each is one call of `rowseed.sample`, on the logits or on the probabilities' logarithms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

import rowseed
from rowseed._core import arguments, values
from rowseed._core.batch import Mode

from ._arguments import Integer, Real, as_logits, as_rows, by_row, documented, filter_order, seeds_and_offsets, written

_GATHERED_AT_ONCE = 1 << 26  # logits: `indices` may ask for millions of draws from one row


@documented()
def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    *,
    batch_invariant: bool = False,
    temperature: Real | None = None,
    return_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
) -> Any:
    """Draws an int32 token from the softmax of each row.

    Example:
        >>> sampling_from_logits(100 * torch.eye(2), seed=1, offset=0)
        tensor([0, 1], dtype=torch.int32)
    """
    draw = _Draw("logits", logits, indices, check_nan, batch_invariant, temperature)
    draw.score("scaled", return_logprob, logprob_out)
    return draw.run({}, seed, offset, generator, out)


@documented()
def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Draws an int32 token from each row.

    Example:
        >>> sampling_from_probs(torch.eye(2), seed=1, offset=0)
        tensor([0, 1], dtype=torch.int32)
    """
    draw = _Draw("probs", probs, indices, check_nan, batch_invariant)
    return draw.run({}, seed, offset, generator, out, return_valid=return_valid)


@documented()
def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Real,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Draws an int32 token from the fewest of each row that reach `top_p`.

    Example:
        >>> top_p_sampling_from_probs(torch.tensor([[0.2, 0.5, 0.3]]), 0.4, seed=1, offset=0)
        tensor([1], dtype=torch.int32)
    """
    draw = _Draw("probs", probs, indices, check_nan, batch_invariant)
    return draw.run({"top_p": top_p}, seed, offset, generator, out, return_valid=return_valid)


@documented()
def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Integer,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Draws an int32 token from the `top_k` most likely of each row.

    Example:
        >>> top_k_sampling_from_probs(torch.tensor([[0.2, 0.5, 0.3]]), 1, seed=1, offset=0)
        tensor([1], dtype=torch.int32)
    """
    draw = _Draw("probs", probs, indices, check_nan, batch_invariant)
    return draw.run({"top_k": top_k}, seed, offset, generator, out, return_valid=return_valid)


@documented()
def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Real,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Draws an int32 token from those of each row that have `min_p` of its largest probability.

    Example:
        >>> min_p_sampling_from_probs(torch.tensor([[0.2, 0.5, 0.3]]), 0.7, seed=1, offset=0)
        tensor([1], dtype=torch.int32)
    """
    draw = _Draw("probs", probs, indices, check_nan, batch_invariant)
    return draw.run({"min_p": min_p}, seed, offset, generator, out, return_valid=return_valid)


@documented()
def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Integer,
    top_p: Real,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Draws an int32 token from what both top-k and top-p keep of each row.

    Example:
        >>> top_k_top_p_sampling_from_probs(torch.tensor([[0.2, 0.5, 0.3]]), 2, 0.6, seed=1, offset=0)
        tensor([1], dtype=torch.int32)
    """
    draw = _Draw("probs", probs, indices, check_nan, batch_invariant)
    filters = {"top_k": top_k, "top_p": top_p, "filter_order": filter_order(filter_apply_order)}
    return draw.run(filters, seed, offset, generator, out, return_valid=return_valid)


@documented()
def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Integer,
    top_p: Real,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Integer | None = None,
    offset: Integer | None = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: Real | None = None,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
    kept_logprob_out: Tensor | None = None,
) -> Any:
    """Draws an int32 token from what both top-k and top-p keep of each row's softmax.

    Example:
        >>> top_k_top_p_sampling_from_logits(torch.tensor([[0.2, 0.5, 0.3]]).log(), 2, 0.6, seed=1, offset=0)
        tensor([1], dtype=torch.int32)
    """
    draw = _Draw("logits", logits, indices, check_nan, batch_invariant, temperature)
    draw.score("scaled", return_logprob, logprob_out)
    draw.score("filtered", return_kept_logprob, kept_logprob_out)
    filters = {"top_k": top_k, "top_p": top_p, "filter_order": filter_order(filter_apply_order)}
    return draw.run(filters, seed, offset, generator, out)


@documented(
    logits="[B, V].",
    temperature="float32 [N], where N divides B: each value serves B / N neighbouring rows. 0 is greedy.",
    seed="an integer, or a tensor whose first value counts. Each row gets its own seed from it.",
    softcap="c, for logits that become `c * tanh(logits / c)`.",
    out="four tensors to write the results to.",
    skip_check="has no effect, since the checks do not wait for the device.",
)
def softcap_sampling_from_logits(
    logits: Tensor,
    temperature: Tensor,
    seed: Integer,
    softcap: float,
    *,
    out: Sequence[Tensor] | None = None,
    skip_check: bool = False,
) -> tuple[Tensor, ...]:
    """Each capped row's int64 argmax, an int64 draw, its float32 entropy and its bfloat16 probabilities.

    Example:
        >>> softcap_sampling_from_logits(100 * torch.eye(2), torch.ones(1), seed=1, softcap=30)[1]
        tensor([0, 1])
    """
    rows, device = len(arguments.logits_tensor(logits)), logits.device
    groups = len(arguments.tensor("temperature", temperature, arguments.REAL_DTYPES, device, ("N",)))
    if not groups or rows % groups:
        raise ValueError(f"the length of temperature must divide the {rows} rows, got {groups}")
    softcap = values.real(2.0**-126, values.FLOAT32_MAX, "above 0 and finite")("softcap", softcap)
    if out is not None and len(out) != 4:
        raise ValueError(f"out must have four tensors, got {len(out)}")
    capped = (logits.detach().float() / softcap).tanh() * softcap
    temperature = temperature.repeat_interleave(rows // groups)
    noise = seeds_and_offsets(seed[:1] if isinstance(seed, Tensor) else seed, 0, None, rows, device)
    tokens = rowseed.sample(capped, *noise, temperature=temperature)
    probs = (capped / temperature.float().clamp(min=1e-10)[:, None]).softmax(1)
    results = capped.argmax(1), tokens, torch.special.entr(probs).sum(1), probs.bfloat16()
    return results if out is None else tuple(written("out", *pair) for pair in zip(out, results, strict=True))


@documented(
    increment="has no effect, since each call gets another seed.",
    generator="gives the seed. By default, torch's global generator for `device` does.",
    device="whose global generator to use.",
)
def get_seed_and_offset(
    increment: int, generator: Generator | None = None, device: torch.device | None = None
) -> tuple[int, int]:
    """Moves a generator on, and returns a `seed` and an `offset` for one call. It waits for the generator's device.

    Example:
        >>> generator = torch.Generator().manual_seed(0)
        >>> get_seed_and_offset(4, generator) == get_seed_and_offset(4, generator)
        False
    """
    seed, offset = seeds_and_offsets(None, None, generator, 1, torch.device(device or "cpu"))
    return int(seed), int(offset)


class _Draw:
    """One call. Its filters go by row of the input, and its seeds and temperatures by row of the result."""

    def __init__(
        self,
        name: str,
        given: Tensor,
        indices: Tensor | None,
        check_nan: bool,
        invariant: bool,
        temperature: Any = None,
    ) -> None:
        rows = as_rows(name, given)
        if check_nan and rows.isnan().any():
            raise ValueError(f"{name} has a NaN")
        if indices is not None:
            arguments.tensor("indices", indices, (torch.int32, torch.int64), rows.device, ("N",))
        self.logits = as_logits(rows) if name == "probs" else rows
        self.indices, self.invariant = indices, invariant
        self.shape = given.shape[:-1] if indices is None else indices.shape
        self.temperature = 1.0 if temperature is None else by_row("temperature", temperature, self.shape.numel(), True)
        self.scores: dict[Mode, Tensor | None] = {}  # the log-probabilities to return, each with its buffer

    def score(self, mode: Mode, wanted: bool, out: Tensor | None) -> None:
        if wanted or out is not None:
            self.scores[mode] = out

    def run(
        self, filters: dict[str, Any], seed: Any, offset: Any, generator: Any, out: Any, return_valid: bool = False
    ) -> Any:
        filters = {name: by_row(name, value, len(self.logits), self.invariant) for name, value in filters.items()}
        noise = seeds_and_offsets(seed, offset, generator, self.shape.numel(), self.logits.device, self.invariant)
        own = {"seed": noise[0], "offset": noise[1], "temperature": self.temperature}
        if self.indices is None:
            results = self._draw(self.logits, **filters, **own)
        else:
            results = self._draw_gathered(self.indices, filters, own)
        drawn, *logprobs = (result.view(self.shape) for result in results)
        tokens = drawn if self.invariant else drawn.clamp(min=0)
        returned = [written("out", out, tokens.to(torch.int32 if self.indices is None else self.indices.dtype))]
        returned += [written("a logprob_out", *pair) for pair in zip(self.scores.values(), logprobs, strict=True)]
        if return_valid:
            returned.append(drawn != rowseed.NO_TOKEN)
        return tuple(returned) if len(returned) > 1 else returned[0]

    def _draw(self, logits: Tensor, **settings: Any) -> list[Tensor]:
        if not self.scores:
            return [rowseed.sample(logits, **settings)]
        scored = [rowseed.sample_with_logprobs(logits, mode=mode, **settings) for mode in self.scores]
        return [scored[0].tokens, *(each.logprobs for each in scored)]

    def _draw_gathered(self, indices: Tensor, filters: dict[str, Any], own: dict[str, Any]) -> list[Tensor]:
        step, parts = max(_GATHERED_AT_ONCE // max(self.logits.shape[1], 1), 1), []
        for start in range(0, max(len(indices), 1), step):
            part = slice(start, start + step)
            sources = indices[part].clamp(0, len(self.logits) - 1)
            # A draw from a row that is not there gets no settings, and so no token.
            index = torch.where(sources == indices[part], torch.arange(len(sources), device=sources.device), -1)
            parts.append(self._draw(self.logits[sources], index=index, **_at(sources, filters), **_at(part, own)))
        return [torch.cat(column) for column in zip(*parts, strict=True)]


def _at(rows: Tensor | slice, settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value[rows] if isinstance(value, Tensor) else value for name, value in settings.items()}
