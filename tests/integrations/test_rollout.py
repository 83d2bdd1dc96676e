"""`rollout`, and TRL's real `GRPOTrainer` on top of it."""

import copy
import re
import types
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from engines import workload
from small_models import END, IDS, LENGTH, MASK, PARAMS, REQUESTS, VOCAB, alone, small_gpt2
from tokenizers import Tokenizer, models, pre_tokenizers

import rowseed
from rowseed import SamplingParams
from rowseed.integrations import trl as integration
from rowseed.integrations.transformers import batch_invariant, generate, rollout

MODEL = small_gpt2()
OPTIONS = {"attention_mask": MASK, "max_new_tokens": LENGTH, "pad_token_id": END}


def lists(tokens):
    return [row[row >= 0].tolist() for row in tokens]


@pytest.mark.parametrize("mode", ["raw", "scaled", "filtered"])
def test_a_rollout_has_the_tokens_of_generate_and_the_bits_of_logprobs(mode):
    drawn = rollout(MODEL, IDS, PARAMS, mode=mode, kept_width=None if mode == "filtered" else VOCAB, **OPTIONS)
    assert lists(drawn.tokens) == alone(MODEL)
    output = generate(MODEL, IDS, PARAMS, return_dict_in_generate=True, output_logits=True, **OPTIONS)
    for row, request in enumerate(REQUESTS):
        tokens, settings = lists(drawn.tokens)[row], workload.settings(request.params)
        used = {"raw": {}, "scaled": {"temperature": request.params.temperature}, "filtered": settings}[mode]
        for t, token in enumerate(tokens):
            logits = output.logits[t][row, None]
            penalised = workload.penalised(request, tokens[:t], logits)
            scored = penalised if mode == "filtered" else logits
            assert drawn.logprobs[row, t] == rowseed.logprobs(scored, torch.tensor([token]), mode=mode, **used)
            if mode != "filtered":
                assert torch.equal(drawn.kept_tokens[row, t], rowseed.kept_tokens(penalised, VOCAB, **settings)[0])


def replay_ratios(settings, **keywords):
    """The manual's recipe, before any update."""
    params = SamplingParams(seed=1, temperature=0.8, **settings).split(2)
    drawn = rollout(MODEL, IDS[[0, 0]], params, max_new_tokens=LENGTH, pad_token_id=END, **keywords)
    hidden = MODEL.base_model(torch.cat([IDS[[0, 0]], drawn.tokens.clamp(min=0)], 1)).last_hidden_state
    arguments = {"kept_tokens": drawn.kept_tokens, "mode": "scaled", "temperature": 0.8}
    new = rowseed.linear_logprobs(hidden[:, IDS.shape[1] - 1 : -1], MODEL.lm_head.weight, drawn.tokens, **arguments)
    return (new.logprobs - drawn.logprobs).exp()


REWEIGHTINGS = [
    {"repetition_penalty": 1.5},
    {"frequency_penalty": 1},
    {"presence_penalty": 1},
    {"dry_multiplier": 2, "dry_allowed_length": 1},
    {"dynatemp_range": 0.5},
    {"logit_bias": {5: 2}},
]


@pytest.mark.parametrize("settings", REWEIGHTINGS, ids=str)
def test_a_replay_that_would_not_be_the_rollout_is_refused_and_its_remedy_works(settings):
    with pytest.raises(ValueError, match='record mode="scaled" without kept_width'):
        replay_ratios({"top_k": 20, **settings}, kept_width=20)
    assert (replay_ratios({"top_k": 20, **settings}, mode="scaled") - 1).abs().max() < 1e-4


def test_a_replay_follows_bans_and_every_filter():
    bans = {"logit_bias": {5: -torch.inf}, "no_repeat_ngram_size": 2, "min_tokens": 9}
    filters = {"top_k": 20, "typical_p": 0.9, "xtc_probability": 0.5, "xtc_threshold": 0.05}
    assert (replay_ratios(bans | filters, kept_width=20, suppress_tokens=[6]) - 1).abs().max() < 1e-4


@pytest.mark.parametrize("recorded", [{"kept_width": VOCAB}, {"mode": "scaled"}], ids=str)
@pytest.mark.parametrize("setting", [{"sequence_bias": [[[5], 2.0]]}, {"guidance_scale": 2.0}], ids=str)
def test_a_replay_is_refused_after_transformers_own_reweighting(recorded, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        replay_ratios({}, **recorded, **setting)


@pytest.mark.parametrize("settings", [{"top_k": 50}, {"top_p": 0.99}], ids=str)
def test_a_kept_set_that_does_not_fit_is_an_error(settings):
    with pytest.raises(ValueError, match="do not fit kept_width=20"):
        replay_ratios(settings, kept_width=20)


def test_a_row_ends_at_its_end_token_or_where_a_criterion_stops_it():
    whole = rollout(MODEL, IDS, PARAMS, **{**OPTIONS, "eos_token_id": None})
    end = whole.tokens[0, 2].item()

    def stop_row_1(ids, scores):
        return (torch.arange(len(ids)) == 1) & (ids.shape[1] >= IDS.shape[1] + 1)

    cut = rollout(MODEL, IDS, PARAMS, stopping_criteria=[stop_row_1], eos_token_id=end, **OPTIONS)
    first = whole.tokens[0].tolist()
    assert lists(cut.tokens)[:2] == [first[: first.index(end) + 1], whole.tokens[1, :1].tolist()]
    assert cut.kept_tokens is None and not cut.logprobs[cut.tokens < 0].any()


@pytest.mark.parametrize("drafts", [{"prompt_lookup_num_tokens": 3}, {"assistant_model": small_gpt2(1)}], ids=list)
def test_drafts_leave_the_verified_steps(drafts):
    plain, drafted = (
        rollout(MODEL, IDS[:1], PARAMS[0], kept_width=20, max_new_tokens=LENGTH, **it) for it in ({}, drafts)
    )
    torch.testing.assert_close(vars(drafted), vars(plain), rtol=0, atol=1e-4)


@pytest.mark.parametrize("keywords", [{"output_logits": True}, {"kept_width": 0}, {"mode": "warped"}], ids=str)
def test_a_bad_keyword_is_named(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        rollout(MODEL, IDS, PARAMS, **OPTIONS, **keywords)


def trainer_with(folder, batch_size=None, prompts=("5 6 7", "9", "1 2", "5 6 7"), model=MODEL, **options):
    """Its tokens are their own numbers. The second result gathers the completions."""
    words = Tokenizer(models.WordLevel({str(number): number for number in range(VOCAB)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=str(END), pad_token=str(END))
    tokenizer.chat_template = (
        "{% for m in messages %}3 {{ m.content }} {% endfor %}{% if add_generation_prompt %}4{% endif %}"
    )
    seen = []

    def reward(completion_ids, **unused):
        seen.append(completion_ids)
        return [sum(ids) / len(ids) for ids in completion_ids]

    defaults = {"max_steps": 3, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6}
    quiet = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True}
    config = trl.GRPOConfig(
        folder, learning_rate=0.01, temperature=0.9, **{"top_k": 30, **quiet, **defaults, **options}
    )
    data = datasets.Dataset.from_dict({"prompt": list(prompts)})
    hook = integration.rollout_func(1234, batch_size=batch_size)
    with pytest.warns(UserWarning, match="experimental"):
        return trl.GRPOTrainer(copy.deepcopy(model), reward, config, data, data, tokenizer, rollout_func=hook), seen


def test_grpo_ends_with_the_same_weights_for_two_rollout_batch_sizes(tmp_path):
    (first, first_seen), (second, second_seen) = (trainer_with(tmp_path, size) for size in (8, 3))
    for trainer in first, second:
        transformers.set_seed(0)  # for the trainer's own dropout and shuffle
        trainer.train()
    assert first_seen == second_seen and len({tuple(ids) for step in first_seen for ids in step}) == 24
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(first.model.lm_head.weight, MODEL.lm_head.weight)


def test_grpo_trains_a_batch_invariant_model_whose_first_ratios_are_1(tmp_path, monkeypatch):
    options = {"model": batch_invariant(small_gpt2()), "disable_dropout": True, "bf16": True, "num_iterations": 2}
    runs, scores = [trainer_with(tmp_path, size, **options) for size in (8, 3)], []
    (first, first_seen), (second, second_seen) = runs
    score = first._get_per_token_logps_and_entropies
    monkeypatch.setattr(
        first, score.__name__, lambda *args, **kwargs: scores.append(score(*args, **kwargs)) or scores[-1]
    )
    for trainer, _ in runs:
        transformers.set_seed(0)
        trainer.train()
    old, new, updated = (logprobs.detach().flatten().sort().values for logprobs, *_ in scores[:3])  # TRL shuffles
    assert torch.equal(old, new) and not torch.equal(old, updated) and first_seen == second_seen
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def test_a_step_s_samples_do_not_depend_on_how_often_it_generates(tmp_path):
    options = {"max_steps": 1, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    runs = [trainer_with(tmp_path, prompts=["5 6"] * 4, steps_per_generation=n, **options) for n in (1, 2)]
    for trainer, _ in runs:
        trainer.train()
    (a, b), [both] = (seen for _, seen in runs)
    assert a + b == both and a != b


@pytest.mark.parametrize("training", [True, False])
def test_processes_share_out_one_process_s_samples_of_a_chat(tmp_path, training, monkeypatch):
    trainer, prompts = trainer_with(tmp_path)[0], [[{"role": "user", "content": "7"}]] * 4
    trainer.model.train(training)
    whole, seeds = trainer.rollout_func(prompts, trainer), integration._seeds(1234, [[3, 7, 4]] * 4, trainer)
    assert whole["prompt_ids"] == [[3, 7, 4]] * 4 and trainer.model.training == training and len(set(seeds)) == 4
    params = [SamplingParams(seed=seed, temperature=0.9, top_k=30) for seed in seeds]
    assert whole["completion_ids"] == lists(
        rollout(MODEL, torch.tensor(whole["prompt_ids"]), params, max_new_tokens=6).tokens
    )
    monkeypatch.setattr(trainer, "accelerator", types.SimpleNamespace(process_index=1, num_processes=2))
    assert integration._seeds(1234, [[3, 7, 4]] * 2, trainer) == seeds[2:]
    assert integration._seeds(1234, [[3, 7, 4]] * 4, trainer, processes=2) == seeds  # vLLM's tensor parallelism


def test_no_sample_counts_as_off_policy_because_of_a_filter(tmp_path, monkeypatch):
    trainer, _ = trainer_with(tmp_path, max_steps=1, top_k=5, off_policy_mask_threshold=0.05)
    judge, verdicts = trainer.get_off_policy_mask, []

    def noted(**arguments):
        verdicts.append(judge(**arguments)[arguments["advantages"] < 0])
        return judge(**arguments)

    monkeypatch.setattr(trainer, "get_off_policy_mask", noted)
    trainer.train()
    assert len(verdicts[0]) and verdicts[0].all()


def test_generation_kwargs_take_rowseed_s_samplers(tmp_path):
    own = {"dry_multiplier": 3, "dry_allowed_length": 0, "xtc_probability": 1, "xtc_threshold": 0.02, "min_tokens": 3}
    own |= {"logit_bias": {END: 30.0}, "presence_penalty": 1}
    trainer, _ = trainer_with(tmp_path, generation_kwargs={**own, "suppress_tokens": [5]})
    completions = trainer.rollout_func(["5 6"] * 4, trainer)["completion_ids"]
    seeds = integration._seeds(1234, [[5, 6]] * 4, trainer)
    params = [SamplingParams(seed=seed, temperature=0.9, top_k=30, **own) for seed in seeds]
    wanted = rollout(MODEL, torch.tensor([[5, 6]] * 4), params, max_new_tokens=6, suppress_tokens=[5])
    assert completions == lists(wanted.tokens) and {len(ids) for ids in completions} == {4}

    trainer.generation_kwargs["seed"] = 1
    with pytest.raises(ValueError, match="leave seed out"):
        trainer.rollout_func(["5"], trainer)
    trainer.use_vllm = True
    with pytest.raises(ValueError, match="call rowseed's seed_vllm"):
        trainer.rollout_func(["5"], trainer)
    with pytest.raises(ValueError, match="no rollout_func"):
        integration.seed_vllm(trainer, 1)
    trainer.rollout_func, trainer.vllm_mode = None, "server"
    with pytest.raises(ValueError, match="colocate"):
        integration.seed_vllm(trainer, 1)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("use_dora", [False, True])
def test_the_manual_s_recipe_is_right_for_a_head_with_an_adapter(use_dora):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], recipe := {})
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["lm_head"], init_lora_weights=False, use_dora=use_dora
    )
    model = peft.get_peft_model(small_gpt2(), adapter).eval()
    drawn = rollout(model, IDS[:1], PARAMS[0], kept_width=20, max_new_tokens=LENGTH)
    hidden = model.get_decoder()(torch.cat([IDS[:1], drawn.tokens], 1)).last_hidden_state[:, IDS.shape[1] - 1 : -1]
    head, replay = (
        model.get_output_embeddings(),
        {"kept_tokens": drawn.kept_tokens, "mode": "scaled", "temperature": 0.9},
    )
    weight, bias = recipe["weight_and_bias"](head, hidden)
    right = rowseed.linear_logprobs(hidden, weight, drawn.tokens, bias=bias, **replay).logprobs
    wrong = rowseed.linear_logprobs(hidden, head.weight, drawn.tokens, **replay).logprobs
    assert (right - drawn.logprobs).abs().max() < 1e-4 < 0.1 < (wrong - drawn.logprobs).abs().max()
    right.sum().backward()
    assert head.lora_A["default"].weight.grad.any()
