"""Log-probabilities from hidden states, with no [tokens, V] tensor: the model's head, one tile of logits at a time.

The forward pass needs whole rows, so it fills a buffer for one chunk of tokens from its tiles. The backward pass needs
only each row's summary, as a shard's does. So it takes one slab of the vocabulary through all the tokens, and that
slab's gradient is added up in float32 and rounded once. Both passes make a tile with the same matmul on the same
shapes, so the backward pass sees the very logits that the summary is of.

The calls here take a `Batch` with T = 1 and an index, whose `logits` hold the hidden states.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowseed import _backends
from rowseed._invariant import heads, kernels

from . import autograd, ops
from .batch import SCALE, Batch
from .operator import Operator
from .settings import DEFAULTS, SETTINGS

_CHUNK_LOGITS = 1 << 26  # 523 rows of 128,256: enough to keep a matmul busy, and a 16th of 8,192 tokens' logits
_MOST_TOKENS, _MOST_IDS = 1024, 8192  # of a tile; a larger one is no faster
_SLAB_WEIGHTS = 1 << 24  # so that a slab's float32 gradient takes 64 MB at most
_ALIGNMENT = 64  # matmuls are fastest on multiples of this
_WANTED = "scores summary entropy"


class Head(NamedTuple):
    """`logits = softcap * tanh((hidden @ weight.T + bias) * scale / softcap)`, each step rounded to `dtype`."""

    weight: Tensor  # [ids, D]; on a shard, its own ids
    bias: Tensor | None
    scale: float
    softcap: float | None
    dtype_name: str
    vocab: int  # of the whole row

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)  # type: ignore[no-any-return]


class _Buffer:
    """Memory that every tile uses in turn. With a fresh tensor for each, glibc's heap grows past the whole logits."""

    def __init__(self, like: Tensor, dtype: torch.dtype) -> None:
        self.flat = like.new_empty(0, dtype=dtype)

    def shaped(self, *shape: int) -> Tensor:
        if len(self.flat) < math.prod(shape):  # only for the first tile, which is the largest
            self.flat = self.flat.new_empty(math.prod(shape))
        return self.flat[: math.prod(shape)].view(shape)

    def cast(self, values: Tensor) -> Tensor:
        return values if values.dtype == self.flat.dtype else self.shaped(*values.shape).copy_(values)


def _slices(count: int, most: int) -> list[slice]:
    step = max(most // _ALIGNMENT * _ALIGNMENT or most, 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


class _Tiles:
    def __init__(self, hidden: Tensor, head: Head) -> None:
        self.hidden, self.head = hidden.to(head.dtype).contiguous(), head
        self.chunks = _slices(len(hidden), min(_CHUNK_LOGITS // head.vocab, _MOST_TOKENS))
        self.slabs = _slices(len(head.weight), min(_SLAB_WEIGHTS // max(hidden.shape[1], 1), _MOST_IDS))
        self.invariant = heads.is_marked(head.weight)
        self._weight, self._logits = _Buffer(hidden, head.dtype), _Buffer(hidden, head.dtype)

    def weight(self, ids: slice) -> Tensor:
        return self._weight.cast(self.head.weight[ids])

    def logits(self, tokens: slice, ids: slice, weight: Tensor) -> Tensor:
        head, hidden = self.head, self.hidden[tokens]
        logits = self._logits.shaped(len(hidden), len(weight))
        bias = None if head.bias is None else head.bias[ids].to(head.dtype)
        if self.invariant:
            logits.copy_(kernels.native().linear(hidden, weight, bias))
        elif bias is None:
            torch.mm(hidden, weight.T, out=logits)
        else:
            torch.addmm(bias, hidden, weight.T, out=logits)
        if head.scale != 1:
            logits.mul_(head.scale)
        if head.softcap is None:
            return logits
        logits.div_(head.softcap)
        return (logits.copy_(kernels.native().tanh(logits)) if self.invariant else logits.tanh_()).mul_(head.softcap)


def _part(batch: Batch, tokens: slice, logits: Tensor) -> Batch:
    by_row = {name: getattr(batch, name) for name in ("allowed", "index", "scored")}
    return batch._replace(logits=logits[:, None], **{n: it[tokens] for n, it in by_row.items() if it is not None})


def _allocate_scores(batch: Batch, *unused: Any) -> list[Tensor]:
    assert batch.scored is not None
    return ops.allocate(batch, _WANTED, batch.scored.shape[2])


def _score(batch: Batch, backend: str, ranks: ops.Ranks | None, *fields: Any) -> list[Tensor]:
    head, results = Head(*fields), _allocate_scores(batch)
    tiles, buffer = _Tiles(batch.logits[:, 0], head), _Buffer(batch.logits, head.dtype)
    for tokens in tiles.chunks:
        rows = buffer.shaped(tokens.stop - tokens.start, max(len(head.weight), 1))
        rows[:, 0] = -math.inf  # a shard with no ids has one dead column
        for ids in tiles.slabs:
            rows[:, ids] = tiles.logits(tokens, ids, tiles.weight(ids))
        scored = ops.run.function(_part(batch, tokens, rows), _WANTED, results[0].shape[2], backend, ranks)
        for result, part in zip(results, scored, strict=True):
            result[tokens] = part
    return results


def _add_product(total: Tensor, a: Tensor, b: Tensor, buffer: _Buffer) -> None:
    """`total` is float32, which a matmul of 16-bit operands cannot write on every device."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    else:
        total.add_(torch.mm(a, b, out=buffer.shaped(*total.shape)))


def _allocate_gradients(batch: Batch, needs: str, weight: Tensor, bias: Tensor | None, *unused: Any) -> list[Tensor]:
    """Of the hidden states, the weight and the bias. One that `needs` does not name is empty."""
    named = {"hidden": batch.logits, "weight": weight, "bias": weight if bias is None else bias}
    return [value.new_empty(value.shape if name in needs else 0) for name, value in named.items()]


def _gradients(batch: Batch, needs: str, *rest: Any) -> list[Tensor]:
    head, (summary, pull, push, tilt, backend) = Head(*rest[:-5]), rest[-5:]
    by_hidden, by_weight, by_bias = results = _allocate_gradients(batch, needs, *head)
    # A row with no token has no gradient. Its hidden state may be NaN, as at padding, and 0 * NaN would spread.
    tiles = _Tiles(batch.logits[:, 0].masked_fill(summary[..., SCALE] == 0, 0), head)
    chosen = _backends.choose(backend, summary.device, "gradient", head.dtype)
    grads, products, slab = (_Buffer(summary, dtype) for dtype in (head.dtype, head.dtype, torch.float32))
    hidden_total = by_hidden.float().zero_()
    for ids in tiles.slabs:
        weight = tiles.weight(ids)
        weight_total = slab.shaped(len(weight) * ("weight" in needs), weight.shape[1]).zero_()
        bias_total = summary.new_zeros(len(weight))
        for tokens in tiles.chunks:
            logits = tiles.logits(tokens, ids, weight)
            tile, grad = _part(batch, tokens, logits), grads.shaped(*logits.shape)
            by_row = (values[tokens] for values in (summary, pull, push, tilt))
            chosen.gradient(tile._replace(first_id=batch.first_id + ids.start), *by_row, grad[:, None])  # type: ignore[call-arg, arg-type]
            if head.softcap is not None:
                torch.ops.aten.tanh_backward(grad, logits.div_(head.softcap), grad_input=grad)
            if head.scale != 1:
                grad.mul_(head.scale)
            if "hidden" in needs:
                _add_product(hidden_total[tokens, 0], grad, weight, products)
            if "weight" in needs:
                _add_product(weight_total, grad.T, tiles.hidden[tokens], products)
            if "bias" in needs:
                bias_total += grad.sum(0)
        if "weight" in needs:
            by_weight[ids] = weight_total
        if "bias" in needs:
            by_bias[ids] = bias_total
    by_hidden.copy_(hidden_total)
    return results


_score_op = Operator("score_head", Batch, SETTINGS, _score, _allocate_scores)
_gradients_op = Operator("head_gradients", Batch, SETTINGS, _gradients, _allocate_gradients)


def score(batch: Batch, head: Head, backend: str, ranks: ops.Ranks | None) -> Sequence[Tensor]:
    """The outputs `scores`, `summary` and `entropy`."""
    rest = batch._replace(logits=None), head[2:], backend, ranks  # type: ignore[arg-type]
    return _Score.apply(batch.logits, head.weight, head.bias, *rest)  # type: ignore[no-any-return]


class _Score(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        hidden: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch, form: Any, backend: str, ranks: Any
    ) -> tuple[Tensor, ...]:
        return tuple(_score_op(batch._replace(logits=hidden), backend, ranks, weight, bias, *form))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        hidden, weight, bias, batch, ctx.form, ctx.backend, _ = inputs
        ctx.first_id = batch.first_id
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(hidden, weight, bias, batch.allowed, batch.scored, output[0].isfinite(), output[1])

    @staticmethod
    def backward(ctx: Any, by_scores: Tensor, by_summary: Tensor, by_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, allowed, scored, finite, summary = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        needs = " ".join(name for name, needed in zip(("hidden", "weight", "bias"), wanted, strict=True) if needed)
        with torch.no_grad():
            scored, *by_row = autograd.pull_and_push(scored, finite, summary, by_scores, by_entropy)
            batch = Batch(hidden, DEFAULTS, allowed, first_id=ctx.first_id, scored=scored)
            grads = _gradients_op(batch, needs, weight, bias, *ctx.form, *by_row, ctx.backend)
        sources = hidden, weight, by_scores, by_entropy, *([] if bias is None else [bias])
        pairs = zip(grads, wanted, strict=True)
        return *(autograd.last_derivative(grad, *sources) if needed else None for grad, needed in pairs), *[None] * 4
