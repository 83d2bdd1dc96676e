"""What a backend does."""

from typing import Protocol

from torch import Tensor

from rowseed._core.batch import Batch, Outputs, Penalties
from rowseed._core.requests import Requests


class BackendUnavailable(Exception):
    """Says why a backend cannot run on a device."""


class BackendBroken(BackendUnavailable):
    """It is installed and suits the device, yet does not load. So `auto` does not pass over it in silence."""


class Backend(Protocol):
    """No method waits for the device, and what it returns is ignored. The batch is not empty."""

    def offers(self, operation: str) -> bool:
        """`operation` is "tokens", "counts", "mask", "filtered", "margins" or "scores", for `run` with that field of
        `Outputs` and those that come with it; "positions", for any of the first four where T > 1 and there are no
        drafts; or "step", "gradient", "penalties", "narrow", "repeats" or "shards"."""

    def run(self, batch: Batch, outputs: Outputs) -> object:
        """Fills the outputs that are there."""

    def gradient(
        self, batch: Batch, summary: Tensor, pull: Tensor, push: Tensor, tilt: Tensor | None, grad: Tensor
    ) -> object:
        """`grad[b, t, i]` is `share(i) * push[b, t]` inside Z and +0 outside, plus each `pull[b, t, j]` of token i.

        With a `tilt`, for the entropy, `push[b, t] + tilt[b, t] * (gap(i) - mean gap)` takes the place of the push.
        Those are float32 operations, in the order of j, before one rounding to the logits' dtype. `grad` is
        contiguous. Of the batch, only `logits`, `allowed`, `first_id` and `scored` are read. `scored` is int64, and
        each id is either negative or inside Z. Ids are the whole row's, so on a shard some belong to other ranks.
        """

    def apply_penalties(self, penalties: Penalties) -> object: ...

    def narrow(self, batch: Batch, stages: Tensor, mask: Tensor, temperatures: Tensor) -> object:
        """One of the filters that stay out of the fused draw. Of the settings it uses the temperature, seed and offset.

        `stages` is float32 [B, 3]: a narrowing's stage, or -1 for no token, and its two values, which are valid and on.
        `mask` is as in `Outputs`. `temperatures` is float32 [R]: a dynamic temperature, or else 0.
        """

    def penalise_repeats(
        self, logits: Tensor, history: Tensor, values: Tensor, breakers: Tensor, entries: Tensor
    ) -> object:
        """DRY, in place on contiguous float32 [B, V] logits. `history` is [B, L], with L > 0, and negative at padding.

        `values` is float32 [B, 4]: the multiplier, the base, the allowed length, and the window or -1. Row b's
        breakers are the bitmask `breakers[entries[b]]`, of any width. `entries` is int64.
        """


class StepBackend(Backend, Protocol):
    """One that offers "step". Any other gets a step from _core/staged.py, a stage at a time."""

    def step(self, batch: Batch, requests: Requests, outputs: Outputs) -> object:
        """Takes each row through its request's bias, edits and filters, and draws. The logits are not copied.

        `requests.served` never has LATE_EDITS. `outputs` has `tokens`: alone, with `accepted`, or with `logprobs` and
        those that come with it. The modes of those are in "A whole step" of docs/stream.md.
        """
