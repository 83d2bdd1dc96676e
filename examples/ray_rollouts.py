"""RL rollouts on Ray that do not depend on the number of actors, their batch sizes or their crashes.

python examples/ray_rollouts.py --batch-sizes 7 10
"""

import argparse
import hashlib
import json
from collections import deque
from dataclasses import dataclass, field

import ray
import torch
from ray.actor import ActorHandle
from ray.util.queue import Empty, Queue
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import rowseed


@dataclass(frozen=True)
class Job:
    """One training step's rollouts."""

    run_seed: int = 0
    step: int = 0
    samples: int = 4
    new_tokens: int = 4
    temperature: float = 0.9
    top_p: float = 0.95
    batch_model: bool = False  # Faster, but the model's logits then depend on the rest of the batch.


@dataclass
class Rollout:
    prompt_index: int
    sample_index: int
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    logit_digests: list[str] = field(default_factory=list)  # If two runs part, these tell whether the model did.


class RolloutWorker:
    def __init__(self, model_name: str, dtype: str = "float32") -> None:
        self.model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)

    def next_logits(self, rollouts: list[Rollout]) -> torch.Tensor:
        rows = [torch.tensor(rollout.prompt + rollout.tokens) for rollout in rollouts]
        padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        mask = padded >= 0
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits: torch.Tensor = self.model(
            padded.clamp(min=0), attention_mask=mask, position_ids=positions, logits_to_keep=1, use_cache=False
        ).logits[:, -1]
        return logits

    @torch.inference_mode()
    def extend(self, rollouts: list[Rollout], job: Job) -> None:
        """Adds one token to each rollout."""
        model_batches = [rollouts] if job.batch_model else [[rollout] for rollout in rollouts]
        logits = torch.cat([self.next_logits(batch) for batch in model_batches])
        drawn = rowseed.sample_with_logprobs(
            logits,
            seed=[rowseed.derive_seed(job.run_seed, job.step, r.prompt_index, r.sample_index) for r in rollouts],
            offset=[len(r.prompt) + len(r.tokens) for r in rollouts],
            temperature=job.temperature,
            top_p=job.top_p,
            mode="filtered",
        )
        for rollout, row, token, logprob in zip(rollouts, logits, drawn.tokens, drawn.logprobs, strict=True):
            rollout.tokens.append(int(token))
            rollout.logprobs.append(float(logprob))
            rollout.logit_digests.append(hashlib.sha1(row.float().numpy()).hexdigest())

    def drain(self, prompts: Queue, finished: Queue, job: Job, batch_size: int) -> None:
        """Pulls a prompt whenever the batch has room, until there are none left."""
        active: deque[Rollout] = deque()
        while True:
            try:
                while len(active) < batch_size:
                    index, prompt = prompts.get_nowait()
                    active.extend(Rollout(index, sample, prompt) for sample in range(job.samples))
            except Empty:
                if not active:
                    return
            self.extend(list(active)[:batch_size], job)
            while active and len(active[0].tokens) == job.new_tokens:
                finished.put(active.popleft())


def start_actors(count: int, *arguments: str, worker: type = RolloutWorker) -> list[ActorHandle]:
    actor_class = ray.remote(num_cpus=1, max_restarts=3, max_task_retries=3)(worker)
    return [actor_class.remote(*arguments) for _ in range(count)]


def collect(actors: list[ActorHandle], batch_sizes: list[int], prompts: list[list[int]], job: Job) -> list[Rollout]:
    """Every sample of every prompt, in order."""
    waiting, finished = Queue(), Queue()
    wanted = [(index, sample) for index in range(len(prompts)) for sample in range(job.samples)]
    done: dict[tuple[int, int], Rollout] = {}
    # Ray restarts an actor that dies. The prompts that it held are then missing, and go round again.
    while missing := sorted({index for index, sample in wanted if (index, sample) not in done}):
        waiting.put_nowait_batch([(index, prompts[index]) for index in missing])
        pairs = zip(actors, batch_sizes, strict=True)
        ray.get([actor.drain.remote(waiting, finished, job, batch_size) for actor, batch_size in pairs])
        done |= {(r.prompt_index, r.sample_index): r for r in finished.get_nowait_batch(finished.size())}
    return [done[key] for key in wanted]


def make_prompts(model_name: str, count: int) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    openings = ["Chapter", "On day", "There were only"]
    return [tokenizer.encode(f"{openings[index % 3]} {index}") for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prompts", type=int, default=128)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[7, 10], help="one for each actor")
    parser.add_argument("--batch-model", action="store_true")
    args = parser.parse_args()
    if min(args.batch_sizes) < 1:
        parser.error("batch sizes must be at least 1")

    ray.init(num_cpus=len(args.batch_sizes))
    actors = start_actors(len(args.batch_sizes), args.model, args.dtype)
    prompts = make_prompts(args.model, args.prompts)
    rollouts = collect(actors, args.batch_sizes, prompts, Job(batch_model=args.batch_model))
    results = json.dumps([(rollout.tokens, rollout.logprobs) for rollout in rollouts])
    print(f"{len(rollouts)} rollouts, digest {hashlib.sha1(results.encode()).hexdigest()}")


if __name__ == "__main__":
    main()
