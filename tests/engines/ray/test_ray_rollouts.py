"""The rollouts of examples/ray_rollouts.py, on real Ray actors."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import ray
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import rowseed

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))
import ray_rollouts
from ray_rollouts import Job, RolloutWorker, collect, make_prompts, start_actors

REAL_MODEL = "distilbert/distilgpt2"
JOB = Job(run_seed=2024, step=17, samples=4, new_tokens=3)


class ObservedWorker(RolloutWorker):
    """A worker that counts its rows, can change its model, and can be told to die."""

    rows = 0
    rows_to_live = float("inf")

    def load(self, *arguments):
        RolloutWorker.__init__(self, *arguments)

    def take_row_count(self):
        rows, self.rows = self.rows, 0
        return rows

    def die_after(self, rows):
        self.rows, self.rows_to_live = 0, rows
        return os.getpid()

    def pid(self):
        return os.getpid()

    def extend(self, rollouts, job):
        super().extend(rollouts, job)
        self.rows += len(rollouts)
        if self.rows >= self.rows_to_live:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """GPT-2's vocabulary on a narrow body: distilgpt2 takes a minute for each run made row by row."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2, initializer_range=0.5)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def prompts():
    return make_prompts(REAL_MODEL, 128)


@pytest.fixture(scope="module")
def actors(small_model):
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "run this through tests/engines/run.sh"
    for module in ray_rollouts, sys.modules[__name__]:
        ray.cloudpickle.register_pickle_by_value(module)
    ray.init(num_cpus=3, include_dashboard=False, object_store_memory=2**27)
    actors = start_actors(3, small_model, worker=ObservedWorker)
    ray.get([actor.pid.remote() for actor in actors])
    yield actors
    ray.shutdown()


@pytest.fixture(scope="module")
def one_actor(actors, prompts):
    return collect(actors[:1], [5], prompts, JOB)


def test_rollouts_are_those_of_a_plain_loop(one_actor, small_model, prompts):
    assert [(r.prompt_index, r.sample_index) for r in one_actor] == [(p, s) for p in range(128) for s in range(4)]
    assert len({tuple(rollout.tokens) for rollout in one_actor}) > 500
    worker = RolloutWorker(small_model)
    for rollout in one_actor[::37]:
        seed = rowseed.derive_seed(JOB.run_seed, JOB.step, rollout.prompt_index, rollout.sample_index)
        for position, (token, logprob) in enumerate(zip(rollout.tokens, rollout.logprobs, strict=True)):
            with torch.no_grad():
                logits = worker.next_logits([replace(rollout, tokens=rollout.tokens[:position])])
            offset = len(prompts[rollout.prompt_index]) + position
            expected = rowseed.sample_with_logprobs(
                logits, seed, offset, temperature=JOB.temperature, top_p=JOB.top_p, mode="filtered", backend="torch"
            )
            assert (token, logprob) == (expected.tokens.item(), expected.logprobs.item())


@pytest.mark.parametrize("batch_sizes", [[7, 10], [3, 13, 30]], ids=str)
def test_actors_and_batch_sizes_change_no_bit(actors, prompts, one_actor, batch_sizes):
    team = actors[: len(batch_sizes)]
    ray.get([actor.take_row_count.remote() for actor in team])
    assert collect(team, batch_sizes, prompts, JOB) == one_actor
    assert min(ray.get([actor.take_row_count.remote() for actor in team])) > 0


def test_a_killed_actor_changes_no_bit(actors, prompts, one_actor):
    victim = ray.get(actors[0].die_after.remote(40))  # In the middle of a batch, with part of a prompt delivered.
    assert collect(actors[:2], [9, 11], prompts, JOB) == one_actor
    assert ray.get(actors[0].pid.remote()) != victim


def test_another_step_draws_other_samples(actors, prompts, one_actor):
    other = collect(actors[:1], [5], prompts[:4], replace(JOB, step=JOB.step + 1))
    assert all(new.tokens != old.tokens for new, old in zip(other, one_actor[:16], strict=True))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_with_a_batched_model_rollouts_part_only_where_its_logits_do(actors, prompts, capsys, dtype):
    if dtype == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this processor takes over ten minutes in bfloat16")
    job = replace(JOB, batch_model=True)
    ray.get([actor.load.remote(REAL_MODEL, dtype) for actor in actors[:2]])
    first, second = collect(actors[:1], [64], prompts, job), collect(actors[:2], [21, 30], prompts, job)
    parted = other_logits = 0
    for a, b in zip(first, second, strict=True):
        parted += a.tokens != b.tokens
        other_logits += a.logit_digests != b.logit_digests
        for position in range(job.new_tokens):
            if a.logit_digests[position] == b.logit_digests[position]:
                assert (a.tokens[position], a.logprobs[position]) == (b.tokens[position], b.logprobs[position])
    with capsys.disabled():
        print(f"\nbatched {dtype} model: of {len(first)} rollouts, {other_logits} saw other logits, {parted} parted")
