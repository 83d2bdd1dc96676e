"""A run has the prompt and the end that the model's own tools give it, and an honest run fits its audit."""

import json

import pytest
import transformers
from byte_models import END, EOS, byte_tokenizer, lines, save, saved
from support.chats import HI, LINES, TEMPLATES

from rowseed._runs.context import context_of

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


@pytest.fixture
def generate(run):
    def generate(entries, *flags, out="run"):
        status, _, err = run("generate", "--model", "model", "--input", save("in", entries), "--out", out, *flags)
        return lines(out) if status == 0 else err

    return generate


@pytest.mark.parametrize(
    ("family", "template"), [("qwen3", "qwen"), ("llama", "llama"), ("gemma3_text", "gemma"), ("mistral", "mistral")]
)
def test_a_greedy_run_has_the_tokens_of_transformers_pipeline(generate, family, template):
    tokenizer = byte_tokenizer(TEMPLATES[template], adds_bos=family != "qwen3")
    saved("model", family, tokenizer=tokenizer, generation={"eos_token_id": [EOS, *range(0, 256, 8)]})
    entries = [{"prompt": "Once"}, {"prompt": "<s>Once"}, {"prompt": "Once", "add_special_tokens": False}]
    entries += LINES[template]
    pipe = transformers.pipeline("text-generation", "model")
    samples = generate(entries, "--temperature", 0, "--max-new-tokens", 6)
    for entry, sample in zip(entries, samples, strict=True):
        keywords = {key: entry[key] for key in entry.keys() - {"prompt", "messages", "answer", "chat_template_kwargs"}}
        keywords |= {"tokenizer_encode_kwargs": entry.get("chat_template_kwargs"), "do_sample": False}
        [theirs] = pipe(entry.get("prompt") or entry["messages"], return_tensors=True, max_new_tokens=6, **keywords)
        assert sample["prompt_tokens"] + sample["tokens"] == theirs["generated_token_ids"]


@pytest.mark.parametrize(
    ("template", "keys", "message"),
    [
        ("mistral", {"tools": [{"type": "function"}]}, '"tools", which the model\'s chat template does not read'),
        ("qwen", {"chat_template_kwargs": {"thinking": False}}, '"thinking", which the model\'s chat template does'),
        ("qwen", {"enable_thinking": False}, 'put it in "chat_template_kwargs"'),
        ("qwen", {"add_generation_prompt": True, "continue_final_message": True}, "template refuses line 1"),
    ],
)
def test_a_key_that_would_be_passed_over_is_refused(generate, template, keys, message):
    saved("model", tokenizer=byte_tokenizer(TEMPLATES[template]))
    assert message in generate([{"messages": [HI], **keys}])


def test_a_record_keeps_a_line_s_options(run):
    saved("model", tokenizer=byte_tokenizer(TEMPLATES["qwen"]))
    record = run("generate", "--model", "model", "--input", save("in", LINES["qwen"]), "--max-new-tokens", 3, "--json")
    assert run("generate", "--replay", save("record", [json.loads(record[1])]), "--json")[:2] == (0, record[1])


def only(*tokens):
    """A generation config under which the text is made of those tokens."""
    return {"suppress_tokens": [token for token in range(260) if token not in tokens]}


def test_the_tokenizer_s_end_token_ends_a_text_though_the_config_has_another(generate):
    saved("model", generation={"eos_token_id": END, **only(EOS)})
    [sample] = generate([{"prompt": "a"}])
    assert (sample["tokens"], sample["finish"], sample["text"]) == ([EOS], "end", "")


@pytest.mark.parametrize("end", [EOS, END])
def test_a_stop_may_name_a_special_token_even_as_the_last_one(generate, end):
    saved("model", generation={"eos_token_id": end, **only(END)})
    [sample] = generate([{"prompt": "a"}], "--stop", "<|end|>", "--max-new-tokens", 1)
    assert (sample["tokens"], sample["finish"], sample["text"]) == ([END], "stop", "")


def test_a_plain_stop_is_not_found_within_a_special_token(generate):
    saved("model", generation=only(END))
    assert generate([{"prompt": "a"}], "--stop", "end", "--max-new-tokens", 2)[0]["finish"] == "length"


def test_a_run_of_0_1_goes_on_with_its_own_prompts_and_ends(generate):
    saved("model", tokenizer=byte_tokenizer(TEMPLATES["llama"]), generation={"eos_token_id": END, **only(EOS)})
    entry = {"messages": [HI, {"role": "assistant", "content": "Yes"}]}
    [line] = generate([entry | {"continue_final_message": False}], "--max-new-tokens", 2)
    old = {key: line[key] for key in line.keys() - {"end_tokens", "digest", "batch_size", "processor", "leads"}}
    save("old", [old | {"tokens": [EOS, EOS], "finish": "length"}])
    _, new = generate([entry], "-n", 2, "--resume", out="old")
    assert (new["prompt_tokens"], new["tokens"]) == (line["prompt_tokens"], [EOS, EOS])


_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 5.0, 9.0, 30.0], "rope_theta": 1e4}
_SWITCHING = {
    "phi3": dict(rope_parameters=_LONG, original_max_position_embeddings=12, max_position_embeddings=96),
    "llama": dict(rope_parameters={"rope_type": "dynamic", "factor": 8.0}, max_position_embeddings=12),
    "mistral": dict(rope_parameters=_LONG | {"original_max_position_embeddings": 12}, max_position_embeddings=96),
    "gemma2": dict(sliding_window=12),
}


@pytest.mark.parametrize("family", _SWITCHING)
def test_a_text_that_crosses_the_original_length_fits_its_audit(generate, run, family):
    saved("model", family, generation={"min_new_tokens": 12}, **_SWITCHING[family])
    prompts = [{"prompt": "a" * length} for length in (16, 3, 12, 13)]
    generate(prompts, "--max-new-tokens", 12, "--batch-size", 2, "--seed", 1)
    result = json.loads(run("audit", "run", "--json")[1])
    assert (result["tokens"], result["differing"]) == (48, 0)


@pytest.mark.parametrize(
    ("rope", "longest"),
    [
        ({"rope_type": "default"}, 64),
        ({"rope_type": "linear", "factor": 2.0}, 128),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8}, 64),
    ],
)
def test_a_config_can_extend_the_context(rope, longest):
    config = transformers.LlamaConfig(max_position_embeddings=64)
    config.rope_parameters = rope
    assert context_of(config).longest == longest
