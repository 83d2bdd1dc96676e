"""Checks given tokens against a whole step. The stages run once, and the races that follow are single calls."""

import torch
from torch import Tensor

from . import staged
from .batch import BLOCK, Batch
from .constants import GREEDY_BELOW
from .operator import Operator
from .ops import allocate, run
from .requests import Requests
from .settings import DEFAULTS, SETTINGS

_RACE = "margins tokens is_kept"


def _allocate(batch: Batch, with_leads: bool, *unused: object) -> list[Tensor]:
    return allocate(batch, f"{_RACE} logprobs{' logprobs' * with_leads}", 0)  # which stands for any float32 a row


def _audit(batch: Batch, with_leads: bool, backend: str, *requests: object) -> list[Tensor]:
    """The fields of `_RACE`, the temperatures, and the leads if they are asked for."""
    if not batch.logits.numel():
        return _allocate(batch, with_leads)
    given, drawn_from = staged.prepare(batch, Requests(*requests), backend)  # type: ignore[arg-type]
    margins, tokens, kept = run(drawn_from, _RACE, 0, backend)
    temperatures = torch.as_tensor(drawn_from.settings["temperature"]).clone()
    words = torch.arange((batch.logits.shape[2] + BLOCK - 1) // BLOCK, device=tokens.device)
    no_cut = drawn_from.settings | {name: DEFAULTS[name] for name in ("top_k", "top_p", "min_p")}

    def only(ids: Tensor) -> Tensor:
        ids = ids.view(-1, 1, 1).long()
        return torch.where(words == ids // BLOCK, 1 << ids % BLOCK, 0).int()

    if drawn_from.allowed is not given.allowed and given.scored is not None:
        # A stage's mask kills what it drops. Between the two tokens alone, a dropped one has a margin, as with top-k.
        pair = (only(tokens) | only(given.scored)) & (-1 if given.allowed is None else given.allowed)
        margins = run(drawn_from._replace(settings=no_cut, allowed=pair), _RACE, 0, backend)[0]
    if not with_leads:
        return [margins, tokens, kept, temperatures]
    # The runner-up wins the race without the winner. A greedy row keeps one token, so there any live one may be second.
    unscored = drawn_from._replace(scored=None)
    rivals = run(unscored, "mask", 0, backend)[0].masked_fill((temperatures < GREEDY_BELOW)[:, None], -1)[:, None]
    rivals &= ~only(tokens) & (-1 if drawn_from.allowed is None else drawn_from.allowed)
    [second] = run(unscored._replace(settings=no_cut, allowed=rivals), "tokens", 0, backend)
    leads = run(drawn_from._replace(scored=second.view(-1, 1, 1)), _RACE, 0, backend)[0]
    return [margins, tokens, kept, temperatures, leads.masked_fill(second < 0, torch.inf)]


audit = Operator("audit", Batch, SETTINGS, _audit, _allocate)
