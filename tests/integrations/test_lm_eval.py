"""lm-eval's real evaluator and command, on a local task and a small random model."""

import json
import os
import subprocess
import sys

import lm_eval
import pytest
import tokenizers
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.tasks import TaskManager
from small_models import END, VOCAB, small_gpt2

import rowseed
from rowseed.integrations.lm_eval import RowseedLM
from rowseed.integrations.transformers import generate

PROMPTS = ["5 6 7", "9", "5 6 7", "1 2 3 4 5"]
SAMPLING = {"temperature": 1.5, "top_p": 0.95, "dry_multiplier": 2, "dry_allowed_length": 1}
STOPS = list(range(80, 92))  # special tokens: lm-eval stops at them, but cannot cut the text there


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm_eval")
    names = {f"<{token}>" if token >= STOPS[0] else str(token): token for token in range(VOCAB)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(names, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    stops = [f"<{token}>" for token in STOPS]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"<{END}>")
    tokenizer.add_special_tokens({"additional_special_tokens": stops})
    for part in tokenizer, small_gpt2():
        part.save_pretrained(folder / "model")
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    (folder / "tasks").mkdir()
    for name in "first", "second":
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": str(folder / "data.jsonl"), "cache_dir": str(folder / "cache")},
            "test_split": "train",
            "output_type": "generate_until",
            "doc_to_text": "{{prompt}} 8",
            "doc_to_target": "a",
            "repeats": 3,
            "generation_kwargs": {"until": stops, "max_gen_toks": 8, "do_sample": True, **SAMPLING},
            "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        }
        (folder / "tasks" / f"{name}.yaml").write_text(json.dumps(task))
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it takes seconds to list packages


def texts(folder, tasks=("first",), seed=",seed=1", **options):
    manager = TaskManager(include_path=str(folder / "tasks"), include_defaults=False)
    arguments = f"pretrained={folder / 'model'}{seed}"
    results = lm_eval.simple_evaluate(
        "rowseed", arguments, list(tasks), device="cpu", task_manager=manager, bootstrap_iters=0, **options
    )
    return {task: [sample["resps"][0] for sample in samples] for task, samples in results["samples"].items()}


def alone(task, document, repeat):
    prompt = torch.tensor([[*map(int, PROMPTS[document].split()), 8]])
    params = rowseed.SamplingParams(seed=rowseed.derive_seed(1, task, document, 0, repeat), **SAMPLING)
    tokens = generate(small_gpt2(), prompt, params, max_new_tokens=8, eos_token_id=[END, *STOPS])[0, prompt.shape[1] :]
    return " ".join(f"<{it}>" if it >= STOPS[0] else str(it) for it in tokens.tolist() if it not in (END, *STOPS))


def test_a_sample_is_that_of_its_seed_for_any_batch_size_order_and_limit(folder):
    wanted = {
        task: [[alone(task, doc, repeat) for repeat in range(3)] for doc in range(4)] for task in ("first", "second")
    }
    assert len({text for task in wanted.values() for document in task for text in document}) > 18
    assert texts(folder, ["second", "first"], batch_size=5) == wanted
    assert texts(folder, batch_size=1, limit=2) == {"first": wanted["first"][:2]}


def test_lm_eval_s_own_seed_is_the_default(folder):
    assert texts(folder, seed="", torch_random_seed=1, limit=1)["first"] == [[alone("first", 0, n) for n in range(3)]]
    with pytest.raises(TypeError, match="seed must be an integer"):
        RowseedLM(str(folder / "model"), seed="one")


def test_a_request_samples_if_it_has_do_sample_or_a_temperature(folder, tmp_path):
    def distinct(model, **settings):
        request = Instance("generate_until", {}, ("5 6", {"max_gen_toks": 4, **settings}), 0, ("task", 0, 3))
        return len(set(model.generate_until([request] * 3)))

    model = RowseedLM(str(folder / "model"), device="cpu", batch_size=3, seed=1)
    assert distinct(model) == distinct(model, do_sample=False, temperature=1) == 1
    assert distinct(model, do_sample=True) == distinct(model, temperature=1) == 3
    cached = CachingLM(model, str(tmp_path / "cache.db"))
    assert distinct(cached, do_sample=True) == distinct(cached, do_sample=True) == 3 and distinct(cached) == 1
    with pytest.raises(ValueError, match="use_cache"):
        distinct(cached, temperature=1)


def test_a_batch_invariant_model_has_the_same_texts_and_scores_at_any_batch_size(folder):
    sampled = [
        Instance("generate_until", {}, (it, {"max_gen_toks": 8, **SAMPLING}), 0, ("task", 0, 1)) for it in PROMPTS
    ]
    scored = [Instance("loglikelihood", {}, (it, " 8 9 10"), 0) for it in PROMPTS]
    results = []
    for size in 1, 4:
        arguments = f"pretrained={folder / 'model'},seed=1,batch_invariant=true,device=cpu,batch_size={size}"
        model = RowseedLM.create_from_arg_string(arguments)
        results.append((model.generate_until(sampled), model.loglikelihood(scored)))
    assert results[0] == results[1]
    with pytest.raises(ValueError, match="batch_invariant does not cover dropout"):
        model.model.train()(torch.tensor([[1]]))


@pytest.mark.whole
def test_the_launcher_runs_lm_eval_s_command(folder, tmp_path):
    flags = f"--model rowseed --model_args pretrained={folder / 'model'},seed=1 --device cpu --limit 1 --batch_size 2"
    flags += f" --tasks {folder / 'tasks/first.yaml'} --log_samples --output_path {tmp_path}"
    command = [sys.executable, "-m", "rowseed.integrations.lm_eval", *flags.split()]
    subprocess.run(command, check=True, env={**os.environ, "HF_HUB_OFFLINE": "1"})
    [samples] = tmp_path.glob("**/samples_*.jsonl")
    assert json.loads(samples.read_text())["resps"] == [[alone("first", 0, n) for n in range(3)]]
