"""Continues each prompt with a Hugging Face causal language model.

It prints the texts; or with --json, a record for --replay; or with --out, it writes a run for `rowseed audit` and
`rowseed diff`. The settings start from the model's own. Give each once for all prompts, or once for each. One --seed
gives each sample a seed of its own. With --replay, the exit status is 1 if any tokens differ from the recorded ones.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rowseed import _terminal
from rowseed._runs import DTYPES
from rowseed._runs.lines import checked_text
from rowseed._runs.prompts import Messages
from rowseed._runs.record import Record, Request
from rowseed._runs.samples import Sample, common
from rowseed._runs.settings import stops_of
from rowseed._runs.texts import today
from rowseed._runs.writing import RunFile

from . import flags, job
from .flags import DEFAULT_LENGTH, DEFAULT_MODEL, flag

if TYPE_CHECKING:
    from rowseed._runs.model import Model

SUMMARY = "continue prompts with a language model, run an evaluation, or replay a record"
_IN_A_RECORD = "max_new_tokens", "n", "stop", "chat", "no_model_defaults", "dry_breaker", *flags.SETTINGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("prompts", nargs="*", metavar="PROMPT", help="text to continue")
    add("--input", metavar="FILE", help='JSON Lines with "prompt" or "messages", and maybe "id"; - reads stdin')
    add("--replay", metavar="FILE", help="run a record again and compare its tokens; - reads stdin")
    add("--chat", **switch, help="send each plain prompt as a user's message")
    add("-n", type=int, help="samples for each prompt (default: 1)")
    add("--max-new-tokens", type=int, metavar="N", help=f"(default: {DEFAULT_LENGTH})")
    add("--stop", action="append", metavar="TEXT", help="ends a sample; give it for each text")
    add("--model", metavar="NAME", help=f"a name on the Hub, or a folder (default: {DEFAULT_MODEL})")
    add("--no-model-defaults", **switch, help="leave out the settings of the model's generation config")
    add("--dtype", choices=DTYPES, help="(default: the model's own)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--batch-size", type=int, metavar="N", help="more is faster, but may change the model's logits (default: 1)")
    add("--resume", **switch, help="add the samples that RUN lacks")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print a record with all that is needed to replay it")
    add("--out", type=Path, metavar="RUN", help="write the samples to this file, which is never overwritten")
    flags.add_settings(parser)
    parser.set_defaults(revision=None, date=None)


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    record = None if arguments.replay is None else Record.from_json(job.read(arguments.replay), arguments.replay)
    prompts = job.prompts_of(arguments, record)
    contents, samples = {prompt.id: prompt.content for prompt in prompts}, list[Sample]()
    shown = _terminal.printable if sys.stdout.isatty() else str
    file = RunFile(arguments.out, arguments.resume) if arguments.out else None
    with contextlib.closing(file) if file else contextlib.nullcontext():
        model = _set_up(arguments, file.done[0] if file and file.done else record)
        planned = job.samples_of(arguments, prompts, model, record)
        for new in _drawn(model, planned, file.keys_among(planned) if file else set(), arguments.batch_size):
            if file:
                file.append(new)
            elif not arguments.json:
                texts = "\n\n".join(_as_text(contents[sample.id], sample) for sample in new)
                print("\n" if samples else "", shown(texts), sep="", flush=True)
            samples += new
    if arguments.json:
        requests = [Request(contents[it.id], it.params, it.tokens, it.text) for it in samples]
        made = {name: getattr(arguments, name) for name in ("max_new_tokens", "stop", "batch_size", "date")}
        print(Record(**made, **model.about, requests=requests).to_json())
    if file:
        cut = sum(sample.finish == "length" for sample in (*file.done, *samples))
        limit = f"; {cut} ended at --max-new-tokens {arguments.max_new_tokens}" if cut else ""
        _terminal.tell(f"{file.path} has {len(planned)} samples, {len(samples)} of them new{limit}.")
    return 0 if record is None else _compare(record, samples)


def _check(arguments: argparse.Namespace) -> None:
    if [bool(arguments.prompts), arguments.input is not None, arguments.replay is not None].count(True) != 1:
        raise ValueError("give at least one prompt, or --input FILE, or --replay FILE, but only one of these")
    if arguments.replay is not None and (extra := [it for it in _IN_A_RECORD if getattr(arguments, it) is not None]):
        raise ValueError(f"--replay takes prompts and settings from the file, so leave out {flag(extra[0])}")
    if str(arguments.out) == "-":
        raise ValueError("--out must be a file, so that the run can be resumed: - does not stand for stdout")
    if arguments.resume and (arguments.out is None or arguments.replay is not None):
        raise ValueError("--resume needs --out RUN, the file to go on with, and no --replay")
    for name in "n", "batch_size", "max_new_tokens":
        if (value := getattr(arguments, name)) is not None and value < 1:
            raise ValueError(f"{flag(name)} must be at least 1, got {value}")
    for stop in arguments.stop or ():
        if not checked_text("--stop", stop):
            raise ValueError("--stop must not be empty")
        if "\\n" in stop:
            _terminal.tell("--stop has a backslash and an n, and is taken so. For a newline, write $'\\n' in bash.")


def _set_up(arguments: argparse.Namespace, earlier: Record | Sample | None) -> "Model":
    """Loads the model. What no flag gives is taken from the record or the run, and else has its default."""

    def fill(**values: Any) -> None:
        vars(arguments).update({name: value for name, value in values.items() if getattr(arguments, name) is None})

    if earlier is not None:
        fill(revision=earlier.revision if arguments.model in (None, earlier.model) else None)
        names = "model", "dtype", "device", "batch_size", "max_new_tokens", "stop", "date"
        fill(**{name: getattr(earlier, name, None) for name in names})
    if isinstance(earlier, Sample) and earlier.run_seed is not None:
        fill(seed=[int(earlier.run_seed)])
    fill(model=DEFAULT_MODEL, max_new_tokens=DEFAULT_LENGTH, batch_size=1)
    device = _terminal.choose_device(arguments.device)
    model = flags.load_model(arguments.model, arguments.revision, arguments.dtype, device)
    fill(date=today(model.tokenizer))
    if not isinstance(earlier, Record) or earlier.stop is not None:
        model.leave_settings_to_params()
        fill(stop=[] if arguments.no_model_defaults else stops_of(model.settings))
    return model


def _drawn(model: "Model", planned: list[Sample], done: set[Any], size: int) -> Iterator[list[Sample]]:
    from rowseed._runs.drawing import draw

    with _terminal.bar("Sampling", len(planned), len(done)) as advance:
        for start in range(0, len(planned), size):
            # A batch that was written in part runs whole again, so that its logits are those of an unbroken run.
            if any(sample.key not in done for sample in planned[start : start + size]):
                batch = draw(model, planned[start : start + size], lambda count: advance(0, f", token {count}"))
                yield (new := [sample for sample in batch if sample.key not in done])
                advance(len(new))


def _as_text(prompt: str | Messages, sample: Sample) -> str:
    return f"{prompt if isinstance(prompt, str) else ''}{sample.text}"


def _compare(record: Record, samples: list[Sample]) -> int:
    pairs = [(it, old) for it in samples if (old := record.requests[int(it.id) - 1].tokens) is not None]
    differing = [(sample.id, common(sample.tokens, old) + 1) for sample, old in pairs if sample.tokens != old]
    for number, step in differing:
        _terminal.tell(f"Prompt {number} differs from the record at new token {step}.")
    if differing:
        _terminal.tell("Unless the record was edited, the model's logits differ, as on other hardware.")
    elif pairs:
        _terminal.tell(f"Same tokens as recorded, for {len(pairs)} of {len(record.requests)} prompts.")
    return int(bool(differing))
