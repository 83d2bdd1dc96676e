"""Speculative decoding that changes no token: distilgpt2 drafts for gpt2, with the request's own seed and offsets."""

import random
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import rowseed

TARGET, DRAFTER = "openai-community/gpt2", "distilbert/distilgpt2"
PROMPT, SEED = "The first thing that the expedition found on the island was", 7
SETTINGS: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9}
Drafter = Callable[[list[int], int], list[int]]  # from the text so far and a count, to that many guesses


class Model:
    """A language model that keeps the KV cache of the last text that it saw, and goes on from where a new one parts."""

    def __init__(self, name: str) -> None:
        self.network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.cache, self.seen = transformers.DynamicCache(), list[int]()

    @torch.no_grad()
    def logits(self, text: list[int], count: int = 1) -> Tensor:
        """[count, V]: the logits that follow each of the last `count` tokens."""
        kept = 0
        while kept < min(len(self.seen), len(text) - count) and self.seen[kept] == text[kept]:
            kept += 1
        if kept < len(self.seen):
            self.cache.crop(kept - len(self.seen))
        self.seen = list(text)
        logits: Tensor = self.network(torch.tensor([text[kept:]]), self.cache, logits_to_keep=count).logits
        return logits[0]

    def decode(self, prompt: list[int], count: int) -> list[int]:
        """Plain decoding. It is also how a model drafts: with the same noise, it tends to pick the target's token."""
        text = list(prompt)
        for _ in range(count):
            text += rowseed.sample(self.logits(text), SEED, len(text), **SETTINGS).tolist()
        return text[len(prompt) :]


def speculate(target: Model, drafter: Drafter, prompt: list[int], count: int, length: int) -> tuple[list[int], int]:
    """`count` new tokens from drafts of `length`, and how many passes of the target that took."""
    text, passes = list(prompt), 0
    while (missing := len(prompt) + count - len(text)) > 0:
        draft = drafter(text, min(length, missing - 1))
        logits = target.logits(text + draft, len(draft) + 1)
        drafts = torch.tensor([draft], dtype=torch.int64)
        result = rowseed.verify_draft(logits[None], drafts, SEED, len(text), **SETTINGS)
        text += result.tokens[0, : int(result.accepted) + 1].tolist()
        passes += 1
    return text[len(prompt) :], passes


def random_drafter(vocab: int) -> Drafter:
    guesses = random.Random(0)
    return lambda text, count: [guesses.randrange(vocab) for _ in range(count)]


def acceptance(target: Model, drafter: Model, text: list[int], count: int, seeds: int = 200) -> dict[str, float]:
    """How often a draft is accepted, on average over the last `count` positions of a text."""
    p, q = (model.logits(text, count) for model in (target, drafter))
    offset = torch.arange(len(text) - count, len(text)) + 1

    def agreement(apart: int) -> float:
        same = [
            rowseed.sample(p, seed, offset, **SETTINGS) == rowseed.sample(q, seed + apart, offset, **SETTINGS)
            for seed in range(seeds)
        ]
        return torch.stack(same).float().mean().item()

    shares = [(rowseed.filter_logits(logits, **SETTINGS) / SETTINGS["temperature"]).softmax(-1) for logits in (p, q)]
    return {
        "with shared seeds": agreement(0),
        "at best, with rejection sampling: the sum of min(p, q)": torch.minimum(*shares).sum(-1).mean().item(),
        "with unrelated seeds": agreement(seeds),
    }


def main(count: int = 32) -> int:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    target, drafter = Model(TARGET), Model(DRAFTER)
    prompt = tokenizer.encode(PROMPT)
    plain = target.decode(prompt, count)
    print(f"Plain decoding, {count} passes of {TARGET}:\n    {tokenizer.decode(prompt + plain)!r}\n")

    runs: list[tuple[str, Drafter, int]] = [(DRAFTER, drafter.decode, length) for length in range(1, 9)]
    runs.append(("random guesses", random_drafter(len(tokenizer)), 4))
    same = True
    for name, guess, length in runs:
        tokens, passes = speculate(target, guess, prompt, count, length)
        same &= tokens == plain
        verdict = "the same text" if tokens == plain else "ANOTHER TEXT"
        print(f"Drafts of {length} from {name}: {passes} passes, {verdict}", flush=True)

    print("\nThe share of drafts that is accepted along that text")
    for how, share in acceptance(target, drafter, prompt + plain[:-1], count).items():
        print(f"    {share:.1%} {how}")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
