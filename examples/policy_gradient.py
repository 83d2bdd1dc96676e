"""Policy-gradient steps on distilgpt2 with top-k and top-p, where the rollout and the trainer agree on the kept sets.

The reward is for capitals. The rollout records each position's kept ids, and the trainer normalises over those: had it
filtered its own logits, a sampled token could fall outside, with the log-probability -inf. It also computes only those
rows of the model's head.
"""

from dataclasses import dataclass

import torch
import transformers
from torch import Tensor

import rowseed
from rowseed.integrations.transformers import rollout

MODEL, PROMPT, SEED = "distilbert/distilgpt2", "The report says that", 11
TEMPERATURE, TOP_K, TOP_P, CLIP, ENTROPY_BONUS = 0.9, 50, 0.9, 0.2, 0.01


@dataclass
class Step:
    """Ratios are of the trainer's probabilities over the rollout's, for the tokens that are not padding."""

    drawn: rowseed.RolloutResult
    rewards: Tensor
    entropy: float
    before: Tensor  # the ratios before the update
    after: Tensor


class Trainer:
    def __init__(self, rows: int = 16, length: int = 10) -> None:
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.model.transformer.h[-1].requires_grad_().parameters(), lr=3e-4)
        self.prompts, self.length = torch.tensor([self.tokenizer.encode(PROMPT)] * rows), length

    def roll_out(self, number: int) -> rowseed.RolloutResult:
        seed = rowseed.derive_seed(SEED, number)
        params = rowseed.SamplingParams(seed=seed, temperature=TEMPERATURE, top_k=TOP_K, top_p=TOP_P)
        return rollout(
            self.model,
            self.prompts,
            params.split(len(self.prompts)),
            attention_mask=torch.ones_like(self.prompts),
            kept_width=TOP_K,
            max_new_tokens=self.length,
            pad_token_id=self.tokenizer.eos_token_id,
        )

    def score(self, drawn: rowseed.RolloutResult) -> rowseed.LogprobsResult:
        """All positions in one pass, which rounds differently from the rollout's one at a time."""
        ids = torch.cat([self.prompts, drawn.tokens[:, :-1].clamp(min=0)], 1)
        hidden = self.model.transformer(ids).last_hidden_state[:, self.prompts.shape[1] - 1 :]
        # This head is a plain `Linear` with no bias. For any other, see docs/training.md.
        head, kept = self.model.lm_head.weight, drawn.kept_tokens
        return rowseed.linear_logprobs(
            hidden, head, drawn.tokens, kept_tokens=kept, mode="scaled", temperature=TEMPERATURE
        )

    def reward(self, tokens: Tensor) -> float:
        """Capital letters a token."""
        return sum(map(str.isupper, self.tokenizer.decode(tokens, skip_special_tokens=True))) / len(tokens)

    def step(self, number: int) -> Step:
        drawn = self.roll_out(number)
        real = drawn.tokens >= 0
        rewards = torch.tensor([self.reward(tokens[tokens >= 0]) for tokens in drawn.tokens])

        now, advantages = self.score(drawn), (rewards - rewards.mean())[:, None]
        ratios = (now.logprobs - drawn.logprobs).exp()
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        self.optimizer.zero_grad()
        (-(gains + ENTROPY_BONUS * now.entropy)[real].mean()).backward()
        self.optimizer.step()

        with torch.no_grad():
            after = (self.score(drawn).logprobs - drawn.logprobs).exp()
        return Step(drawn, rewards, now.entropy[real].mean().item(), ratios[real].detach(), after[real])


def describe(step: Step) -> str:
    return (
        f"reward {step.rewards.mean():.2f}, entropy {step.entropy:.2f}\n"
        f"    ratios before the update: {step.before.min():.6f} to {step.before.max():.6f}\n"
        f"    after it:                 {step.after.min():.6f} to {step.after.max():.6f}"
    )


if __name__ == "__main__":
    trainer = Trainer()
    for number in range(1, 7):
        print(f"Step {number}: {describe(trainer.step(number))}", flush=True)
