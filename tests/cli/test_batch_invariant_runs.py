"""`rowseed generate` on batch-invariant arithmetic, and the exact audit of its runs."""

import json
import random
from pathlib import Path

import pytest
from byte_models import lines, save, saved

from rowseed._invariant import kernels
from rowseed._runs import drawing, forward
from rowseed.bench import timing

pytestmark = pytest.mark.usefixtures("in_a_new_folder")

PROMPTS = "a", "a longer one", "b", "and the longest of them all"
STORED = Path(__file__).parents[1] / "stored/run-1.batch-invariant.jsonl"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), initializer_range=0.2)


@pytest.fixture
def generate(run, model):
    shared = "--model", model, "--dtype", "bfloat16", "--seed", 1, "--max-new-tokens", 6
    return lambda *flags, prompts=PROMPTS: run("generate", *prompts, *shared, *flags)


@pytest.fixture
def whole(generate):
    assert generate("--out", "run")[0] == 0
    return lines("run")


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that is drawn from here on."""
    sizes, draw = [], drawing.draw
    monkeypatch.setattr(
        drawing, "draw", lambda model, batch, *rest: sizes.append(len(batch)) or draw(model, batch, *rest)
    )
    return sizes


def audited(run, samples, *flags):
    status, out, err = run("audit", save("audited", samples), "--json", *flags)
    return status, json.loads(out), err


def test_a_new_run_is_batched_and_resumes_at_any_batch_size(generate, batches, whole):
    assert all(it["batch_invariant"] == 1 and not {"batch_size", "processor"} & it.keys() for it in whole)
    save("run", whole[:1])
    status, _, err = generate("--out", "run", "--resume", "--batch-size", 2)
    assert (status, lines("run"), batches) == (0, whole, [4, 2, 1]) and "again" not in err


def test_default_batches_bound_their_rows_tokens_and_padding(generate, batches, monkeypatch):
    generate("-n", 33, prompts=["a"])
    generate(prompts=["a", "b", "c" * 90, "d" * 80])
    monkeypatch.setattr(drawing, "_MOST_TOKENS", 14)
    generate("-n", 3, prompts=["a"])
    assert batches == [32, 1, 2, 2, 2, 1]


def test_without_it_a_run_and_a_record_go_on_as_they_were_made(generate, run, batches):
    assert generate("--out", "run", "--no-batch-invariant")[0] == 0
    made = lines("run")
    assert batches == [1] * 4 and "batch_invariant" not in made[0]
    save("run", made[:2])
    assert "batch_invariant None and 1" in generate("--out", "run", "--resume", "--batch-invariant")[2]
    assert generate("--out", "run", "--resume")[0] == 0 and lines("run") == made
    for flag in "--batch-invariant", "--no-batch-invariant":
        Path("record").write_text(record := generate("--json", flag)[1])
        assert run("generate", "--replay", "record", "--json")[:2] == (0, record)


def test_other_arithmetic_cannot_join_a_run(generate, whole):
    assert "batch_invariant 1 and None" in generate("--out", "run", "--resume", "--no-batch-invariant")[2]
    save("run", [whole[0] | {"batch_invariant": 2}])
    assert "batch_invariant 2 and 1" in generate("--out", "run", "--resume")[2]


def test_a_model_that_is_not_covered_runs_as_before_unless_the_flag_is_given(generate, batches):
    other = saved("other", hidden_act="mish")
    status, _, err = generate("--model", other, "--out", "run")
    assert status == 0 and "may change with the batch size" in err and "the operation mish" in err
    assert batches == [1] * 4 and "batch_invariant" not in lines("run")[0]
    status, _, err = generate("--model", other, "--batch-invariant")
    assert status == 2 and "the operation mish" in err


def test_it_is_off_by_default_where_it_would_be_very_slow(generate, monkeypatch):
    monkeypatch.setattr(kernels, "is_slow", lambda: True)
    assert "batch_invariant" not in json.loads(generate("--json")[1])


@pytest.mark.parametrize("position", [0, 3, 5])
def test_an_audit_finds_and_names_one_changed_token(run, whole, position, monkeypatch):
    monkeypatch.setattr(forward, "_PIECE", 2)
    status, result, _ = audited(run, whole)
    assert (status, result["exact"], result["differing"]) == (0, True, 0)
    whole[2]["tokens"][position] ^= 1
    status, result, _ = audited(run, whole)
    assert (status, result["cause"], result["suspects"]) == (1, "edit", [{"id": 3, "sample": 0}])
    assert [(it["id"], it["position"]) for it in result["worst"]] == [(3, position)]
    assert f"first differ:\n  id 3, sample 0, token {position}," in run("audit", "audited")[1]
    assert "one was edited" in run("diff", "run", "audited")[1]


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (lambda it: {"text": "The answer is 42"}, 'another "text"'),
        (lambda it: {"finish": "stop"}, 'another "finish"'),
        (lambda it: {"tokens": it["tokens"][:2], "leads": None}, "cut off"),
        (lambda it: {"end_tokens": it["tokens"][:1]}, "past its end"),
    ],
)
def test_an_audit_finds_a_text_or_an_end_that_the_tokens_do_not_give(run, whole, change, detail):
    status, result, _ = audited(run, [whole[0], whole[1] | change(whole[1])])
    assert (status, result["cause"]) == (1, "text") and "id 2" in result["detail"] and detail in result["detail"]


def test_a_sample_that_its_generation_config_may_have_ended_fits(run, whole):
    ended = {"tokens": whole[0]["tokens"][:2], "leads": None, "text": None, "finish": "end", "stop": None}
    assert audited(run, [whole[0] | ended])[0] == 0


def test_other_weights_are_no_edit(run, whole):
    status, result, _ = audited(run, whole, "--model", saved("other", seed=1, initializer_range=0.2))
    assert (status, result["exact"]) == (1, True) and result["cause"] != "edit"


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        ({}, ["--tolerance", 1], None),
        ({}, ["--dtype", "float32"], "takes bfloat16 on the CPU"),
        ({"batch_invariant": None}, [], "differ in their arithmetic"),
        ({"versions": {"transformers": "5.0.0"}}, [], "made with transformers 5.0.0"),
    ],
)
def test_an_audit_that_cannot_be_exact_says_why(run, whole, change, flags, reason):
    status, result, err = audited(run, [whole[0] | change, *whole[1:]], *flags)
    assert (status, result["exact"]) == (0, False) and (reason is None or reason in err)


def test_a_stored_run_of_a_real_model_still_has_no_miss(run):
    result = json.loads(run("audit", STORED, "--json")[1])
    assert (result["tokens"], result["differing"]) == (60, 0)


@pytest.mark.whole
def test_smollm2_gives_the_same_24_texts_in_any_batch_and_order_and_on_any_threads(run):
    topics = ["rain", "chess", "the tides of the sea", "bread", "old maps", "bees", "how a steam engine works", "jazz"]
    forms = "Explain {}.", "Write a short story about {}, for a child.", "Three facts on {}?"
    prompts = [{"id": f"{topic} {n}", "prompt": form.format(topic)} for topic in topics for n, form in enumerate(forms)]
    flags = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "bfloat16", "--chat"]
    flags += ["--seed", 1, "--max-new-tokens", 24]
    runs = []
    for size, threads in (1, 1), (3, 1), (8, 2):
        random.Random(size).shuffle(prompts)
        with timing.threads(threads):
            assert run("generate", *flags, "--input", save("in", prompts), "--batch-size", size, "--out", size)[0] == 0
        runs.append({it["id"]: it for it in lines(str(size))})
    assert runs[0] == runs[1] == runs[2] and len({it["text"] for it in runs[0].values()}) == 24
    status, result, _ = audited(run, runs[0].values())
    assert (status, result["exact"], result["differing"]) == (0, True, 0) and result["tokens"] > 500
