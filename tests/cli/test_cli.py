"""`rowseed check` and `rowseed generate`, and what all commands share. `rowseed bench` is in test_bench.py."""

import copy
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from engines import workload

import rowseed
from rowseed import SamplingParams, _backends, _terminal
from rowseed._backends import known_rows
from rowseed._cli import check

PROMPTS = ["[bold]Hello[/bold] :smile: [/x]", "Café 東京"]
FLAGS = ["--max-new-tokens", "3", "--seed", str(2**64 - 1), "--seed=-7", "--top-p", "0.9", "--device", "cpu"]


@pytest.fixture(scope="module")
def recorded():
    """From another process, started in the checkout as a developer would."""
    command = [sys.executable, "-m", "rowseed", "generate", *PROMPTS, *FLAGS, "--json"]
    env = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}  # a record has the number
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], env=env, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "Sampling: 2 of 2" in done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def replay(run, tmp_path):
    def replay(data, *flags):
        path = tmp_path / "record.json"
        path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return run("generate", "--replay", path, *flags)

    return replay


@pytest.mark.parametrize("command", [[], ["check"], ["generate"], ["audit"], ["diff"], ["bench"]])
def test_help(run, command):
    status, out, _ = run(*command, "--help")
    assert status == 0 and out.startswith(" ".join(["usage: rowseed", *command]))


def test_version(run):
    assert run("--version")[:2] == (0, f"rowseed {rowseed.__version__}\n")


@pytest.fixture
def few_answers(monkeypatch):
    answers = known_rows.load()
    answers["rows"] = [row for row in answers["rows"] if known_rows.vocab_size(row) == 33][:2]
    monkeypatch.setattr(known_rows, "load", lambda: answers)
    monkeypatch.setattr(check, "_jax_targets", list)  # tests/in_jax has those, beside the compilations that they need

    def absent(device):
        raise _backends.BackendUnavailable("a planted reason")

    for name in ("triton", "cuda"):
        monkeypatch.setitem(_backends.LOADERS, name, absent)
    return answers["rows"]


def verdicts(out):
    return {line[:24].strip(): line[24:] for line in out.splitlines()[1:]}


def test_check_runs_each_backend_or_says_why_not(run, few_answers):
    status, out, _ = run("check")
    found = verdicts(out)
    assert (status, found["cpu (portable)"], found["torch on cpu"]) == (0, "ok", "ok")
    absent = [verdict for label, verdict in found.items() if label.startswith(("triton", "cuda"))]
    assert len(absent) >= 2 and set(absent) == {"cannot run: a planted reason"}


def test_check_fails_on_a_wrong_answer_and_names_it(run, few_answers):
    few_answers[1]["kept"] += 1
    status, out, _ = run("check")
    assert status == 1 and verdicts(out)["cpu (portable)"].startswith("FAILED")
    assert f"row 2: {few_answers[1]['kept'] - 1} tokens are kept" in out


def test_check_goes_on_after_a_backend_that_raises(run, few_answers, monkeypatch):
    monkeypatch.setattr("rowseed._backends.cpu.CpuBackend.run", lambda *_: 1 / 0)
    status, out, _ = run("check")
    assert status == 1 and "ZeroDivisionError" in out and verdicts(out)["torch on cpu"] == "ok"


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyError("x"), 2, "rowseed: error: KeyError: 'x'\n"), (KeyboardInterrupt(), 130, "rowseed: interrupted\n")],
)
def test_nothing_ends_in_a_traceback(run, monkeypatch, error, status, message):
    def fail(arguments):
        raise error

    monkeypatch.setattr(check, "run", fail)
    assert run("check") == (status, "", message)


def test_a_terminal_sees_each_step_as_plain_text(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with _terminal.progress("Working") as step:
        step("[/bold] 3 of 4")
    out, err = capsys.readouterr()
    assert out == "" and "Working: [/bold] 3 of 4" in err


def test_generate_draws_the_streams_tokens(recorded):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(recorded["model"])
    for entry, prompt, seed in zip(recorded["requests"], PROMPTS, (2**64 - 1, -7), strict=True):
        assert SamplingParams.from_json(json.dumps(entry["params"])) == SamplingParams(seed=seed, top_p=0.9)
        ids = tokenizer.encode(prompt)
        with torch.no_grad():
            logits = workload.language_model()(torch.tensor([ids + entry["tokens"][:-1]])).logits[0, -3:]
        assert rowseed.sample(logits, seed, len(ids) + torch.arange(3), top_p=0.9).tolist() == entry["tokens"]
        assert entry["text"] == tokenizer.decode(entry["tokens"], skip_special_tokens=True)


def test_prompts_print_as_text(run, recorded):
    texts = [entry["prompt"] + entry["text"] for entry in recorded["requests"]]
    assert run("generate", *PROMPTS, *FLAGS)[:2] == (0, "\n\n".join(texts) + "\n")


def test_a_terminal_sees_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with _terminal.bar("Sampling", 8, done=2) as advance:
        advance(3)
    assert "5/8" in capsys.readouterr().err


def test_a_terminal_gets_no_control_characters(run, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("generate", "a\x1b[2Jb", "--max-new-tokens", 1)[1].startswith(r"a\x1b[2Jb")


@pytest.mark.parametrize("place", ["key", "request's key", "setting", "model", "dtype", "format"])
def test_a_record_s_text_reaches_the_terminal_escaped(replay, recorded, place):
    text, request = "\x1b[2J\x9b", recorded["requests"][0]
    changes = {
        "key": {text: 1},
        "request's key": {"requests": [{**request, text: 1}]},
        "setting": {"requests": [{**request, "params": {**request["params"], text: 1}}]},
    }
    _, out, err = replay(json.dumps({**recorded, **changes.get(place, {place: text})}).encode())
    assert err and not {"\x1b", "\x9b"} & set(out + err)


def test_drawn_seeds_and_an_empty_prompt_replay_from_stdin(run, monkeypatch):
    _, out, err = run("generate", "", "", "--max-new-tokens", 2, "--json")
    seeds = [entry["params"]["seed"] for entry in json.loads(out)["requests"]]
    assert seeds == [str(rowseed.derive_seed(int(re.search(r"seed (\d+)", err)[1]), n, 0) % 2**63) for n in (1, 2)]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(out.encode())))
    status, again, err = run("generate", "--replay", "-", "--json")
    assert (status, again) == (0, out) and "Same tokens as recorded, for 2 of 2" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_replays_as_windows_saves_it(replay, recorded, encoding):
    text = json.dumps(recorded, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    status, out, _ = replay(text.encode(encoding), "--json")
    assert (status, json.loads(out)) == (0, recorded)


def test_the_stored_record_replays_and_its_command_gives_it_again(run):
    stored = Path(__file__).parents[1] / "stored/record-1.json"
    assert run("generate", "--replay", stored)[:2] == (0, text := "Once upon a time of years I would have predicted\n")
    assert run("generate", "Once upon a time", "--seed", 42, "--top-p", 0.9, "--max-new-tokens", 6)[1] == text


def test_a_replay_that_differs_says_where(replay, recorded):
    edited = copy.deepcopy(recorded)
    edited["requests"][1]["tokens"][2] += 1
    status, _, err = replay(edited)
    assert status == 1 and "Prompt 2 differs from the record at new token 3" in err and "Prompt 1 differs" not in err


def assert_refused(result, message):
    status, out, err = result
    assert (status, out) == (2, "") and message in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "at least one prompt"),
        (["a", "--temperature=-1"], "temperature"),
        (["a", "--top-p", "0,9"], "--top-p: invalid float value: '0,9'"),
        (["a", "--min-p", "nan"], "min_p"),
        (["a", "--seed", 2**64], "seed"),
        (["a", "b", "c", "--seed", 1, "--seed", 2], "--seed is given 2 times"),
        (["a", "--max-new-tokens", 0], "at least 1"),
        (["a", "--max-new-tokens", 1024], "past the model's 1024"),
        (["a\udcff"], "prompt 1 is not valid UTF-8"),
        (["a", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["--replay", "x.json", "--seed", 1], "leave out --seed"),
        (["a", "--resume"], "--resume needs --out"),
        (["a", "--samplers", "mirostat"], "carries state"),
        (["--replay", "absent.json"], "absent.json"),
    ],
)
def test_bad_arguments_are_named(run, arguments, message):
    assert_refused(run("generate", *arguments), message)


def test_a_folder_with_no_model_is_named(run, tmp_path):
    assert_refused(run("generate", "a", "--model", tmp_path), f"cannot load the model '{tmp_path}'")


def test_a_missing_folder_is_named(run, tmp_path):
    assert_refused(run("generate", "a", "--model", tmp_path / "absent"), "absent': there is no such folder")


def test_a_record_pins_the_models_commit(recorded, replay):
    assert re.fullmatch("[0-9a-f]{40}", recorded["revision"])
    assert json.loads(replay(recorded, "--json")[1])["revision"] == recorded["revision"]


def test_generate_names_the_missing_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "rowseed._runs.model", raising=False)
    assert_refused(run("generate", "a"), "transformers extra")


REQUEST = {"prompt": "a", "params": {"stream": 1, "seed": "1"}}
RECORD = {"format": 1, "model": "distilbert/distilgpt2", "max_new_tokens": 1, "requests": [REQUEST]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not valid JSON"),
        ('{"prompt": "café"}'.encode("cp1252"), "not valid JSON"),
        (b'{"model": "a", "model": "b"}', '"model" twice'),
        (b"[" * 100_000, "not valid JSON"),
        ([], "Expected `object`"),
        (RECORD | {"format": 2}, "reads only format 1"),
        (RECORD | {"max_new_tokens": "1"}, "Expected `int`, got `str` - at `$.max_new_tokens`"),
        (RECORD | {"seed": 1}, "unknown field `seed`"),
        (RECORD | {"dtype": "int8"}, '"dtype" must be one of'),
        (RECORD | {"requests": []}, "length >= 1 - at `$.requests`"),
        (RECORD | {"requests": [{"prompt": "a"}]}, "missing required field `params` - at `$.requests[0]`"),
        (RECORD | {"requests": [REQUEST | {"tokens": ["1"]}]}, "$.requests[0].tokens[0]"),
        (RECORD | {"requests": [REQUEST, REQUEST | {"params": {"stream": 2, "seed": "1"}}]}, "$.requests[1]"),
    ],
)
def test_a_bad_record_is_named(replay, data, message):
    assert_refused(replay(data), message)
