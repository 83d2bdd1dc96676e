"""Settings as other programs keep them."""

import json
import math
from pathlib import Path

import pytest
import transformers

from rowseed import SamplingParams
from rowseed._runs.bodies import body_of

MODEL = "distilbert/distilgpt2"
HUB, OPENAI, LLAMA = SamplingParams.from_generation_config, SamplingParams.from_openai, SamplingParams.from_llama_cpp
ORDER = "penalties", "dry", "top_n_sigma", "top_k", "typical", "top_p", "min_p", "xtc", "temperature"
LLAMA_CPP = dict(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, penalty_last_n=64, samplers=ORDER)
OLLAMA = LLAMA_CPP | dict(top_p=0.9, min_p=0)


@pytest.mark.parametrize(
    ("load", "source", "expected"),
    [
        (HUB, {"bos_token_id": 1, "temperature": 0.6}, dict(temperature=0, top_k=50)),
        (HUB, {"do_sample": True, "top_k": 0, "top_p": None, "num_beams": 1, "max_length": 9}, {}),
        (HUB, {"do_sample": True, "typical_p": 0.2, "eta_cutoff": 1.0}, dict(top_k=50, typical_p=0.2)),
        (
            HUB,
            {"suppress_tokens": [4], "bad_words_ids": [[5], [2]], "sequence_bias": [[[6], 1.5]], "eos_token_id": 2},
            dict(temperature=0, top_k=50, logit_bias={4: -math.inf, 5: -math.inf, 6: 1.5}),
        ),
        (OPENAI, {"model": "m", "messages": [], "stream": True, "temperature": None, "top_logprobs": 3, "n": 2}, {}),
        (OPENAI, {"logit_bias": {"50256": -100}, "top_p": 0.5}, dict(logit_bias={50256: -100}, top_p=0.5)),
        (OPENAI, {"body": {"extra_body": {"top_k": 20.0}, "topP": 0.5}, "custom_id": "a"}, dict(top_k=20, top_p=0.5)),
        (OPENAI, {"parameters": {"top_k": 3, "bad_words_ids": [[5]]}}, dict(top_k=3, logit_bias={5: -math.inf})),
        (HUB, {"generationConfig": {"do_sample": True, "topK": 3}}, dict(top_k=3)),
        (LLAMA, {"suppress_tokens": [4]}, LLAMA_CPP | {"logit_bias": {4: -math.inf}}),
        (LLAMA, {"prompt": "a", "mirostat": 0, "mirostat_tau": 5, "min_keep": 0, "tfs_z": 1}, LLAMA_CPP),
        (LLAMA, {"logit_bias": [[15043, False], [7, 1], [7, 2]]}, LLAMA_CPP | {"logit_bias": {15043: -math.inf, 7: 3}}),
        (LLAMA, {"temp": -1, "repeat_last_n": -1}, LLAMA_CPP | {"temperature": 0, "penalty_last_n": -1}),
        (
            LLAMA,
            {"samplers": "tk"},
            dict(temperature=0.8, top_k=40, penalty_last_n=64, samplers=["temperature", "top_k"]),
        ),
        (LLAMA, {"samplers": ["min-p", "typ_p"]}, dict(min_p=0.05, penalty_last_n=64, samplers=["min_p", "typical"])),
        (
            LLAMA,
            {"temp": 1.25, "rep_pen_range": 9, "rep_pen_slope": 1, "max_temp": 2, "dry_sequence_breakers": '[":"]'}
            | {"samplers": ["tfs_z", "temperature"], "temperature_last": False, "sampler_order": [6, 0]},
            dict(temperature=1.25, penalty_last_n=9, samplers=["penalties", "temperature"]),
        ),
        (LLAMA, {"model": "m", "options": {"num_ctx": 4096, "top_k": 20}}, OLLAMA | {"top_k": 20}),
        (
            OPENAI,
            {"speed": 1.5, "dry_run": True, "temp_dir": "/tmp", "metadata": {"seed": "a"}, "ignore_eos": True},
            {},
        ),
        (OPENAI, {"vllm_xargs": {"dry_multiplier": 0.8, "top_a": 1, "topH": 1}}, dict(dry_multiplier=0.8)),
        (OPENAI, {"sampling_params": [{"top_k": 3, "custom_params": {"top_h": 0.5}}] * 2}, dict(top_k=3, top_h=0.5)),
        (OPENAI, {"penalty_range": 20, "dry_range": 0, "min_temp": 1, "cfg_scale": 1}, dict(penalty_last_n=20)),
        (OPENAI, {"repetition_penalty": 1, "repetition_context_size": 20, "dry_range": 9}, {}),
        (OPENAI, {"repetition_range": 0, "dynatemp": False, "min_temp": 0, "max_temp": 2}, {}),
        (OPENAI, {"min_tokens": 5, "watermarking": False, "beam_width": None}, dict(min_tokens=5)),
        (OPENAI, {"sampling_params": {"min_new_tokens": 5}}, dict(min_tokens=5)),
        (OPENAI, {"extra_body": '{"top_k": 20}', "temperature": "0.5"}, dict(top_k=20, temperature=0.5)),
        (OPENAI, {"custom_token_bans": "4, 9"}, dict(logit_bias={4: -math.inf, 9: -math.inf})),
        (OPENAI, {"dry_multiplier": 0, "dry_sequence_breakers": '[":"]', "custom_token_bans": ""}, {}),
        (OPENAI, {"rep_pen": 1.2, "rep_pen_range": 0, "repeat_last_n": 0}, dict(repetition_penalty=1.2)),
        (
            HUB,
            {"min_new_tokens": 3, "min_length": 9, "eos_token_id": [7, 2]},
            dict(temperature=0, top_k=50, min_tokens=3, end_tokens=[2, 7]),
        ),
        (
            LLAMA,
            {"repeat_last_n": 128, "rep_pen_range": 128, "repetition_penalty_range": 128},
            LLAMA_CPP | {"penalty_last_n": 128},
        ),
        (LLAMA, {"rep_pen": 1, "do_sample": False, "no_repeat_ngram_size": 3, "eta_cutoff": 3}, LLAMA_CPP),
        (
            LLAMA,
            {"samplers": ["penalties", "typ_p", "tfs_z", "typical_p", "adaptive_p"], "adaptive_target": -1},
            dict(penalty_last_n=64, samplers=["penalties", "typical"]),
        ),
        (
            LLAMA,
            {"dry_multiplier": 0.8, "dry_sequence_breakers": []},
            LLAMA_CPP | {"dry_multiplier": 0.8, "dry_penalty_last_n": 64},
        ),
        (
            LLAMA,
            {
                "general.name": "m",
                "general.sampling.temp": "0.600000",
                "general.sampling.sequence": "top_k;temperature",
            },
            dict(temperature=0.6, top_k=40, penalty_last_n=64, samplers=["top_k", "temperature"]),
        ),
        (
            LLAMA,
            {"metadata": {"general.sampling.penalty_repeat": {"type": "FLOAT32", "value": 1.5}}},
            LLAMA_CPP | {"repetition_penalty": 1.5},
        ),
    ],
)
def test_a_source_keeps_its_defaults_and_special_values(load, source, expected):
    assert load(source, seed=1) == load(json.dumps(source), seed=1) == SamplingParams(seed=1, **expected)


def test_the_body_that_a_run_sends_loads_whole():
    params = SamplingParams(seed=1, top_k=5, dry_multiplier=0.8, dry_breakers=[7], samplers=["top_k", "dry"])
    assert OPENAI(json.dumps(body_of(params))) == params


def test_the_defaults_are_those_of_transformers():
    defaults = transformers.GenerationConfig._get_default_generation_params()
    assert HUB({**defaults, "do_sample": True}, seed=1) == HUB(transformers.GenerationConfig(do_sample=True), seed=1)
    assert HUB(defaults, seed=1) == HUB({}, seed=1)


def test_a_published_config_loads_as_a_file_and_as_an_object():
    path = Path(transformers.utils.cached_file(MODEL, "generation_config.json"))
    expected = SamplingParams(seed=1, temperature=0.5, top_k=50)
    for source in path, transformers.GenerationConfig.from_pretrained(MODEL):
        assert HUB(source, seed=1, temperature=0.5) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (path := tmp_path / "body.json").write_bytes('{\r\n"seed": 7,\r\n"top_p": 0.5}\r\n'.encode(encoding))
    assert OPENAI(path) == SamplingParams(seed=7, top_p=0.5)


@pytest.mark.parametrize("seed", [-1, 4294967295])
def test_llama_cpp_s_two_special_seeds_are_fresh(seed):
    assert LLAMA({"seed": seed}).seed != LLAMA({"seed": seed}).seed
    assert (OPENAI({"seed": seed}).seed == seed) == (seed > 0) and LLAMA({"seed": 5}).seed == 5


def test_a_seed_may_come_under_several_names():
    assert LLAMA({"seed": 7, "sampler_seed": 7}).seed == OPENAI({"sampler_seed": 7}).seed == 7


def test_texts_become_the_tokenizer_s_ids():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    params = LLAMA({"dry_multiplier": 0.8, "logit_bias": [[" the", -1]]}, tokenizer=tokenizer)
    breaks = [tokenizer.encode(text)[0] in params.dry_breakers for text in ("\n", ":", '."', " *", " the", ",")]
    assert breaks == [True] * 4 + [False] * 2 and params.logit_bias == ((262, -1),)
    with pytest.raises(ValueError, match="cannot honour 'User:'"):
        LLAMA({"dry_multiplier": 1, "dry_sequence_breakers": ["User:"]}, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("load", "source", "message"),
    [
        (HUB, {"num_beams": 4}, "num_beams=4"),
        (HUB, {"forced_bos_token_id": 0}, "forced_bos_token_id=0"),
        (HUB, {"bad_words_ids": [[1, 2]]}, r"\[1, 2\] in bad_words_ids"),
        (HUB, {"do_sample": "true"}, "in do_sample: Expected `bool`"),
        (HUB, "generation_config.json", "for a file, pass a Path"),
        (OPENAI, {"top_a": 0.2}, "top_a=0.2"),
        (HUB, {"min_length": 30}, "min_length=30"),
        (OPENAI, {"sampling_params": [{"top_k": 1}, {"top_k": 2}]}, "the settings of 2 requests"),
        (OPENAI, {"dry_range": 512, "dry_multiplier": 1}, "dry_range=512"),
        (OPENAI, {"min_temp": 0.5}, "min_temp=0.5 with max_temp=1"),
        (OPENAI, {"cfg_scale": 1.5}, "cfg_scale=1.5"),
        (OPENAI, {"repetition_context_size": 20, "repetition_penalty": 2}, "repetition_context_size=20"),
        (OPENAI, {"beam_width": 4}, "beam_width=4"),
        (OPENAI, {"watermarking": True}, "watermarking=True"),
        (OPENAI, {"watermark": {"key": 1}}, "watermark="),
        (OPENAI, {"trace_decode_token_ids": [0]}, "trace_decode_token_ids"),
        (OPENAI, {"thinking_token_budget": 0}, "thinking_token_budget=0"),
        (OPENAI, {"ban_eos_token": True}, "ban_eos_token=True"),
        (OPENAI, {"dynamic_temperature": True, "dynatemp_high": 2}, "dynamic_temperature=True"),
        (OPENAI, {"min_tokens": 3, "stop_token_ids": [5]}, "pass them all as end_tokens"),
        (OPENAI, {"extra_body": "top_k=3"}, "extra_body is not valid JSON"),
        (OPENAI, {"best_of": 1, "extra_body": {"best_of": 3}}, "best_of twice"),
        (OPENAI, {"seed": 7, "sampler_seed": 8}, "seed twice"),
        (OPENAI, {"logit_bias": {"5": True}}, "in logit_bias"),
        (LLAMA, {"general.sampling.mirostat": 2}, "mirostat=2"),
        (OPENAI, {"temperature": "0,7"}, "in temperature: Expected `float`"),
        (OPENAI, {"top_k": 1, "extra_body": {"top_k": 2}}, "top_k twice"),
        (OPENAI, {"options": {}}, "use from_llama_cpp"),
        (OPENAI, "[]", "must be a JSON object"),
        (LLAMA, {"mirostat": 2}, "mirostat=2, which carries state"),
        (LLAMA, {"adaptive_target": 0.5}, "adaptive_target=0.5, which carries state"),
        (LLAMA, {"samplers": ["top_k", "mirostat"]}, "mirostat, which carries state"),
        (LLAMA, {"min_keep": 5}, "min_keep=5"),
        (LLAMA, {"ignore_eos": True}, "ignore_eos"),
        (LLAMA, {"dry_multiplier": 0.8}, "pass the model's tokenizer"),
        (SamplingParams.from_json, '{"stream": true}', "from_openai"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load, source, message):
    with pytest.raises(ValueError, match=message):
        load(source)
