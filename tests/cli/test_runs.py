"""`rowseed generate --out`, `rowseed audit` and `rowseed diff`, on a small random Llama."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from byte_models import lines, save

from rowseed import SamplingParams, derive_seed
from rowseed._backends.reference import stream
from rowseed._cli import main
from rowseed._core import constants
from rowseed._runs import forward
from rowseed._runs.reading import open_run
from rowseed._runs.writing import RunFile

LINES = [
    {"id": "a", "prompt": "Once upon a time", "answer": 4},
    {"prompt": "Café \u2028 東京"},
    {"id": 7, "messages": [{"role": "user", "content": "Hi"}]},
]
CLEAN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
FLAGS = "-n", 2, "--seed", 1, "--max-new-tokens", 12, "--batch-size", 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50257, initializer_range=0.7, **sizes))
    llama.generation_config.update(do_sample=True, temperature=0.9, top_k=30, eos_token_id=50256)
    llama.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    """The bytes of a run of CLEAN with FLAGS."""
    (prompts := tmp_path_factory.mktemp("whole") / "prompts.jsonl").write_text(CLEAN)
    arguments = "generate", "--model", model, "--input", prompts, "--out", prompts.with_name("run"), *FLAGS
    assert main(list(map(str, arguments))) == 0
    return prompts.with_name("run").read_bytes()


@pytest.fixture
def generate(run, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def generate(*flags, text=CLEAN, out="run", model=model):
        Path("prompts").write_bytes(text if isinstance(text, bytes) else text.encode())
        return run("generate", "--model", model, "--input", "prompts", "--out", out, *flags)

    return generate


def copied(model, **settings):
    config = Path(shutil.copytree(model, "other"), "generation_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return "other"


def test_a_run_has_derived_seeds_the_model_s_settings_and_true_leads(whole, model):
    llama, samples = transformers.AutoModelForCausalLM.from_pretrained(model), lines(whole)
    assert [(it["id"], it["sample"]) for it in samples] == [(id, n) for id in ("a", 2, 7) for n in (0, 1)]
    assert (
        transformers.AutoTokenizer.from_pretrained(model).decode(samples[4]["prompt_tokens"]) == "user: Hi\nassistant:"
    )
    for it in samples:
        seed, start = derive_seed(1, it["id"], it["sample"]) % 2**63, len(it["prompt_tokens"])
        assert SamplingParams.from_json(json.dumps(it["params"])) == SamplingParams(
            seed=seed, temperature=0.9, top_k=30
        )
        logits = llama(torch.tensor([it["prompt_tokens"] + it["tokens"]])).logits[0, start - 1 : -1].detach()
        noise = (
            stream.noise(torch.tensor([[seed]]), start + torch.arange(12)[:, None], 0, 50257) * constants.NATS_PER_UNIT
        )
        best = (logits / 0.9 + noise).where(logits >= logits.topk(30).values[:, -1:], -torch.inf).topk(2)
        assert best.indices[:, 0].tolist() == it["tokens"]
        assert it["leads"] == pytest.approx((-best.values.diff()[:, 0]).tolist(), abs=1e-3)


def test_the_three_outputs_have_the_same_samples(generate, run, whole, model):
    Path("prompts").write_text(CLEAN)
    command, samples = ("generate", "--model", model, "--input", "prompts", *FLAGS), lines(whole)
    record = run(*command, "--json")[1]
    assert [(it["params"], it["tokens"]) for it in json.loads(record)["requests"]] == [
        (it["params"], it["tokens"]) for it in samples
    ]
    starts = [line.get("prompt", "") for line in LINES for _ in range(2)]
    assert run(*command)[1] == "\n\n".join(start + it["text"] for start, it in zip(starts, samples, strict=True)) + "\n"
    Path("record").write_text(record)
    assert run("generate", "--replay", "record", "--json")[:2] == (0, record)


def test_a_run_takes_a_seed_and_a_setting_for_each_prompt(generate):
    each = [flag for n in (1, 2, 3) for flag in ("--seed", 4 + n, "--top-k", n)]
    assert generate(*each, "--max-new-tokens", 1)[0] == 0
    assert [(it["params"]["seed"], it["params"]["top_k"]) for it in lines("run")] == [("5", 1), ("6", 2), ("7", 3)]


@pytest.mark.parametrize("least", [{"min_new_tokens": 5}, {"min_length": 9}])
def test_the_model_s_least_length_and_stop_strings_apply(generate, run, whole, model, least):
    first, second, *_ = lines(whole)
    stop = transformers.AutoTokenizer.from_pretrained(model).decode(second["tokens"][2])
    assert generate(*FLAGS, model=copied(model, eos_token_id=first["tokens"][2], stop_strings=stop, **least))[0] == 0
    held, stopped, *_ = lines("run")
    assert held["tokens"][:2] == first["tokens"][:2] and len(held["tokens"]) > 5 and held["params"]["min_tokens"] == 5
    assert (stopped["tokens"], stopped["finish"]) == (second["tokens"][:3], "stop")
    assert json.loads(run("audit", "run", "--json")[1])["differing"] == 0


def test_a_record_without_stop_keeps_the_model_s_generation_config_in_force(generate, run, whole, model):
    first = lines(whole)[0]
    request = {"prompt": LINES[0]["prompt"], "params": first["params"], "tokens": first["tokens"]}
    other = copied(model, suppress_tokens=first["tokens"][:1])
    record = {"format": 1, "model": other, "max_new_tokens": 12, "requests": [request]}
    assert run("generate", "--replay", save("record", [record]))[0] == 1
    assert run("generate", "--replay", save("record", [record | {"stop": []}]))[0] == 0


def test_order_and_batches_do_not_matter(generate, whole):
    reordered = [LINES[2], LINES[0], {**LINES[1], "id": 2}]
    assert generate(*FLAGS, "--batch-size", 1, text="\n".join(map(json.dumps, reordered)))[0] == 0
    assert sorted(it["tokens"] for it in lines("run")) == sorted(it["tokens"] for it in lines(whole))


def test_a_file_as_windows_saves_it_with_blank_lines(generate, whole):
    assert generate(*FLAGS, text=("\n" + CLEAN.replace("\n", "\r\n \r\n")).encode("utf-16"))[0] == 0
    assert Path("run").read_bytes() == whole


@pytest.mark.parametrize("cut", [0, 5, 200, "a line", "a line but its end", -300, None])
def test_resume_gives_the_bytes_of_an_unbroken_run(generate, whole, cut):
    first = whole.index(b"\n")
    Path("run").write_bytes(whole[: {"a line": first + 1, "a line but its end": first}.get(cut, cut)])
    assert generate(*FLAGS, "--resume")[0] == 0
    assert Path("run").read_bytes() == whole


def test_a_full_disk_is_named_and_resumed_with_the_drawn_seed(generate, monkeypatch):
    def fill_up(descriptor):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size - 100)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        status, _, err = generate("--max-new-tokens", 2, "--batch-size", 2)
    assert status == 2 and "No space left" in err and "--resume" in err
    assert generate("--max-new-tokens", 2, "--resume")[0] == 0
    assert [it["id"] for it in lines("run")] == ["a", 2, 7] and len({it["run_seed"] for it in lines("run")}) == 1


@pytest.mark.parametrize(
    ("held", "flags", "message"),
    [
        (None, [], "run exists: pass --resume"),
        (None, ["--resume", "--top-p", 0.5], "top_p 1.0 and 0.5"),
        (None, ["--resume", "-n", 1], 'id "a", sample 1, which'),
        (b"my notes", ["--resume"], "line 1 of run is not valid JSON"),
        (CLEAN.encode(), ["--resume"], 'line 1 of run has no "format"'),
    ],
)
def test_an_existing_file_is_left_as_it_is(generate, whole, held, flags, message):
    Path("run").write_bytes(held := held or whole[:-50])
    status, _, err = generate(*FLAGS, *flags)
    assert status == 2 and message in err and Path("run").read_bytes() == held


def test_one_process_writes_a_run_at_a_time(generate, whole):
    Path("run").write_bytes(whole)
    other = RunFile(Path("run"), resume=True)
    assert "another process is writing" in generate(*FLAGS, "--resume")[2]
    other.close()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": "a", "prompt": "x"}', 'line 5 of prompts repeats the id "a" of line 1'),
        ('{"id": 2, "prompt": "x"}', "line 5 of prompts repeats the id 2 of line 2"),
        ('{"prompt": "x",}', "line 5 of prompts is not valid JSON"),
        ('{"text": "x"}', 'line 5 of prompts must have either "prompt" or "messages"'),
        ('{"prompt": 4}', "got `int` - at `$.prompt`"),
        ('{"id": 1.5, "prompt": "x"}', "got `float` - at `$.id`"),
        ('{"ID": "b", "prompt": "x"}', 'write it as "id"'),
        ('{"prompt": "x", "temperature": 0}', '"temperature", which a line cannot set'),
        ('{"messages": [{"role": "User", "content": "x"}]}', "$.messages[0].role"),
        ('{"messages": [{"role": "user"}]}', "line 5 of prompts: Object missing required field `content`"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "Invalid enum value 'image'"),
        ('{"prompt": "\\ud800"}', "line 5 of prompts is not valid UTF-8"),
        ('{"prompt": "é"}'.encode("cp1252"), r"a file is not UTF-8, at b'"),
    ],
)
def test_a_bad_line_is_named_before_any_work(generate, line, message):
    status, _, err = generate(text=CLEAN.encode() + b"\n" + (line if isinstance(line, bytes) else line.encode()))
    assert status == 2 and message in err and "Loading" not in err and not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-n", 0], "-n must be at least 1"),
        (["-n", 10**12], "at most 1,000,000 samples"),
        (["--stop", ""], "must not be empty"),
        (["--seed", 1, "--seed", 2], "--seed is given 2 times"),
        (["--out", "-"], "must be a file"),
        (["--json"], "not allowed with argument --out"),
        (["a prompt"], "only one of these"),
        (["--dry-breaker", ":"], "needs --dry-multiplier"),
        (["--max-new-tokens", 5000], "line 1 of prompts has 4 tokens"),
        (["--model", "distilbert/distilgpt2"], "line 3 of prompts is a chat, but"),
        (["--out", "absent/run"], "its folder does not exist"),
    ],
)
def test_bad_flags_are_named(generate, flags, message):
    status, _, err = generate(*flags)
    assert status == 2 and message in err and not Path("run").exists()


def test_a_stop_ends_its_own_sample(generate, whole, model):
    before = lines(whole)
    stop = transformers.AutoTokenizer.from_pretrained(model).decode(before[0]["tokens"][3:5])[1:]
    assert generate(*FLAGS, f"--stop={stop}")[0] == 0
    first, *others = lines("run")
    assert (first["tokens"], first["finish"]) == (before[0]["tokens"][:5], "stop")
    assert first["text"] == before[0]["text"].partition(stop)[0]
    assert [it["tokens"] for it in others] == [it["tokens"] for it in before[1:]]


def test_an_end_token_ends_a_sample(generate, whole, model):
    tokens = lines(whole)[1]["tokens"]
    assert generate(*FLAGS, model=copied(model, eos_token_id=[50256, tokens[2]]))[0] == 0
    assert [lines("run")[1][name] for name in ("tokens", "finish")] == [tokens[:3], "end"]


def test_a_greedy_model_stays_greedy_with_a_penalty(generate, model):
    other = copied(model, do_sample=False)
    err = generate("--repetition-penalty", 1.1, "--max-new-tokens", 1, model=other)[2]
    assert "temperature 0" in err
    assert "temperature 0.9" in generate("--top-p", 0.9, "--max-new-tokens", 1, model=other, out="sampled")[2]


def test_resume_keeps_the_date_that_the_chat_template_saw(generate, model):
    Path(copied(model), "chat_template.jinja").write_text("It is {{ strftime_now('%Y') }}. {{ messages[0].content }}")
    text = json.dumps({"messages": [{"role": "user", "content": [{"type": "text", "text": it} for it in "ab"]}]})
    assert generate("--max-new-tokens", 1, model="other", text=text)[0] == 0
    ids = transformers.AutoTokenizer.from_pretrained(model).encode("It is 1999. a\nb")
    save("run", [lines("run")[0] | {"prompt_tokens": ids, "date": "1999-12-31"}])
    assert generate("--max-new-tokens", 1, "-n", 2, "--resume", model="other", text=text)[0] == 0
    assert [it["prompt_tokens"] for it in lines("run")] == [ids, ids]


def test_chat_dtype_and_no_model_defaults(generate, whole):
    assert generate("--chat", "--dtype", "bfloat16", "--no-model-defaults", text='{"prompt": "Hi"}')[0] == 0
    [line] = lines("run")
    assert (line["prompt_tokens"], line["dtype"]) == (lines(whole)[4]["prompt_tokens"], "bfloat16")
    assert (line["params"]["temperature"], line["params"]["top_k"]) == (1, 0)


@pytest.mark.parametrize(
    "flags",
    [
        "--temperature 0",
        "--typical-p 0.5 --dry-multiplier 3 --dry-allowed-length 0 --xtc-probability 0.5 --presence-penalty 1",
        "--samplers top_k,min-p,temperature --min-p 0.2 --dynatemp-range 0.5 --no-repeat-ngram-size 1",
    ],
)
def test_an_honest_run_has_no_miss_even_in_pieces(generate, run, flags, monkeypatch):
    monkeypatch.setattr(forward, "_PIECE", 5)
    assert generate(*FLAGS, *flags.split())[0] == 0
    assert ("dry_breakers" in lines("run")[0]["params"]) == ("dry" in flags)
    assert any(lead for line in lines("run") for lead in line["leads"])
    status, out, _ = run("audit", "run", "--json")
    assert (status, *map(json.loads(out).get, ("fits", "tokens", "differing"))) == (0, True, 72, 0)


def test_a_failed_audit_shows_its_cause_and_places(generate, run, whole):
    edited = [{**it, "id": f"\x1b[2J{it['id']}\x9b", "params": {**it["params"], "seed": "5"}} for it in lines(whole)]
    status, out, _ = run("audit", save("run", edited), "--plot", "margins.png")
    assert status == 1 and "Likely cause: seed" in out and "the run has" in out and "####" in out
    assert not {"\x1b", "\x9b"} & set(out) and Path("margins.png").read_bytes().startswith(b"\x89PNG")
    assert "must be a new file" in run("audit", "run", "--plot", "margins.png")[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "reads only format 1"),
        ({"tokens": [-1], "leads": None}, ">= 0 - at `$.tokens[0]`"),
        ({"tokens": [10**6], "leads": None}, "the model has only 50257"),
        ({"params": json.loads(SamplingParams(logit_bias={60_000: 1}).to_json())}, "the model has only 50257"),
        ({"leads": [1]}, "for each token"),
        ({"prompt_tokens": []}, "length >= 1"),
        ({"params": {"stream": 1}}, "seed"),
        ({"sample": 1}, 'line 2 of run repeats id "a", sample 1'),
        ({"model": "another", "digest": "0"}, "pass --model"),
    ],
)
def test_a_bad_run_is_named(generate, run, whole, change, message):
    first, *others = lines(whole)
    status, _, err = run("audit", save("run", [first | change, *others]))
    assert status == 2 and message in err


def test_diff_names_each_cause(generate, run, whole):
    a, b = lines(whole), lines(whole)
    for line in *a, *b:
        del line["batch_invariant"]  # so that rounding can part them
    assert run("diff", save("a", a), save("b", b[::-1]))[:2] == (0, "Samples: 6 have the same tokens.\n")
    for line in b[:3]:
        line["tokens"][4] += 1
    b[0]["prompt_tokens"][1] += 1
    b[1]["params"]["top_p"] = 0.5
    a[2]["leads"][4], b[2]["leads"][4], b[2]["params"]["filter_order"] = 0.01, 0.02, "joint"  # with no top-p
    b[3] |= {"tokens": b[3]["tokens"][:6], "leads": None, "max_new_tokens": 6}
    status, out, _ = run("diff", save("a", a), save("b", b[:5]), "--json")
    result = json.loads(out)
    found = [(it["cause"], it["position"]) for it in result["differences"]]
    assert status == 1 and found == [("prompt", 4), ("settings", 4), ("logits", 4), ("settings", 6)]
    assert (result["same"], result["only_in_a"]) == (1, [{"id": 7, "sample": 1}])
    out = run("diff", "a", "b")[1]
    assert "top_p 1.0 and 0.5" in out and "0.01 and 0.02 nats: a near tie" in out


def test_diff_shows_long_lists_from_where_they_part_and_no_filter_of_greedy_draws(generate, run, whole):
    a, b = lines(whole)[:1], lines(whole)[:1]
    for [line], last in (a, 50), (b, 60):
        params = SamplingParams(temperature=0, top_k=last, logit_bias=dict.fromkeys([*range(20), last], 1))
        line["params"], line["tokens"][0] = json.loads(params.to_json()), last
    [found] = json.loads(run("diff", save("a", a), save("b", b), "--json")[1])["differences"]
    assert found["detail"] == "logit_bias[20:] ((50, 1.0),) and ((60, 1.0),)"


def test_a_stored_run_opens_whole():
    stored = Path(__file__).parents[1] / "stored/run-1.jsonl"
    with open_run(stored) as samples:
        assert lines(b"".join(sample.to_line() for sample in samples.values())) == lines(stored)
