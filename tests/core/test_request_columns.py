"""csrc/stream/request.h reads the slots' tables as structs, so those must have the columns that the table gives."""

import re
from pathlib import Path

from rowseed._core import requests
from rowseed._requests.samplers import SAMPLERS, Kind

HEADER = re.sub(r"//.*", "", (Path(__file__).parents[2] / "csrc/stream/request.h").read_text())


def members(struct, kind):
    body = re.search(rf"struct {struct} {{(.*?)^}};", HEADER, re.DOTALL | re.MULTILINE)[1]
    lines = re.findall(r"^  (\w+) ([^()]*?);$", body, re.MULTILINE)
    assert {own for own, _ in lines} == {kind}
    return [name.strip() for _, names in lines for name in names.split(",")]


def numbers(enum):
    found, number = {}, -1
    for entry in re.search(rf"enum {enum} : int {{(.*?)}};", HEADER, re.DOTALL)[1].split(","):
        name, _, value = entry.partition("=")
        found[name.strip()] = number = int(value) if value else number + 1
    return found


def in_cpp(name):
    return "k" + name.title().replace("_", "")


def test_the_structs_have_the_columns_in_their_order():
    assert members("RequestIntegers", "int64_t") == [*requests.INTEGER_COLUMNS, "stages[kMaxStages]"]
    assert members("RequestReals", "float") == [*requests.REAL_COLUMNS]
    assert f"kMaxStages = {requests.MAX_STAGES}, kMaxEndTokens = {requests.MAX_END_TOKENS};" in HEADER


def test_the_stages_and_needs_have_the_same_numbers():
    renamed = {"temperature": "dynamic_temperature", "penalties": "penalise", "no_repeat_ngram": "ban_ngrams"}
    names = {name: f"cut_{name}" if it.kind is Kind.CUT else renamed.get(name, name) for name, it in SAMPLERS.items()}
    stages = {in_cpp(names[name]): sampler.stage for name, sampler in SAMPLERS.items()}
    assert numbers("Stage") == {**stages, "kKeep": 0, "kCut": requests.CUT, "kTempered": requests.TEMPERED}
    assert numbers("Need") == {in_cpp(f"needs_{need.name}"): need.value for need in requests.Need}
