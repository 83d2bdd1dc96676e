"""Many requests in slots on a device, and a whole step for them."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from rowseed._backends import BackendName, checked_name
from rowseed._core import arguments, ops, values
from rowseed._core.arguments import Integers
from rowseed._core.audit import audit
from rowseed._core.batch import FILTERED, MODES, Batch, Mode
from rowseed._core.requests import Requests
from rowseed._core.settings import DEFAULTS, SETTINGS
from rowseed._requests.history import History
from rowseed._requests.params import SamplingParams
from rowseed._requests.slots import Slots

from .filtering import whole_sets
from .results import AuditResult, DraftResult, SampleResult
from .storing import pickled_by_public_name

_OFFSET = {"offset": SETTINGS["offset"]}


@pickled_by_public_name
class SamplingBatch:
    """A fixed number of slots, each holding one request's `SamplingParams`.

    `sample`, `sample_with_logprobs` and `verify_draft` each apply all that a request asks for: its bias, penalties and
    samplers, in its order. None of them waits for the device or changes the logits. `batch[slot] = params` writes in
    place, so a captured CUDA graph serves the new request. Several threads may assign slots at once.

    Args:
        params: the first request of each slot.
        device: that of the logits.
        max_logit_bias: the biased tokens that a slot has room for, unless one of `params` has more.

    Example:
        >>> batch = rowseed.SamplingBatch(rowseed.SamplingParams(seed=1).split(3), "cpu")
        >>> batch[2] = rowseed.SamplingParams(seed=7, top_k=40)
        >>> batch.settings["top_k"]
        tensor([ 0,  0, 40])
    """

    def __init__(
        self, params: Iterable[SamplingParams], device: torch.device | str, *, max_logit_bias: int = 300
    ) -> None:
        if not isinstance(params, Iterable):
            raise TypeError(f"params must be a list of SamplingParams, got {type(params).__name__}")
        if values.integer("max_logit_bias", max_logit_bias) < 0:
            raise ValueError(f"max_logit_bias must be at least 0, got {max_logit_bias}")
        checked = [_checked(f"params[{slot}]", entry) for slot, entry in enumerate(params)]
        self._slots = Slots(checked, device, max([max_logit_bias, *(len(entry.logit_bias) for entry in checked)]))

    @property
    def seed(self) -> Tensor:
        """The int64 table of seeds."""
        return self._slots.columns["seed"]

    @property
    def settings(self) -> dict[str, Tensor]:
        """The tables of the temperature and the filters, as keyword arguments, if no request has more than those."""
        if (slot := self._slots.first_that_needs()) is not None:
            raise ValueError(
                f"slot {slot} has a bias, a penalty, another sampler or another order, which SamplingBatch.settings "
                "would leave out: use SamplingBatch.sample, sample_with_logprobs or verify_draft"
            )
        return {name: self._slots.columns[name] for name in SETTINGS if name not in ("seed", "offset")}

    def __len__(self) -> int:
        return len(self._slots.params)

    def __iter__(self) -> Iterator[SamplingParams]:
        return iter(self._slots.params)

    def __getitem__(self, slot: int) -> SamplingParams:
        params: SamplingParams = self._slots.params[self._slot(slot)]
        return params

    def __setitem__(self, slot: int, params: SamplingParams) -> None:
        self._slots.assign(self._slot(slot), _checked("a slot's value", params))

    # The columns are views of the tables' memory, which a pickle or a copy would not keep. So they are made again.
    def __getstate__(self) -> dict[str, Any]:
        return {"params": list(self), "device": str(self._slots.device), "max_logit_bias": self._slots.bias_room}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SamplingBatch.__init__(self, **state)

    def sample(
        self,
        logits: Tensor,
        offset: Integers,
        index: Tensor | None = None,
        *,
        history: History | None = None,
        allowed: Tensor | None = None,
        backend: BackendName = "auto",
        out: Tensor | None = None,
    ) -> Tensor:
        """Draws a token for each row. Returns int64 [B].

        Args:
            logits: [B, V] in float32, bfloat16 or float16, with any strides.
            offset: the number of tokens before the one being drawn, by row.
            index: integer [B]. Row b uses slot `index[b]`, or gets `NO_TOKEN` if there is no such slot. Without it,
                row b uses slot b.
            history: the tokens so far. It is needed if a slot has a penalty, DRY, a ban on n-grams or `min_tokens`.
            allowed: a grammar's int32 [B, ceil(V / 32)] bitmask, or a bool [B, V] mask.
            backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same tokens.
            out: an int64 [B] tensor to write to.

        Example:
            >>> batch = rowseed.SamplingBatch([rowseed.SamplingParams(temperature=0, logit_bias={0: -2})], "cpu")
            >>> batch.sample(torch.eye(3), offset=0, index=torch.tensor([0, -1, 0]))
            tensor([ 1, -1,  2])
        """
        logits = arguments.detached(arguments.logits_tensor(logits))
        batch, requests = self._call(logits, offset, index, history, allowed)
        if out is None:
            return ops.step(batch, "tokens", 0, checked_name(backend), *requests)[0]
        arguments.out_tensor(out, torch.int64, logits.device, logits.shape[:1])
        ops.sample_into(out, batch, checked_name(backend), requests)
        return out

    def sample_with_logprobs(
        self,
        logits: Tensor,
        offset: Integers,
        index: Tensor | None = None,
        *,
        history: History | None = None,
        mode: Mode = "raw",
        top_n: int = 0,
        kept_width: int | None = None,
        allowed: Tensor | None = None,
        backend: BackendName = "auto",
    ) -> SampleResult:
        """Draws the token of `sample`, and gives its log-probability, its rank and the `top_n` best tokens.

        Args:
            logits: [B, V] in float32, bfloat16 or float16, with any strides.
            offset: the number of tokens before the one being drawn, by row.
            index: integer [B]: each row's slot. Without it, row b uses slot b.
            history: the tokens so far, if a slot needs them.
            mode: "raw" scores the logits as they were given. "scaled" scores them after the bias and the penalties,
                at the temperature of the draw. "filtered" is the distribution that the token was drawn from.
            top_n: how many of the best tokens to list, from 0 to V.
            kept_width: the width of `.kept_tokens`, the ids that the token was drawn from; None to leave them out. A
                larger set is all -1. In a mode other than "filtered", they take a second pass.
            allowed: a grammar's mask, as in `sample`. What it forbids counts in no mode.
            backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

        Example:
            >>> batch = rowseed.SamplingBatch([rowseed.SamplingParams(temperature=0, logit_bias={0: 5})], "cpu")
            >>> drawn = batch.sample_with_logprobs(torch.tensor([[0.2, 0.5, 0.3]]).log(), offset=0)
            >>> drawn.tokens, drawn.logprobs.exp(), drawn.ranks
            (tensor([0]), tensor([0.2000]), tensor([3]))
        """
        logits, name = arguments.detached(arguments.logits_tensor(logits)), checked_name(backend)
        batch, requests = self._call(logits, offset, index, history, allowed, mode)
        top_n = arguments.top_n(top_n, logits.shape[1])
        if kept_width is None:
            return SampleResult(*ops.step(batch, ops.WITH_LOGPROBS, top_n, name, *requests))
        width = arguments.kept_width("kept_width", kept_width)
        listed = min(max(width + 1, top_n), logits.shape[1])
        kept = SampleResult(*ops.step(batch._replace(mode=FILTERED), ops.WITH_LOGPROBS, listed, name, *requests))
        if batch.mode == FILTERED:
            tops = kept.top_tokens[:, :top_n], kept.top_logprobs[:, :top_n]
            drawn = SampleResult(kept.tokens, kept.logprobs, kept.ranks, *tops)
        else:
            drawn = SampleResult(*ops.step(batch, ops.WITH_LOGPROBS, top_n, name, *requests))
        return dataclasses.replace(drawn, kept_tokens=whole_sets(kept.top_tokens, width))

    def verify_draft(
        self,
        logits: Tensor,
        draft_tokens: Tensor,
        offset: Integers,
        index: Tensor | None = None,
        *,
        history: History | None = None,
        allowed: Tensor | None = None,
        backend: BackendName = "auto",
    ) -> DraftResult:
        """Checks speculative drafts, so that the output is exactly that of `sample`, token by token.

        Position j is drawn at `offset + j`, with the first j drafts at the end of its output.

        Args:
            logits: [B, K + 1, V], the target model's.
            draft_tokens: integer [B, K]. A negative draft is padding, and is never accepted.
            offset: the number of tokens before the first draft, by row.
            index: integer [B]: each row's slot. Without it, row b uses slot b.
            history: the tokens before the first draft, if a slot needs them.
            allowed: a grammar's mask, as in `sample`, with an axis of K + 1.
            backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same tokens.

        Example:
            >>> batch = rowseed.SamplingBatch([rowseed.SamplingParams(temperature=0, presence_penalty=9)], "cpu")
            >>> logits, none = torch.tensor([[[3.0, 2, 1]] * 3]), torch.zeros(1, 0).long()
            >>> batch.verify_draft(logits, torch.tensor([[0, 0]]), offset=0, history=rowseed.History(none, none))
            DraftResult(tokens=tensor([[ 0,  1, -1]]), accepted=tensor([1]))
        """
        logits = arguments.logits_with_drafts(logits, draft_tokens)
        batch, requests = self._call(logits, offset, index, history, allowed)
        batch = batch._replace(drafts=draft_tokens)
        return DraftResult(*ops.step(batch, "tokens accepted", 0, checked_name(backend), *requests))

    def processed_logits(
        self,
        logits: Tensor,
        offset: Integers,
        index: Tensor | None = None,
        *,
        history: History | None = None,
        allowed: Tensor | None = None,
        backend: BackendName = "auto",
    ) -> Tensor:
        """The logits that `sample` draws from, as float32 [B, V], for a host that reports them.

        They come after the bias and the penalties, over the temperature of the draw, with -inf outside the kept set.
        A greedy row has its bias, its penalties and `allowed`, but is neither scaled nor filtered. A row with no token
        is all -inf.

        Args:
            logits: [B, V] in float32, bfloat16 or float16, with any strides.
            offset: the number of tokens before the one being drawn, by row.
            index: integer [B]: each row's slot. Without it, row b uses slot b.
            history: the tokens so far, if a slot needs them.
            allowed: a grammar's mask, as in `sample`.
            backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

        Example:
            >>> params = rowseed.SamplingParams(temperature=0.5, top_k=2, logit_bias={0: 3})
            >>> rowseed.SamplingBatch([params], "cpu").processed_logits(torch.tensor([[1.0, 2, 3]]), offset=0)
            tensor([[8., -inf, 6.]])
        """
        logits = arguments.detached(arguments.logits_tensor(logits))
        batch, requests = self._call(logits, offset, index, history, allowed)
        return ops.processed_logits(batch, checked_name(backend), *requests)[0]

    def audit_tokens(
        self,
        logits: Tensor,
        tokens: Tensor,
        offset: Integers,
        index: Tensor | None = None,
        *,
        history: History | None = None,
        with_leads: bool = False,
        allowed: Tensor | None = None,
        backend: BackendName = "auto",
    ) -> AuditResult:
        """For each position, the token that `sample` draws, and the margin by which the given one lost.

        The margins are those of `rowseed.audit_tokens`, on the logits after the bias and the penalties. A token that
        any filter drops may have the margin 0: `kept` tells.

        Args:
            logits: [B, V], or [B, T, V]. Position j is drawn at `offset + j`, after the first j of `tokens`.
            tokens: integer [B] or [B, T]. A negative one is padding.
            offset: the number of tokens before position 0, by row.
            index: integer [B]: each row's slot. Without it, row b uses slot b.
            history: the tokens before position 0, if a slot needs them.
            with_leads: whether to find each drawn token's lead over the runner-up, which takes three more passes.
            allowed: a grammar's mask, as in `sample`, with an axis of T if the logits have one.
            backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same bits.

        Example:
            >>> batch = rowseed.SamplingBatch([rowseed.SamplingParams(temperature=0, presence_penalty=5)], "cpu")
            >>> logits, tokens = torch.tensor([[[3.0, 1], [3, 1]]]), torch.tensor([[0, 0]])
            >>> audited = batch.audit_tokens(logits, tokens, 0, history=rowseed.History(tokens[:, :0], tokens[:, :0]))
            >>> audited.tokens, audited.margins
            (tensor([[0, 1]]), tensor([[0., 3.]]))
        """
        logits = arguments.detached(arguments.logits_with_positions(logits))
        rows = arguments.tensor("tokens", tokens, arguments.INTEGER_DTYPES, logits.device, logits.shape[:-1]).shape
        batch, requests = self._call(logits, offset, index, history, allowed)
        results = audit(arguments.with_scored(batch, rows, tokens), int(with_leads), checked_name(backend), *requests)
        margins, drawn, kept, *others = (result.view(rows) for result in results)
        return AuditResult(drawn, margins, kept.bool(), *others)

    def step(
        self,
        logits: Tensor,
        prompt_tokens: Tensor,
        output_tokens: Tensor,
        offset: Integers,
        index: Tensor | None = None,
        *,
        allowed: Tensor | None = None,
        backend: BackendName = "auto",
        out: Tensor | None = None,
    ) -> Tensor:
        """Short for `sample` with `history=History(prompt_tokens, output_tokens)`.

        Args:
            logits: [B, V] in float32, bfloat16 or float16, with any strides.
            prompt_tokens: integer [B, any], by row, and padded with -1 on either side.
            output_tokens: integer [B, any], padded in the same way.
            offset: the number of tokens before the one being drawn, by row.
            index: integer [B]: each row's slot. Without it, row b uses slot b.
            allowed: a grammar's mask, as in `sample`.
            backend: "auto", "cpu", "triton", "cuda" or "torch". All give the same tokens.
            out: an int64 [B] tensor to write to.

        Example:
            >>> params = rowseed.SamplingParams(temperature=0, no_repeat_ngram_size=2, logit_bias={2: 1.5})
            >>> logits, prompt = torch.tensor([[0.0, 3, 1, 2]]), torch.tensor([[0, 1]])
            >>> rowseed.SamplingBatch([params], "cpu").step(logits, prompt, torch.tensor([[0]]), offset=3)
            tensor([2])
        """
        history = History(prompt_tokens, output_tokens)
        return self.sample(logits, offset, index, history=history, allowed=allowed, backend=backend, out=out)

    def _call(
        self, logits: Tensor, offset: Any, index: Any, history: Any, allowed: Any, mode: Any = "raw"
    ) -> tuple[Batch, Requests]:
        """`logits` is checked already."""
        shape, device, slots = logits.shape, logits.device, len(self)
        if device != self._slots.device:
            raise ValueError(f"logits must be on the device of the batch, {self._slots.device}, got {device}")
        if index is None and shape[0] != slots:
            raise ValueError(f"without index, logits must have a row for each of the {slots} slots, got {shape[0]}")
        settings = {**DEFAULTS, **arguments.Columns(shape[0], device, index).read(_OFFSET, (offset,))}
        if allowed is not None:
            allowed = arguments.bitmask(allowed, shape[:-1], shape[-1], device)
        if len(shape) == 2:
            logits, allowed = logits.unsqueeze(1), None if allowed is None else allowed.unsqueeze(1)
        batch = Batch(logits, settings, allowed, index, slots, 0, values.choice("mode", mode, MODES))
        return batch, self._slots.requests(history, shape[0])

    def _slot(self, slot: int) -> int:
        slot = values.integer("slot", slot)
        if not 0 <= slot < len(self):  # -1 marks a padding row, so it must not mean the last slot
            raise IndexError(f"slot must be in [0, {len(self)}), got {slot}")
        return slot


def _checked(name: str, params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"{name} must be a SamplingParams, got {type(params).__name__}")
    return params
