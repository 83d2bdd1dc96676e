"""Finds out whether a server samples with rowseed, and in which filter order, from some 40 requests for one token.

It needs neither the weights nor log-probabilities. A large bias lifts three tokens, a, b and c, above all others, and
greedy draws find the bias at which b and c tie with a. The distribution is then known: at the temperature of 2, it is
made 0.4, 0.4 and 0.2. Each test below still holds if a logit is off by 0.6, as in bfloat16.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

import rowseed
from rowseed import SamplingParams

_LIFT, _REACH, _HALVINGS = 68, 32, 8  # a server takes a bias of up to 100
_SEEDS = 16  # another sampler draws our tokens for all of them with a chance below 0.4^16, or 1 in 2 million


class Probe:
    """`ask` gives the token that the server draws after the prompt."""

    def __init__(self, tokenizer: Any, ask: Callable[[list[int], SamplingParams], int]) -> None:
        self._prompt, self._ask = tokenizer.encode("Hello"), ask
        a, b, c = (tokenizer.encode(letter, add_special_tokens=False)[-1] for letter in "abc")
        self._bias = {a: _LIFT, b: self._tying_bias(a, b), c: self._tying_bias(a, c) - 2 * math.log(2)}
        logits = torch.full((1, max(a, b, c) + 1), -math.inf)
        logits[0, [a, b, c]] = torch.tensor([0.4, 0.4, 0.2]).log()
        batch = rowseed.SamplingBatch([SamplingParams(seed=seed) for seed in range(8 * _SEEDS)], "cpu")
        drawn: Any = batch.audit_tokens(
            logits.expand(len(batch), -1), torch.full((len(batch),), a), len(self._prompt), with_leads=True
        )
        # Only a seed whose token has a clear lead, so that it does not depend on the exact logits.
        self._tokens = {seed: token for seed, token in enumerate(drawn.tokens.tolist()) if drawn.leads[seed] > 1}
        self._seeds_of_a_and_b = [next(seed for seed, it in self._tokens.items() if it == token) for token in (a, b)]

    def draws_our_tokens(self) -> bool:
        return all(self._token(seed) == token for seed, token in list(self._tokens.items())[:_SEEDS])

    def filter_order(self) -> str:
        """Among a and b alone, one has at least half, so a top-p of 0.49 keeps only that. Among all, it keeps both."""
        if self._keeps_both(top_k=2, top_p=0.49):
            return "joint"
        return "top_k_first" if self._keeps_both(min_p=0.7, top_p=0.49) else "min_p_first"

    def takes_the_other_samplers(self) -> bool:
        """No token reaches this cutoff, so only the likeliest is kept."""
        return not self._keeps_both(epsilon_cutoff=0.9)

    def _keeps_both(self, **settings: Any) -> bool:
        return len({self._token(seed, **settings) for seed in self._seeds_of_a_and_b}) == 2

    def _token(self, seed: int, **settings: Any) -> int:
        return self._ask(self._prompt, SamplingParams(seed=seed, temperature=2, logit_bias=self._bias, **settings))

    def _tying_bias(self, first: int, other: int) -> float:
        bias, step = float(_LIFT), _REACH / 2
        for _ in range(_HALVINGS):
            params = SamplingParams(seed=0, temperature=0, logit_bias={first: _LIFT, other: bias})
            bias, step = bias - step if self._ask(self._prompt, params) == other else bias + step, step / 2
        return bias
