"""Continues each prompt with a Hugging Face causal language model.

It prints the texts; or with --json, a record for --replay; or with --out, it writes a run for `rowseed audit` and
`rowseed diff`. The settings start from the model's own. Give each once for all prompts, or once for each. One --seed
gives each sample a seed of its own. With --replay, the exit status is 1 if any tokens differ from the recorded ones.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rowseed import _terminal
from rowseed._runs import DTYPES, inputs, resuming
from rowseed._runs.lines import checked_text
from rowseed._runs.prompts import Prompt
from rowseed._runs.record import Record, Request
from rowseed._runs.samples import Key, Sample, common
from rowseed._runs.writing import RunFile

from . import flags, job
from .flags import DEFAULT_LENGTH, DEFAULT_MODEL, flag
from .setting_up import DEFAULT_CONCURRENCY, DEFAULT_TIMEOUT, is_of_0_1, set_up

SUMMARY = "continue prompts with a language model, run an evaluation, or replay a record"
_IN_A_RECORD = "max_new_tokens", "n", "stop", "chat", "no_model_defaults", "dry_breaker", *flags.SETTINGS
_NEEDS = {
    "input_format": "input",
    "resume": "out",
    **dict.fromkeys(("served_model", "concurrency", "timeout"), "base_url"),
}
_NOT_ON_A_SERVER = "dtype", "device", "batch_size", "batch_invariant", "replay"
_MAX_CONCURRENCY = 1000  # the openai package's limit on connections


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("prompts", nargs="*", metavar="PROMPT", help="text to continue")
    add("--input", metavar="FILE", help="prompts as JSON Lines, a JSON array, CSV, TSV or plain text; - reads stdin")
    add("--input-format", choices=inputs.FORMATS, help="(default: what the file's name or text shows)")
    add("--replay", metavar="FILE", help="run a record again and compare its tokens; - reads stdin")
    add("--chat", **switch, help="send each plain prompt as a user's message")
    add("-n", type=int, help="samples for each prompt (default: 1)")
    add("--max-new-tokens", type=int, metavar="N", help=f"(default: {DEFAULT_LENGTH})")
    add("--stop", action="append", metavar="TEXT", help="ends a sample; give it for each text")
    add("--model", metavar="NAME", help=f"a name on the Hub, or a folder (default: {DEFAULT_MODEL})")
    add("--revision", metavar="REV", help="a branch, tag or commit on the Hub (default: main)")
    add("--no-model-defaults", **switch, help="leave out the settings of the model's generation config")
    add("--dtype", choices=DTYPES, help="(default: the model's own)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    about = "the same texts in any batch (default: on a CPU, if it covers the model)"
    add("--batch-invariant", action=argparse.BooleanOptionalAction, help=about)
    add("--batch-size", type=int, metavar="N", help="samples at once (default: up to 32 if batch-invariant, else 1)")
    add("--resume", **switch, help="add the samples that RUN lacks")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print a record with all that is needed to replay it")
    add("--out", type=Path, metavar="RUN", help="write the samples to this file, which is never overwritten")
    add = parser.add_argument_group("on a server, whose key is taken from ROWSEED_API_KEY").add_argument
    add("--base-url", metavar="URL", help="of a vLLM or SGLang server that samples with rowseed")
    add("--served-model", metavar="NAME", help="the server's name for --model, if it has another")
    add("--concurrency", type=int, metavar="N", help=f"requests in flight (default: {DEFAULT_CONCURRENCY})")
    add("--timeout", type=int, metavar="SECONDS", help=f"to wait for a reply (default: {DEFAULT_TIMEOUT})")
    flags.add_settings(parser)
    parser.set_defaults(date=None, end_tokens=None)


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    record = None if arguments.replay is None else Record.from_json(job.read(arguments.replay), arguments.replay)
    prompts = job.prompts_of(arguments, record)
    file = RunFile(arguments.out, arguments.resume) if arguments.out else None
    with contextlib.closing(file) if file else contextlib.nullcontext():
        earlier = next(file.samples(), record) if file else record
        model, drawer = set_up(arguments, earlier)
        for prompt in prompts:
            if is_of_0_1(earlier) and prompt.ends_in_an_answer:
                prompt.options.setdefault("continue_final_message", False)
        planned = job.samples_of(arguments, prompts, model, record)
        if file:
            samples = _write_run(file, planned, drawer)
        else:
            by_id, drawn = {prompt.id: prompt for prompt in prompts}, _in_order(planned, drawer.draw(planned, set()))
            pairs = ((by_id[sample.id], sample) for sample in drawn)
            samples = _print_record(pairs, job.how_made(arguments, model)) if arguments.json else _print_texts(pairs)
    return 0 if record is None else _compare(record, samples)


def _write_run(file: RunFile, planned: list[Sample], drawer: resuming.Drawer) -> Iterable[Sample]:
    resuming.check(file, planned, drawer)
    done, cut = set(file.lines), sum(sample.finish == "length" for sample in file.samples())
    try:
        for batch in drawer.draw(planned, done):
            file.append(batch)
            cut += sum(sample.finish == "length" for sample in batch)
    except ConnectionError as error:
        kept = f". {file.path} has {len(file.lines)} of {len(planned)} samples: pass --resume to go on"
        raise ConnectionError(f"{error}{kept if file.lines else ''}") from None
    limit = f"; {cut} ended at --max-new-tokens {planned[0].max_new_tokens}" if cut else ""
    _terminal.tell(f"{file.path} has {len(planned)} samples, {len(planned) - len(done)} of them new{limit}.")
    return file.samples()


def _print_texts(pairs: Iterable[tuple[Prompt, Sample]]) -> Iterable[Sample]:
    samples, shown = list[Sample](), _terminal.printable if sys.stdout.isatty() else str
    for prompt, sample in pairs:
        start = prompt.content if isinstance(prompt.content, str) else ""
        print("\n" if samples else "", shown(f"{start}{sample.text}"), sep="", flush=True)
        samples.append(sample)
    return samples


def _print_record(pairs: Iterable[tuple[Prompt, Sample]], how_made: dict[str, Any]) -> Iterable[Sample]:
    listed = list(pairs)
    requests = [Request(prompt.content, it.params, it.tokens, it.text, prompt.options or None) for prompt, it in listed]
    print(Record(**how_made, requests=requests).to_json())
    return [sample for _, sample in listed]


def _in_order(planned: list[Sample], batches: Iterable[list[Sample]]) -> Iterator[Sample]:
    """A server's replies come as they get ready."""
    ready, place = dict[Key, Sample](), 0
    for batch in batches:
        ready |= {sample.key: sample for sample in batch}
        while place < len(planned) and planned[place].key in ready:
            yield ready.pop(planned[place].key)
            place += 1


def _check(arguments: argparse.Namespace) -> None:
    if [bool(arguments.prompts), arguments.input is not None, arguments.replay is not None].count(True) != 1:
        raise ValueError("give at least one prompt, or --input FILE, or --replay FILE, but only one of these")
    if arguments.replay is not None and (extra := [it for it in _IN_A_RECORD if getattr(arguments, it) is not None]):
        raise ValueError(f"--replay takes prompts and settings from the file, so leave out {flag(extra[0])}")
    if str(arguments.out) == "-":
        raise ValueError("--out must be a file, so that the run can be resumed: - does not stand for stdout")
    if arguments.resume and arguments.replay is not None:
        raise ValueError("--replay draws every sample again, so leave out --resume")
    for name, needed in _NEEDS.items():
        if getattr(arguments, name) is not None and getattr(arguments, needed) is None:
            raise ValueError(f"{flag(name)} needs {flag(needed)}")
    for name in _NOT_ON_A_SERVER:
        if arguments.base_url is not None and getattr(arguments, name) is not None:
            raise ValueError(f"{flag(name)} is for a model in this process, so leave it out with --base-url")
    for name in "n", "batch_size", "max_new_tokens", "concurrency", "timeout":
        if (value := getattr(arguments, name)) is not None and value < 1:
            raise ValueError(f"{flag(name)} must be at least 1, got {value}")
    if (arguments.concurrency or 1) > _MAX_CONCURRENCY:
        raise ValueError(f"--concurrency must be at most {_MAX_CONCURRENCY}, got {arguments.concurrency}")
    for stop in arguments.stop or ():
        if not checked_text("--stop", stop):
            raise ValueError("--stop must not be empty")
        if "\\n" in stop:
            _terminal.tell("--stop has a backslash and an n, and is taken so. For a newline, write $'\\n' in bash.")


def _compare(record: Record, samples: Iterable[Sample]) -> int:
    pairs = [(it, old) for it in samples if (old := record.requests[int(it.id) - 1].tokens) is not None]
    differing = [(sample.id, common(sample.tokens, old) + 1) for sample, old in pairs if sample.tokens != old]
    for number, step in differing:
        _terminal.tell(f"Prompt {number} differs from the record at new token {step}.")
    if differing:
        _terminal.tell("Unless the record was edited, the model's logits differ, as on other hardware.")
    elif pairs:
        _terminal.tell(f"Same tokens as recorded, for {len(pairs)} of {len(record.requests)} prompts.")
    return int(bool(differing))
