"""Policy-gradient steps on distilgpt2 with top-p 0.9, where the rollout and the trainer agree on log-probabilities.

The reward is for capitals. The rollout records each position's kept set, and the trainer normalises over it: had the
trainer filtered its own logits, a sampled token could fall outside, with the log-probability -inf.
"""

from dataclasses import dataclass, fields
from typing import Any

import torch
import transformers
from torch import Tensor

import rowseed

MODEL, PROMPT, SEED = "distilbert/distilgpt2", "The report says that", 11
TEMPERATURE, TOP_P, CLIP = 0.9, 0.9, 0.2


@dataclass
class Rollouts:
    tokens: Tensor  # [B, T]
    logprobs: Tensor  # [B, T]
    kept: Tensor  # [B, T, ceil(V / 32)]
    logits: Tensor  # [B, T, V], only to show the exact ratio: training does not need them

    def usable(self) -> "Rollouts":
        """Without the rows that had no token to draw. Their log-probabilities are NaN."""
        rows = (self.tokens != rowseed.NO_TOKEN).all(1)
        return Rollouts(*(getattr(self, field.name)[rows] for field in fields(self)))


@torch.no_grad()
def roll_out(model: Any, prompt: Tensor, seeds: Tensor, allowed: Tensor) -> Rollouts:
    """`allowed` is a bitmask for each row and position, as a grammar would give."""
    ids, cache, steps = prompt.expand(len(seeds), -1), transformers.DynamicCache(), []
    for position, mask in enumerate(allowed.unbind(1)):
        logits, offset = model(ids, cache, logits_to_keep=1).logits[:, -1], len(prompt) + position
        settings: dict[str, Any] = {"temperature": TEMPERATURE, "top_p": TOP_P, "allowed": mask}
        drawn = rowseed.sample_with_logprobs(logits, seeds, offset, mode="filtered", **settings)
        steps.append((drawn.tokens, drawn.logprobs, rowseed.kept_mask(logits, **settings), logits))
        ids = drawn.tokens.clamp(min=0)[:, None]
    return Rollouts(*(torch.stack(column, 1) for column in zip(*steps, strict=True)))


def trainer_logits(model: Any, prompt: Tensor, tokens: Tensor) -> Tensor:
    """All positions in one pass, which rounds differently from the rollout's one at a time."""
    ids = torch.cat([prompt.expand(len(tokens), -1), tokens[:, :-1]], 1)
    logits: Tensor = model(ids, logits_to_keep=tokens.shape[1]).logits
    return logits


def importance_ratios(logits: Tensor, rollouts: Rollouts) -> Tensor:
    now = rowseed.logprobs(logits, rollouts.tokens, mode="scaled", temperature=TEMPERATURE, allowed=rollouts.kept)
    return (now - rollouts.logprobs).exp()


def clipped_loss(ratios: Tensor, rewards: Tensor) -> Tensor:
    advantage = (rewards - rewards.mean())[:, None]
    return -torch.minimum(ratios * advantage, ratios.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()


@dataclass
class Step:
    rollouts: Rollouts
    rewards: Tensor
    unchanged: Tensor  # the ratios on the rollout's own logits
    before: Tensor  # on the trainer's logits
    after: Tensor  # and after the update


class Trainer:
    def __init__(self, rows: int = 16, length: int = 10) -> None:
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.model.transformer.h[-1].requires_grad_().parameters(), lr=3e-4)
        self.prompt = torch.tensor(self.tokenizer.encode(PROMPT))
        self.allowed = torch.full((rows, length, (len(self.tokenizer) + 31) // 32), -1, dtype=torch.int32)
        self.allowed[-1, length // 2] = 0  # the last row's grammar has a dead end

    def reward(self, tokens: list[int]) -> float:
        """Capital letters a token."""
        return sum(map(str.isupper, self.tokenizer.decode(tokens, skip_special_tokens=True))) / len(tokens)

    def step(self, number: int) -> Step:
        seeds = rowseed.derive_seed(SEED, number, torch.arange(len(self.allowed)))
        rollouts = roll_out(self.model, self.prompt, seeds, self.allowed).usable()
        rewards = torch.tensor([self.reward(tokens) for tokens in rollouts.tokens.tolist()])

        before = importance_ratios(trainer_logits(self.model, self.prompt, rollouts.tokens), rollouts)
        self.optimizer.zero_grad()
        clipped_loss(before, rewards).backward()
        self.optimizer.step()

        with torch.no_grad():
            after = importance_ratios(trainer_logits(self.model, self.prompt, rollouts.tokens), rollouts)
        return Step(rollouts, rewards, importance_ratios(rollouts.logits, rollouts), before.detach(), after)


def describe(step: Step, rows: int) -> str:
    def span(ratios: Tensor) -> str:
        return "all exactly 1" if (ratios == 1).all() else f"{ratios.min():.6f} to {ratios.max():.6f}"

    return (
        f"reward {step.rewards.mean():.2f}; dropped {rows - len(step.rewards)} of {rows} rows for NO_TOKEN\n"
        f"    ratios on unchanged logits:     {span(step.unchanged)}\n"
        f"    on the trainer's own logits:    {span(step.before)}\n"
        f"    after the update:               {span(step.after)}"
    )


if __name__ == "__main__":
    trainer = Trainer()
    for number in range(1, 7):
        print(f"Step {number}: {describe(trainer.step(number), len(trainer.allowed))}", flush=True)
