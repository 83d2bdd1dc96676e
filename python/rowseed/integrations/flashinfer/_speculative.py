"""Classic rejection sampling of drafts, whose output follows the target's distribution for any drafter.

`rowseed.verify_draft` would accept few drafts here, since FlashInfer's callers draw them with noise of their own.
"""

import torch
from torch import Generator, Tensor

import rowseed
from rowseed._core import arguments

from ._arguments import Integer, documented, seeds_and_offsets


@documented(
    draft_probs="[B, K, V]: what the drafts were drawn from.",
    draft_token_ids="integer [B, K]. An id outside the vocabulary is padding, and is never accepted.",
    target_probs="[B, K + 1, V].",
    maybe_output_accepted_token_num="integer [B], to add the second result to.",
    maybe_output_emitted_draft_token_num="integer [B], to add the third result to.",
)
def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    seed: Integer | None = None,
    offset: Integer | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keeps each row's drafts up to the first that is rejected, and draws one more token.

    Returns:
        The int32 [B, K + 1] tokens, padded with -1; how many drafts passed their own test; and how many were kept.

    Example:
        >>> sure = torch.eye(3)[None]
        >>> chain_speculative_sampling(sure[:, [0, 2]], torch.tensor([[0, 2]]), sure, seed=1, offset=0)[0]
        tensor([[ 0,  1, -1]], dtype=torch.int32)
    """
    rows, drafts, vocab = arguments.tensor("draft_probs", draft_probs, arguments.REAL_DTYPES, shape="BKV").shape
    device = draft_probs.device
    arguments.tensor("target_probs", target_probs, arguments.REAL_DTYPES, device, (rows, drafts + 1, vocab))
    given = arguments.tensor(
        "draft_token_ids", draft_token_ids, arguments.INTEGER_DTYPES, device, (rows, drafts)
    ).long()
    seeds, offsets = seeds_and_offsets(seed, offset, generator, rows, device)
    # The drafts may have come from this very seed and offset. The coins and the last draw must not depend on them.
    places = torch.arange(drafts + 1, device=device)
    seeds = rowseed.derive_seed(seeds[:, None], places)

    ids = given.clamp(0, vocab - 1)
    target, draft = (probs.gather(2, ids[..., None]).float() for probs in (target_probs, draft_probs))
    chances = (target / draft).clamp(max=1).nan_to_num(0).masked_fill((ids != given)[..., None], 0)
    coins = torch.cat([1 - chances, chances], 2).log().flatten(0, 1)
    passed = rowseed.sample(coins, seeds[:, :-1].flatten(), offsets.repeat_interleave(drafts)).view(rows, drafts) == 1
    kept = passed.long().cumprod(1).sum(1)

    each = torch.arange(rows, device=device)
    last = target_probs[each, kept].float()
    if drafts:
        rejected = kept.clamp(max=drafts - 1)
        excess = (last - draft_probs[each, rejected]).clamp(min=0)
        corrects = (kept < drafts) & (ids == given)[each, rejected] & (excess.amax(1) > 0)
        last = torch.where(corrects[:, None], excess, last)
    tokens = torch.nn.functional.pad(ids, (0, 1)).masked_fill(places > kept[:, None], -1)
    tokens[each, kept] = rowseed.sample(last.log(), seeds[:, -1], offsets)
    return (
        tokens.int(),
        _added("maybe_output_accepted_token_num", maybe_output_accepted_token_num, passed.sum(1)),
        _added("maybe_output_emitted_draft_token_num", maybe_output_emitted_draft_token_num, kept),
    )


def _added(name: str, total: Tensor | None, counts: Tensor) -> Tensor:
    if total is None:
        return counts.int()
    return arguments.tensor(name, total, arguments.INTEGER_DTYPES, counts.device, counts.shape).add_(counts)
