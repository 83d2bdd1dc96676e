"""A run loses no sample and nothing that its user wrote, and never has two sources."""

import json
import os
import shutil
from pathlib import Path

import pandas
import peft
import pytest
import transformers
from byte_models import lines, save, saved

from rowseed._runs.reading import open_run
from rowseed._runs.writing import RunFile

STORED = Path(__file__).parents[1] / "stored/run-1.jsonl"
pytestmark = pytest.mark.usefixtures("in_a_new_folder")


@pytest.fixture
def generate(run):
    saved("model")
    return lambda *flags: run("generate", "a", "b", "--out", "run", "--max-new-tokens", 6, "--seed", 1, *flags)


@pytest.fixture
def begun(generate):
    """The first two samples of a run whose logits depend on the batch."""
    assert generate("--model", "model", "--batch-size", 2, "--no-batch-invariant")[0] == 0
    return lines("run")


@pytest.fixture
def written():
    """A run's file with one sample in it, and another sample."""
    with open_run(STORED) as stored:
        first, second = stored.values()
    file = RunFile(Path("run"), resume=False)
    file.append([first])
    yield file, second
    file.close()


def save_as_sed_does(data):
    Path("new").write_bytes(data)
    os.replace("new", "run")


@pytest.mark.parametrize("saving", [save_as_sed_does, Path("run").write_bytes])
def test_a_run_that_is_saved_while_it_is_written_keeps_its_samples_and_the_edit(written, saving):
    file, second = written
    edited = Path("run").read_bytes().replace(b'"sample"', b'"note": 1, "sample"').rstrip()
    file.append([second])
    saving(edited)  # an editor has what it read before the second sample
    second.id = "third"
    file.append([second])
    first, later = lines(STORED)
    assert lines("run") == [first | {"note": 1}, later, later | {"id": "third"}]


def test_a_run_that_is_removed_is_written_again(written):
    file, second = written
    Path("run").unlink()
    file.append([second])
    assert lines("run") == lines(STORED)


@pytest.mark.parametrize("edit", [(b'"sample"', b'"note" "sample"'), (b'"tokens": [28', b'"tokens": [29')])
def test_after_an_edit_that_spoils_the_run_its_samples_are_saved_beside_it(written, edit):
    file, second = written
    save_as_sed_does(spoilt := Path("run").read_bytes().replace(*edit))
    with pytest.raises(ValueError, match="All 2 samples so far are in") as refusal:
        file.append([second])
    [beside] = Path().glob("run.*.saved")
    assert beside.name in str(refusal.value) and lines(beside) == lines(STORED) and Path("run").read_bytes() == spoilt


@pytest.mark.parametrize(
    "edit", [(b'"text"', b'"note": good, "text"'), (b"}}", b'}, "note": "good}'), (b"}}", b"}} #")]
)
def test_a_last_line_with_a_note_and_a_typo_is_kept(generate, begun, edit):
    Path("run").write_bytes(held := json.dumps(begun[0]).encode().replace(*edit))
    status, _, err = generate("--resume")
    assert status == 2 and "line 1 of run is not valid JSON" in err and Path("run").read_bytes() == held


def test_a_cut_line_with_a_note_is_put_beside_the_run(generate, begun):
    cut = json.dumps(begun[1]).replace('"text"', '"note": 1, "text"')[:90]
    Path("run").write_text(f"{json.dumps(begun[0])}\n{cut}")
    assert generate("--resume")[0] == 0 and lines("run") == begun
    assert [path.read_text() for path in Path().glob("run.*.cut")] == [cut]


def test_resume_takes_the_model_and_batch_size_from_the_run(generate, begun):
    status, _, err = generate("--resume", "-n", 2)
    assert status == 0 and "again" not in err
    assert [(it["batch_size"], it["digest"]) for it in lines("run")] == [(2, begun[0]["digest"])] * 4


def test_a_moved_folder_is_the_same_model(generate, run, begun):
    shutil.move("model", "moved")
    for _, _, err in generate("--resume", "-n", 2), run("audit", "run"):
        assert "the folder model, which is not here: pass --model" in err
    assert generate("--resume", "-n", 2, "--model", "moved")[0] == run("audit", "run")[0] == 0


def test_an_adapter_on_a_base_that_was_saved_over_is_another_model(generate):
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained("adapter")
    transformers.AutoTokenizer.from_pretrained("model").save_pretrained("adapter")
    assert generate("--model", "adapter")[0] == generate("--resume", "-n", 2)[0] == 0
    saved("model", seed=1)
    status, _, err = generate("--resume", "-n", 3)
    assert status == 2 and "have digest" in err


def test_a_run_that_pandas_has_saved_resumes(generate, begun):
    pandas.read_json("run", lines=True).drop(columns="date").to_json("run", orient="records", lines=True)
    assert lines("run")[0]["run_seed"] == 1 and generate("--resume", "-n", 2)[0] == 0


def test_a_file_that_is_no_run_as_it_stands_says_why(run):
    Path("wide").write_text(STORED.read_text(), encoding="utf-16")
    assert "wide was saved as UTF-16" in run("diff", STORED, "wide")[2]
    assert 'has no "format"' in run("diff", STORED, save("prompts", [{"prompt": "a"}]))[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--batch-size", 1], "batch_size 2 and 1"), (["--dtype", "bfloat16"], "dtype float32 and bfloat16")],
)
def test_resume_names_what_differs(generate, begun, flags, message):
    status, _, err = generate("--resume", "-n", 2, *flags)
    assert status == 2 and message in err and lines("run") == begun


def test_a_run_from_another_device_is_refused(generate, begun):
    save("run", [line | {"device": "cuda"} for line in begun])
    assert "device cuda and cpu" in generate("--resume", "-n", 2, "--device", "cpu")[2]


def test_a_folder_that_was_saved_over_is_refused_and_named_by_diff_and_audit(generate, run, begun):
    saved("model", seed=1)
    status, _, err = generate("--resume", "-n", 2)
    assert status == 2 and f"digest {begun[0]['digest']} and" in err and lines("run") == begun
    assert generate("--model", "model", "--out", "other")[0] == 0
    assert "2 part by the weights" in run("diff", "run", "other")[1]
    assert "now has other weights" in run("audit", "run")[2]


@pytest.mark.parametrize("same_weights", [True, False])
@pytest.mark.parametrize("change", [{}, {"versions": {"torch": "2.9.0"}}])
def test_where_the_run_cannot_settle_it_stored_samples_are_drawn_again(generate, begun, change, same_weights):
    older = dict.fromkeys(("digest", "batch_size", "processor", "end_tokens"))
    save("run", [line | older | change for line in begun])
    saved("model", seed=int(not same_weights))
    status, _, err = generate("--resume", "-n", 2)
    assert "Drawing stored samples again" in err
    assert (status, len(lines("run"))) == ((0, 4) if same_weights else (2, 2))
    assert same_weights or ("parts from the stored one" in err and ("torch 2.9.0 and" in err) == bool(change))


def test_other_versions_alone_call_for_a_trial(generate, begun):
    save("run", [line | {"versions": {"torch": "2.9.0"}, "tokens": line["tokens"][::-1]} for line in begun])
    assert "parts from the stored one" in generate("--resume", "-n", 2)[2]


def test_a_folder_has_no_revision(generate):
    assert "it is a folder, which has no revision 'v1'" in generate("--model", "model", "--revision", "v1")[2]


def test_diff_names_the_batch_size_and_the_versions(run):
    line = lines(STORED)[0] | {"batch_size": 1}
    other = line | {"tokens": line["tokens"][::-1], "batch_size": 8, "versions": {"torch": "2.9.0"}}
    out = run("diff", save("a", [line]), save("b", [other]))[1]
    assert "by the logits: batch_size 1 and 8; versions of torch 2.13.0+cpu and 2.9.0" in out


def test_a_file_s_text_cannot_forge_a_line_of_diff(run):
    line = lines(STORED)[0] | {"id": "a\u202eb\u2028"}
    other = line | {"tokens": line["tokens"][::-1], "model": "m\nSamples: 9 have the same tokens."}
    first, summary = run("diff", save("a", [line]), save("b", [other]))[1].splitlines()
    assert first.startswith(r'id "a\u202eb\u2028"') and summary.startswith("Samples: 0 have")


def test_diff_reads_a_pipe(run):
    reader, writer = os.pipe()
    os.write(writer, STORED.read_bytes())
    os.close(writer)
    assert run("diff", STORED, f"/dev/fd/{reader}")[:2] == (0, "Samples: 2 have the same tokens.\n")
    os.close(reader)
