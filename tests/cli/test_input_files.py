"""Files of prompts as people have them give the prompts of the clean file, or a message that names the cause."""

import json
import re

import pandas
import pytest

from rowseed._runs import inputs
from rowseed._runs.prompts import prompts_in

TEXTS = ["Once upon a time", 'Café, "東京"; 1.0', "Two\nlines"]
ROWS = [{"id": number, "prompt": text, "answer": 4} for number, text in zip((7, 2, 9), TEXTS, strict=True)]
FRAME, CLEAN = pandas.DataFrame(ROWS), [(row["id"], row["prompt"]) for row in ROWS]
CHAT = [{"role": "user", "content": "It's"}]
FILES = {
    "lines.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "joined.jsonl": "\n\ufeff".join(map(json.dumps, ROWS)),
    "array.json": json.dumps(ROWS, indent=2),
    "array-on-a-line.json": json.dumps(ROWS),
    "pandas.json": FRAME.to_json(),
    "missing-id.jsonl": FRAME.assign(id=[7, None, 9]).to_json(orient="records", lines=True),
    "pandas.csv": FRAME.to_csv(),
    "missing-id.csv": FRAME.assign(id=[7, None, 9]).to_csv(index=False),
    "european.csv": "sep=;\n" + FRAME.assign(id=[7.0, 2, 9]).to_csv(sep=";", decimal=",", index=False),
    "titled.csv": "My prompts,,\n,,\n" + FRAME.rename(columns=str.title).to_csv(index=False) + ",,\n",
    "table.tsv": FRAME.to_csv(sep="\t", index=False),
    "excel.txt": FRAME.to_csv(sep="\t", index=False),
}


def read(text, name="the input", form=None, encoding="utf-8"):
    return [(it.id, it.content) for it in prompts_in(inputs.entries(text.encode(encoding), name, form))]


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_clean_file_s_prompts(name):
    for encoding, end in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"):
        text = FILES[name].replace("\n", end)
        assert read(text, name, encoding=encoding) == read(text, encoding=encoding) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_text_has_a_prompt_on_each_line(encoding):
    texts = ["[INST] Hello, you", '"Quoted", he said', " a\u2028b\tc", "prompt"]
    assert read(" \r\n\r\n".join(texts), "a.txt", encoding=encoding) == list(enumerate(texts, 1))


def test_the_form_can_be_stated():
    assert read('prompt\n{"a": 1}', "a.csv", "text") == [(1, "prompt"), (2, '{"a": 1}')]
    assert read('["a", "b"]') == read("prompt\na\nb\n") == [(1, "a"), (2, "b")]


def test_an_id_in_a_table_is_an_integer_only_if_nothing_is_lost():
    assert [id for id, _ in read("id,prompt\n007,a\n1.5,b\n-3,c\n1e3,d")] == ["007", "1.5", -3, "1e3"]


@pytest.mark.parametrize("written", [json.dumps, repr])
@pytest.mark.parametrize("column", ["messages", "prompt"])
def test_a_table_can_hold_chats(written, column):
    assert read(pandas.DataFrame({column: [written(CHAT)]}).to_csv()) == [(1, CHAT)]


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "text",
    [
        "Delete my emails, messages, and photos",
        "Write SQL for:\nid,user,messages\nid\tuser\tmessages\n| id | prompt | answer |",
        json.dumps(CHAT) + "\nRate this chat.",
    ],
)
def test_a_prompt_that_looks_like_a_header_or_a_chat_stays_text(text, delimiter):
    table = pandas.DataFrame({"prompt": [text]}).to_csv(sep=delimiter, index=False)
    assert read(table, "a.csv" if delimiter == "," else "a.tsv") == [(1, text)]


def test_a_system_key_and_a_chat_under_prompt_are_honoured():
    assert read(json.dumps({"prompt": CHAT, "system": "Hush"})) == [(1, [{"role": "system", "content": "Hush"}, *CHAT])]


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("id,question\n1,a", "a.csv", 'a.csv has no header with a column "prompt"'),
        ("id,question\n1,a", "a.txt", "pass --input-format text"),
        ("id,prompt\n1,a\n2,Hello, you", "a.csv", "line 3 of a.csv has more cells than the header"),
        ("prompt\nDear all,", "a.csv", "line 2 of a.csv has more cells than the header"),
        ('prompt\n"Yes" he said', "a.csv", "line 2 of a.csv has a stray quote"),
        ('prompt\n"Yes\nNo', "a.csv", "line 2 of a.csv has a stray quote"),
        ("prompt,Prompt\na,b", "a.csv", 'two columns "prompt"'),
        ("id,prompt\n1.23457E+15,a", "a.csv", "which a spreadsheet has rounded"),
        ("id,prompt\n1,", "a.csv", 'line 2 of a.csv must have either "prompt" or "messages"'),
        ("prompt,max_tokens\na,5", "a.csv", '"max_tokens", which a line cannot set'),
        ("prompt,Max Tokens\na,5", "a.csv", '"max_tokens", which a line cannot set'),
        ("prompt,top-p\na,1", "a.csv", '"top_p", which a line cannot set'),
        ('{"prompt": "a", "systemPrompt": "b"}', "a.json", '"systemPrompt", which a line cannot set'),
        ("A poem\nQuick, prompt, clear\nHello, you", "a.txt", "line 2 of a.txt may be a table's header or a prompt"),
        ("Be polite, prompt, and clear\nHello, you", "a.txt", "line 1 of a.txt may be a table's header or a prompt"),
        ("Prompt,,\nid,prompt,answer\n1,a,x", "a.csv", "line 1 or 2 of a.csv may be its header"),
        ("Type:,prompt\nid,prompt\n1,a", "a.csv", "line 1 or 2 of a.csv may be its header"),
        ("id,prompt\n1.000,a", "a.csv", "may have thousands or decimals"),
        ("Hello\nG\0o\0\n\0", "a.txt", "line 2 of a.txt has a NUL character"),
        ("{'prompt': 'a'}", "a.txt", "line 1 of a.txt is not valid JSON"),
        ('My prompts\n{"prompt": "a"}', "a.txt", "line 1 of a.txt is not valid JSON"),
        ("// Mine\n" + FILES["array.json"], "a.txt", "line 1 of a.txt is not valid JSON"),
        ('[{"prompt": "a"}, 4]', "a.json", "entry 2 of a.json"),
        ('{"prompt": "a", "suffix": "b"}', "a.json", '"suffix", which a line cannot set'),
        ('{"prompt": "a", "system": "b"}', "a.json", "only a chat can have: pass --chat"),
    ],
)
def test_what_could_be_misread_is_refused(text, name, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(text, name)
