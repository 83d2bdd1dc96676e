"""Each field of `GenerationConfig` does what it does in `model.generate`, or is refused by name."""

import copy
import warnings

import pytest
import torch
import transformers
from integrations.small_models import END, IDS, MASK, PARAMS, small_gpt2
from transformers import GenerationConfig

import rowseed
from rowseed import SamplingParams
from rowseed.integrations.transformers import generate

FIELDS = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
GREEDY = SamplingParams(temperature=0)
PROMPT = IDS[:1]
FIRST = small_gpt2().generate(PROMPT, max_new_tokens=2)[0, -2:].tolist()

REFUSED = {
    "temperature": 0.5,
    "top_k": 1,
    "top_p": 0.5,
    "min_p": 0.1,
    "repetition_penalty": 1.5,
    "do_sample": False,
    "num_beams": 2,
    "token_healing": True,
    "watermarking_config": transformers.WatermarkingConfig(),
    "assistant_ensemble_weight": 0.5,
    "penalty_alpha": 0.5,
    "dola_layers": "high",
    "constraints": [object],
    "force_words_ids": [[1]],
}
WARPERS = {"top_h": 0.6, "typical_p": 0.7, "epsilon_cutoff": 0.03, "eta_cutoff": 0.5}

_ENDS = {"eos_token_id": FIRST[0]}
_DICT = {"return_dict_in_generate": True}
_LOOKUP = {"prompt_lookup_num_tokens": 2}
# A value, and the other arguments that it needs. Each of these changes what `model.generate` returns.
CHANGES_THE_RESULT = {
    "max_length": (9, {"max_new_tokens": None}),
    "max_new_tokens": (2, {}),
    "min_length": (10, _ENDS),
    "min_new_tokens": (2, _ENDS),
    "max_time": (1e-9, {}),
    "encoder_repetition_penalty": (50.0, {}),
    "no_repeat_ngram_size": (1, {"sequence_bias": [[[5], 50.0]]}),
    "encoder_no_repeat_ngram_size": (1, {"sequence_bias": [[[5], 50.0]]}),
    "bad_words_ids": ([FIRST], {}),
    "renormalize_logits": (True, {**_DICT, "output_scores": True}),
    "forced_bos_token_id": (3, {"inputs": PROMPT[:, :1]}),
    "forced_eos_token_id": (3, {}),
    "remove_invalid_values": (True, {**_DICT, "output_scores": True, "sequence_bias": [[[5], -torch.inf]]}),
    "exponential_decay_length_penalty": ((1, 1000.0), {}),
    "suppress_tokens": (FIRST, {}),
    "begin_suppress_tokens": (FIRST, {}),
    "sequence_bias": ([[[5], 50.0]], {}),
    "guidance_scale": (5.0, {}),
    "output_attentions": (True, _DICT),
    "output_hidden_states": (True, _DICT),
    "output_scores": (True, _DICT),
    "output_logits": (True, _DICT),
    "return_dict_in_generate": (True, {}),
    "pad_token_id": (6, {"inputs": torch.tensor([[6, 6, 6, 5]])}),
    "bos_token_id": (3, {"inputs": None}),
    "eos_token_id": (FIRST[0], {}),
}
# These change how the tokens are computed, need another kind of model or method, or fail in the same way.
CHANGES_NO_TOKEN = {
    "early_stopping": (True, {}),
    "stop_strings": (["a"], {}),
    "use_mtp": (True, {}),
    "use_cache": (False, {}),
    "cache_implementation": ("static", {}),
    "cache_config": ({}, {}),
    "max_cache_len": (32, {"cache_implementation": "static"}),
    "length_penalty": (2.0, {}),
    "decoder_start_token_id": (3, {}),
    "is_assistant": (True, {}),
    "num_assistant_tokens": (2, _LOOKUP),
    "num_assistant_tokens_schedule": ("heuristic", _LOOKUP),
    "assistant_confidence_threshold": (0.9, _LOOKUP),
    "prompt_lookup_num_tokens": (2, {}),
    "max_matching_ngram_size": (1, _LOOKUP),
    "assistant_early_exit": (1, {}),
    "assistant_lookbehind": (3, {}),
    "target_lookbehind": (3, {}),
    "speculation_type": ("dflash", {}),
    "compile_config": (transformers.CompileConfig(), {}),
    "disable_compile": (True, {}),
    "continuous_batching_config": (transformers.ContinuousBatchingConfig(), {}),
    "low_memory": (True, {}),
    "diversity_penalty": (0.5, {}),
    "num_beam_groups": (2, {}),
    "prefill_chunk_size": (3, {}),
    "transformers_version": ("5.0.0", {}),
}
PASSED_ON = {**CHANGES_THE_RESULT, **CHANGES_NO_TOKEN}


@pytest.fixture
def model():
    model = small_gpt2()
    model.set_attn_implementation("eager")  # which can return its attentions
    return model


def plain(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.tolist()
    if isinstance(value, dict):
        return {name: plain(entry) for name, entry in value.items() if not isinstance(entry, transformers.Cache)}
    return [plain(entry) for entry in value]


def outcome(function, *args, **kwargs):
    try:
        return plain(function(*args, **kwargs))
    except Exception as error:
        return repr(error)


def config_with(**fields):
    config = GenerationConfig()
    vars(config).update(fields)
    return config


def test_each_field_of_the_installed_release_has_a_case():
    assert not set(FIELDS) - {*REFUSED, *WARPERS, *PASSED_ON, "num_return_sequences"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in FIELDS if name in PASSED_ON])
def test_a_field_means_what_it_means_to_transformers(model, name):
    value, others = PASSED_ON[name]
    others = {"inputs": PROMPT, "max_new_tokens": 4, **others}
    inputs = others.pop("inputs")
    others.pop(name, None)
    tuned = copy.deepcopy(model)
    setattr(tuned.generation_config, name, value)
    forms = {
        "keyword": (model, {name: value}),
        "config": (model, {"generation_config": config_with(**{name: value})}),
        "the model's": (tuned, {}),
        "None in a config": (tuned, {"generation_config": GenerationConfig()}),
        "None": (tuned, {name: None}),
        "None over a config": (model, {"generation_config": config_with(**{name: value}), name: None}),
    }
    if name == "max_length":  # transformers fails on None
        forms = {form: call for form, call in forms.items() if name not in call[1] or call[1][name]}
    results = {}
    for form, (chosen, arguments) in forms.items():
        results[form] = outcome(chosen.generate, inputs, **others, **arguments)
        assert outcome(generate, chosen, inputs, GREEDY, **others, **arguments) == results[form], form
    if name in CHANGES_THE_RESULT:
        assert not isinstance(results["keyword"], str)
        assert results["keyword"] != outcome(model.generate, inputs, **others)


@pytest.mark.parametrize("name", [name for name in FIELDS if name in REFUSED])
def test_a_field_is_refused_by_name_unless_it_is_none(model, name):
    for arguments in {name: REFUSED[name]}, {"generation_config": config_with(**{name: REFUSED[name]})}:
        with pytest.raises(ValueError, match=name):
            generate(model, PROMPT, PARAMS[0], max_new_tokens=4, **arguments)
    wanted = generate(model, PROMPT, PARAMS[0], max_new_tokens=4)
    for arguments in {}, {"generation_config": config_with(**{name: REFUSED[name]})}:
        assert torch.equal(generate(model, PROMPT, PARAMS[0], max_new_tokens=4, **arguments, **{name: None}), wanted)


def test_a_config_may_repeat_params_or_turn_settings_off(model):
    wanted = generate(model, PROMPT, PARAMS[0], max_new_tokens=4)
    config = GenerationConfig(do_sample=True, max_new_tokens=4, temperature=1.0, top_k=PARAMS[0].top_k)
    before = config.to_dict()
    assert torch.equal(generate(model, PROMPT, PARAMS[0], generation_config=config), wanted)
    assert config.to_dict() == before
    model.generation_config.update(do_sample=True, max_new_tokens=4, top_k=1)
    with pytest.raises(ValueError, match="top_k neither"):
        generate(model, PROMPT, PARAMS[0], generation_config=model.generation_config)
    loaded = SamplingParams.from_generation_config(model.generation_config)
    assert generate(model, PROMPT, loaded, generation_config=model.generation_config)[0, -4:-2].tolist() == FIRST


@pytest.mark.parametrize("names", [*([name] for name in WARPERS), list(WARPERS)], ids=" ".join)
@pytest.mark.parametrize("in_config", [False, True])
def test_a_warper_runs_in_its_usual_place(model, names, in_config):
    filters = {"temperature": 1.5, "top_k": 30, "top_p": 0.95}
    warpers = {name: WARPERS[name] for name in names}
    outputs = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True, "do_sample": True}
    [wanted] = model.generate(IDS, attention_mask=MASK, **filters, **warpers, **outputs).scores
    [unwarped] = model.generate(IDS, attention_mask=MASK, **filters, **outputs).scores
    assert not torch.equal(wanted, unwarped)

    params = SamplingParams(seed=5, **filters).split(len(IDS))
    arguments = {"generation_config": GenerationConfig(**warpers, **outputs)} if in_config else {**warpers, **outputs}
    run = generate(model, IDS, params, attention_mask=MASK, **arguments)
    torch.testing.assert_close(run.scores[0], wanted)
    assert torch.equal(run.sequences[:, -1], rowseed.sample(wanted, [p.seed for p in params], MASK.sum(1)))


def test_warpers_leave_greedy_rows_and_rows_with_no_token_alone(model):
    def spoil_row_0(ids, scores):
        return scores.index_fill(0, torch.tensor([0]), torch.nan)

    arguments = {"attention_mask": MASK, "max_new_tokens": 4}
    rows = generate(model, IDS, PARAMS, logits_processor=[spoil_row_0], **arguments, **{**WARPERS, "typical_p": 0.01})
    assert rows[0, -4] == END
    assert torch.equal(rows[2], generate(model, IDS, PARAMS, **arguments)[2])


def test_a_warper_passed_as_a_processor_runs_where_transformers_runs_it(model):
    outputs = {"max_new_tokens": 1, "output_scores": True, **_DICT}
    outputs["logits_processor"] = [transformers.TypicalLogitsWarper(0.5)]
    wanted = model.generate(PROMPT, do_sample=True, temperature=2.0, top_k=0, **outputs).scores
    torch.testing.assert_close(generate(model, PROMPT, SamplingParams(temperature=2), **outputs).scores, wanted)


def test_several_samples_whatever_the_models_own_sampling_settings(model):
    wanted = generate(model, PROMPT.expand(2, -1), PARAMS[0].split(2), max_new_tokens=4)
    model.generation_config.update(do_sample=True, temperature=0.1, min_p=0.9, num_return_sequences=2, **WARPERS)
    state = torch.get_rng_state()
    for arguments in {}, {"generation_config": GenerationConfig()}:
        assert torch.equal(generate(model, PROMPT, PARAMS[0], max_new_tokens=4, **arguments), wanted)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(generate(model, PROMPT, PARAMS[0], max_new_tokens=4, num_return_sequences=None)) == 1


@pytest.mark.parametrize("samples", [1, 2])
def test_stopping_criteria_see_the_real_scores(model, samples):
    seen = []

    def criterion(ids, scores):
        seen.append(scores[-1].clone())
        return torch.zeros(len(ids), dtype=torch.bool)

    outputs = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        arguments = {"max_new_tokens": 2, "stopping_criteria": [criterion], "num_return_sequences": samples}
        run = generate(model, PROMPT, SamplingParams(seed=1), **arguments, **outputs)
    assert plain(seen) == plain(run.scores) == plain(run.logits)


def test_each_row_has_its_own_samplers_and_history():
    params = [
        SamplingParams(seed=1, dry_multiplier=5, dry_allowed_length=0, xtc_probability=0.5, xtc_threshold=0.01),
        SamplingParams(seed=2, top_n_sigma=1, presence_penalty=3, penalty_last_n=4, samplers=["top_n_sigma"]),
    ]
    model = small_gpt2()
    rows = generate(model, IDS[:2], params, attention_mask=MASK[:2], max_new_tokens=8, eos_token_id=None)
    for row, mask, own in zip(rows, MASK, params, strict=False):
        ids, start, batch = row[None, (mask == 0).sum() :], int(mask.sum()), rowseed.SamplingBatch([own], "cpu")
        logits = model(ids).logits
        drawn = [batch.step(logits[:, n - 1], ids[:, :start], ids[:, start:n], n) for n in range(start, start + 8)]
        assert torch.cat(drawn).tolist() == row[-8:].tolist()


def test_a_bias_that_was_loaded_from_the_model_counts_once():
    model = copy.deepcopy(small_gpt2())
    model.generation_config.sequence_bias = [[[5], 2.0]]
    for params in GREEDY, SamplingParams.from_generation_config(model.generation_config):
        output = generate(model, PROMPT, params, max_new_tokens=1, output_scores=True, output_logits=True, **_DICT)
        assert float(output.scores[0][0, 5] - output.logits[0][0, 5]) == pytest.approx(2)


def test_a_bias_counts_once_from_any_config_and_a_part_of_it_is_refused(model):
    config = GenerationConfig(sequence_bias=[[[5], 0.1], [[6], 1.0]], max_new_tokens=1, output_scores=True, **_DICT)
    loaded = SamplingParams.from_generation_config(config)
    once, again = (generate(model, PROMPT, params, generation_config=config).scores for params in (GREEDY, loaded))
    torch.testing.assert_close(again, once)
    for params in [loaded, GREEDY], [SamplingParams(logit_bias={6: 1})] * 2:
        with pytest.raises(ValueError, match="only some of sequence_bias"):
            generate(model, PROMPT.expand(2, -1), params, generation_config=config)
