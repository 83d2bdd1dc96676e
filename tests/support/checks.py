"""For each operation, a check that a backend gives the bits of the `torch` backend on one random call."""

import torch
from torch.utils import _pytree

from rowseed._api import known_answers
from rowseed._core.batch import MODES
from rowseed.distributed import VocabShard, sample_sharded
from support.targets import REFERENCE, assert_same


def check_known_rows(target, rows):
    for row in rows:
        wrong = "; ".join(known_answers.mismatches(row, target.name, target.device))
        assert not wrong, f"the row with seed {row['seed']} and {row['settings']}: {wrong}"


def check_sample(target, cases):
    logits, seed, offset, settings = cases.call()
    assert_same(target.sample(logits, seed, offset, **settings), REFERENCE.sample(logits, seed, offset, **settings))


def check_kept_set(target, cases):
    logits, _, _, settings = cases.call(*cases.pick([(), (), (), (2,)]))
    for operation, *width in ["count_kept"], cases.pick([["kept_mask"], ["filter_logits"]] * 2 + [["kept_tokens", 50]]):
        assert_same(*(getattr(backend, operation)(logits, *width, **settings) for backend in (target, REFERENCE)))


def check_sample_with_logprobs(target, cases):
    *arguments, settings = cases.call()
    top_n = min(cases.vocab, cases.pick([0, 1, 5, 20, 300, 1500, cases.vocab]))
    settings.update(mode=cases.pick(MODES), top_n=top_n)
    assert_same(*(backend.sample_with_logprobs(*arguments, **settings) for backend in (target, REFERENCE)))


def check_logprobs_and_gradient(target, cases):
    logits, _, _, settings = cases.call(*cases.pick([(), (1,), (3,)]))
    tokens = cases.ids(*logits.shape[:-1], *cases.pick([(), (1,), (4,)]))
    if cases.chance(0.5) and tokens.dim() < logits.dim():
        tokens = logits.float().nan_to_num(-1e9).argmax(-1)  # a random id is seldom kept
    upstream, mode = cases.normal(*tokens.shape), cases.pick(MODES)
    if target.device.type != "cpu":
        upstream *= torch.arange(tokens.shape[-1]) == 0  # devices add floats in different orders
    results = []
    for backend in (target, REFERENCE):
        leaf = logits.detach().requires_grad_()
        values = backend.logprobs(leaf, tokens, mode=mode, **settings)
        results.append((values.detach(), *torch.autograd.grad(values, leaf, upstream)))
    assert_same(*results)


def check_entropy_and_gradient(target, cases):
    logits, _, _, settings = cases.call(*cases.pick([(), (2,)]))
    tokens, settings["mode"] = logits.float().nan_to_num(-1e9).argmax(-1), cases.pick(MODES)
    upstream, results = [cases.normal(*tokens.shape) for _ in range(2)], []
    for backend in (target, REFERENCE):
        leaf = logits.detach().requires_grad_()
        both = _pytree.tree_leaves(backend.logprobs_with_entropy(leaf, tokens, **settings))
        results.append((*(each.detach() for each in both), *torch.autograd.grad(both, leaf, upstream)))
    assert_same(*results)
    assert_same(results[0][0], target.logprobs(logits, tokens, **settings))


def check_verify_draft(target, cases):
    positions = cases.pick([1, 2, 4])
    logits, seed, offset, settings = cases.call(positions)
    drafts = torch.full((cases.rows, positions - 1), -1)
    for position in range(positions - 1):  # mostly right, so that later positions are reached
        drawn = REFERENCE.verify_draft(logits, drafts, seed, offset, **settings).tokens[:, position]
        drafts[:, position] = torch.where(cases.normal(cases.rows) < 1, drawn, cases.ids(cases.rows))
    arguments = logits, cases.view(drafts.to(cases.pick([torch.int64, torch.int32]))), seed, offset
    assert_same(*(backend.verify_draft(*arguments, **settings) for backend in (target, REFERENCE)))


def check_apply_penalties(target, cases):
    logits, *histories, settings = cases.penalties()
    expected = REFERENCE.apply_penalties(logits, *histories, **settings)
    assert_same(target.apply_penalties(logits, *histories, **settings), expected)
    out = cases.view(torch.zeros(logits.shape))
    assert_same(target.apply_penalties(logits, *histories, out=out, **settings), expected)


def check_filters(target, cases):
    logits, _, _, settings = cases.call(*cases.pick([(), (), (), (2,)]))
    name, values, keywords = cases.filter()
    keywords["allowed"] = settings.get("allowed")
    assert_same(*(getattr(backend, name)(logits, *values, **keywords) for backend in (target, REFERENCE)))


def check_step(target, cases):
    params, logits, offset, keywords = cases.step()
    assert_same(*(backend.batched("sample", params, logits, offset, **keywords) for backend in (target, REFERENCE)))


def check_step_with_logprobs(target, cases):
    """A token would hide most errors in the edited logits, the kept set and the temperature. These results do not."""
    params, logits, offset, keywords = cases.step()
    keywords.update(mode=cases.pick(MODES), top_n=min(cases.vocab, cases.pick([0, 1, 5, 20, 300])))
    keywords["kept_width"] = cases.pick([None, None, None, 60])
    arguments = "sample_with_logprobs", params, logits, offset
    assert_same(*(backend.batched(*arguments, **keywords) for backend in (target, REFERENCE)))


def check_step_with_drafts(target, cases):
    positions = cases.pick([1, 2, 4])
    params, logits, offset, keywords = cases.step(positions)
    if cases.chance(0.5):  # so that a draft is a likely token at the next position too
        logits = logits[:, :1].expand_as(logits)
    drafts = torch.full((cases.rows, positions - 1), -1)
    for position in range(positions - 1):
        drawn = REFERENCE.batched("verify_draft", params, logits, drafts, offset, **keywords).tokens[:, position]
        drafts[:, position] = torch.where(cases.normal(cases.rows) < 1.3, drawn, cases.ids(cases.rows))
    arguments = "verify_draft", params, logits, cases.view(drafts.to(cases.pick([torch.int64, torch.int32]))), offset
    assert_same(*(backend.batched(*arguments, **keywords) for backend in (target, REFERENCE)))


def check_audit(target, cases):
    logits, seed, offset, settings = cases.call(*cases.pick([(), (3,)]))
    tokens = cases.ids(*logits.shape[:-1])
    if cases.chance(0.6):  # near the top, where the filters decide
        tokens = logits.float().nan_to_num(-1e9).topk(min(cases.pick([1, 2, 6]), cases.vocab)).indices[..., -1]
    assert_same(*(backend.audit_tokens(logits, tokens, seed, offset, **settings) for backend in (target, REFERENCE)))


def check_shard_kernels(target, cases):
    """One rank holds all the live columns, which start anywhere in a larger vocabulary."""
    logits, seed, offset, settings = cases.call()
    settings.pop("allowed", None)
    start = cases.random.randint(0, 300)
    whole = torch.nn.functional.pad(logits, (start, 0), value=-torch.inf)
    shard = LoneShard(start, whole.shape[1])
    tokens = sample_sharded(logits, shard, seed, offset, backend=target.name, **settings)
    assert_same(tokens, REFERENCE.sample(whole, seed, offset, **settings))


class LoneShard(VocabShard):
    def __init__(self, start, vocab):
        self._bounds, self._place, self._places = (start, vocab, vocab), 0, [0]
        self._gather, self._reduce = (lambda own: own[None]), (lambda own, largest=False: own)


# Each check, with its number of cases on real hardware and in a simulator.
CHECKS = {
    check_sample: (300, 60),
    check_kept_set: (150, 25),
    check_sample_with_logprobs: (120, 25),
    check_logprobs_and_gradient: (80, 20),
    check_entropy_and_gradient: (50, 12),
    check_verify_draft: (40, 10),
    check_apply_penalties: (100, 25),
    check_filters: (200, 35),
    check_step: (40, 12),
    check_step_with_logprobs: (80, 25),
    check_step_with_drafts: (15, 6),
    check_audit: (80, 15),
}
