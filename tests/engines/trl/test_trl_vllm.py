"""TRL's real `GRPOTrainer` with a colocated vLLM."""

import datasets
import pytest
import torch
import transformers
import trl
import vllm
from engines.workload import tokenizer
from vllm_engine import ARGUMENTS

from rowseed import SamplingParams
from rowseed.integrations.transformers import generate
from rowseed.integrations.trl import _seeds, seed_vllm

FILTERS = {"temperature": 0.9, "top_k": 20}
OWN = {"typical_p": 0.9, "xtc_probability": 0.5, "xtc_threshold": 0.05, "no_repeat_ngram_size": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small random model. It has no dropout, as vLLM's copy of it has none."""
    folder, words = tmp_path_factory.mktemp("trl"), tokenizer()
    torch.manual_seed(0)
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 1, "n_positions": 128, "initializer_range": 0.3}
    config = transformers.GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    for part in words, transformers.GPT2LMHeadModel(config):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def trainer(folder):
    def reward(prompts, completion_ids, **unused):
        """It is called before the update, so the trainer's model is still the one that was sampled."""
        prompt_ids = tokenizer()(prompts).input_ids
        for ids, seed, completion in zip(prompt_ids, _seeds(7, prompt_ids, trainer), completion_ids, strict=True):
            params = SamplingParams(seed=seed, **FILTERS, **OWN)
            wanted = generate(trainer.model, torch.tensor([ids]), params, max_new_tokens=4, use_cache=False)
            trainer.pairs.append((tuple(completion), tuple(wanted[0, len(ids) :].tolist())))
        return [sum(ids) / len(ids) for ids in completion_ids]

    sizes = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 4}
    quiet = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True}
    settings = {"use_vllm": True, "generation_kwargs": OWN, "learning_rate": 0.03, "logging_steps": 1, **FILTERS}
    config = trl.GRPOConfig(folder / "run", **settings, **sizes, **quiet)
    # Of one length: TRL pads on the left without position ids, which would move GPT-2's logits.
    data = datasets.Dataset.from_dict({"prompt": ["Once upon a", "Hello, world", "a b a", "Hello, world"]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trl.generation.vllm_generation.LLM", lambda **theirs: vllm.LLM(**theirs | ARGUMENTS))
        trainer = trl.GRPOTrainer(str(folder), reward, config, data)
    trainer.pairs = []
    return trainer


def test_vllm_gives_the_samples_of_the_trainer_s_own_model_at_each_step(trainer):
    seed_vllm(trainer, 7)
    trainer.train()
    drawn, wanted = zip(*trainer.pairs, strict=True)
    assert drawn == wanted and len(set(drawn)) == 8
    for step in trainer.state.log_history[:2]:  # on policy, which TRL sees only within the kept sets
        ratios = [step[f"sampling/importance_sampling_ratio/{end}"] for end in ("min", "max")]
        assert ratios == pytest.approx([1, 1], abs=1e-2)


def test_a_filter_without_kept_sets_is_refused(trainer, monkeypatch):
    monkeypatch.setattr(trainer.vllm_generation, "return_sampling_mask", False)
    monkeypatch.setattr(trainer.vllm_generation, "top_k", 0)
    monkeypatch.setattr(trainer.vllm_generation, "generation_kwargs", {"typical_p": 0.5})
    with pytest.raises(ValueError, match="after typical"):
        seed_vllm(trainer, 7)
    monkeypatch.setattr(trainer, "vllm_importance_sampling_correction", False)
    seed_vllm(trainer, 7)
    assert trainer.vllm_generation.generation_kwargs == {"extra_args": {"typical_p": 0.5}}


def test_a_vllm_without_rowseed_is_refused(trainer, monkeypatch):
    monkeypatch.delattr(trainer.vllm_generation.llm.llm_engine.model_executor.driver_worker, "confirm_rowseed")
    with pytest.raises(ValueError, match="ROWSEED_SAMPLER=1"):
        seed_vllm(trainer, 7)
