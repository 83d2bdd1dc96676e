"""The manual's examples run, its links lead somewhere, and its definition gives the known answers."""

import json
import re
from pathlib import Path

import pytest
import torch

import rowseed
from rowseed._backends import known_rows
from rowseed._runs.record import Record

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (CHECKOUT / page).read_text(), re.DOTALL | re.MULTILINE)


def run(page, **names):
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), names)
    return names


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/how-it-works.md", "docs/own-engine.md", "docs/samplers.md"]
)
def test_examples_hold_what_they_assert_and_what_their_comments_say(page):
    names = run(page)
    requests = names["slot"] >= 0 if page == "docs/own-engine.md" else ...  # its last row is padding
    assert names["tokens"][requests].min() >= 0
    claims = re.findall(r"^(\w+) = .*# (int64|float32) (\[[\d, ]+\])$", "".join(blocks(page, "python")), re.MULTILINE)
    for name, dtype, shape in claims:
        assert (names[name].dtype, str(list(names[name].shape))) == (getattr(torch, dtype), shape)


def test_the_api_page_has_the_real_defaults():
    listed = dict(re.findall(r"^\| `(\w+)` \| `?([^ |`]+)`? \|", (CHECKOUT / "docs/api.md").read_text(), re.MULTILINE))
    defaults = {name: value for name, value in rowseed.sample.__kwdefaults__.items() if value is not None}
    assert {name: json.loads(listed[name]) for name in defaults} == defaults


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_make_targets_that_a_page_names_exist(page):
    folders = CHECKOUT, CHECKOUT / "python/rowseed", CHECKOUT / "python/rowseed/_backends"
    for path in re.findall(r"`([\w/]+/\w+\.(?:py|h|cu|json))`", page.read_text()):
        assert any((folder / path).exists() for folder in folders), path
    targets = re.search(r"^\.PHONY:(.*)", (CHECKOUT / "Makefile").read_text(), re.MULTILINE)[1].split()
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", page.read_text(), re.MULTILINE)) <= set(targets)


def test_the_engine_s_loop_gives_the_request_s_own_token():
    names = run("docs/own-engine.md")
    assert names["tokens"][1] == rowseed.sample(names["logits"][1:2], 42, 4, top_p=0.9)


def test_the_transformers_examples_give_one_text():
    names = run("docs/engines.md")
    assert names["rows"].tolist() == names["same_rows"].tolist()
    assert names["tokens"] == names["rows"][0, -12:].tolist()
    assert names["texts"][0][0]["generated_text"] == names["tokenizer"].decode(names["rows"][0])


def test_the_way_from_rollout_to_loss_reaches_the_weights():
    gradient = run("docs/training.md")["model"].transformer.h[0].mlp.c_fc.weight.grad
    assert gradient.isfinite().all() and gradient.any()


def test_the_invariant_trainer_s_log_probabilities_have_a_gradient():
    assert run("docs/invariance.md")["new"].logprobs.requires_grad


def test_the_samplers_page_has_every_setting():
    text = (CHECKOUT / "docs/samplers.md").read_text()
    assert [name for name in vars(rowseed.SamplingParams()) if f"`{name}`" not in text] == ["seed", "filter_order"]


def test_the_definition_s_arithmetic_gives_the_known_answers():
    names, known = run("docs/stream.md"), known_rows.load()
    for name in "depth", "weight":
        assert [[argument, names[name](argument)] for argument, _ in known[name]] == known[name]


def test_the_least_record_opens():
    [text] = blocks("docs/cli.md", "json")
    assert Record.from_json(text.encode()).requests[0].params.seed == 7


def test_every_public_name_is_in_the_api_page():
    text = (CHECKOUT / "docs/api.md").read_text()
    assert [name for name in rowseed.__all__ if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
