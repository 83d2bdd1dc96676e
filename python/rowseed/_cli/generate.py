"""Continues each prompt with a Hugging Face causal language model.

With --out, it writes a run: a line for each sample, which `rowseed audit` and `rowseed diff` read. The settings then
start from the model's own, and each sample's seed is derived from --seed.

Otherwise it prints the texts. Give --seed and each setting once for all prompts, or once for each prompt. With
--replay, the exit status is 1 if any tokens differ from the recorded ones.
"""

import argparse
import itertools
import sys
from pathlib import Path

from rowseed import _terminal
from rowseed._requests.params import SamplingParams
from rowseed._runs import DTYPES
from rowseed._runs.samples import Sample

from . import evaluation, flags
from .flags import DEFAULT_LENGTH, DEFAULT_MODEL, flag
from .record import Record, Request

SUMMARY = "continue prompts with a language model, run an evaluation, or replay a record"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="text to continue")
    parser.add_argument("--model", metavar="NAME", help=f"a name on the Hub, or a folder (default: {DEFAULT_MODEL})")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help=f"(default: {DEFAULT_LENGTH})")
    parser.add_argument("--dtype", choices=DTYPES, help="(default: the recorded one, or the model's own)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the recorded one, or a GPU if there is one)")
    parser.add_argument("--json", action="store_true", help="print a record with all that is needed to replay the run")
    parser.add_argument("--replay", metavar="FILE", help="run a record again and compare its tokens; - reads stdin")
    evaluation.add_arguments(parser)
    flags.add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.out is not None:
        return evaluation.run(arguments)
    if extra := [name for name in evaluation.FLAGS if getattr(arguments, name) is not None]:
        raise ValueError(f"{flag(extra[0])} needs --out RUN, the file for the samples")
    record = _from_flags(arguments) if arguments.replay is None else _from_file(arguments)
    if (length := record.max_new_tokens) < 1:
        raise ValueError(f"max-new-tokens must be at least 1, got {length}")
    device = _terminal.choose_device(arguments.device or record.device)
    recorded = [request.tokens for request in record.requests]

    model = flags.load_model(record.model, record.revision, arguments.dtype or record.dtype, device)
    vars(record).update(model.about)
    prompts = [model.encode(f"prompt {n}", request.prompt, length) for n, request in enumerate(record.requests, 1)]
    # A prompt runs alone, since a model's logits can change with the batch.
    for number, (request, prompt) in enumerate(zip(record.requests, prompts, strict=True), 1):
        if arguments.replay is None:
            request.params = flags.with_breakers(request.params, arguments, model)
        sample = Sample(id=number, prompt_tokens=prompt, params=request.params, max_new_tokens=length)
        with _terminal.progress(f"Prompt {number} of {len(prompts)}, seed {request.params.seed}") as step:
            model.draw([sample], lambda count: step(f"token {count} of {length}"))
        request.tokens, request.text = sample.tokens, sample.text
        if not arguments.json:
            _print_text(request, first=number == 1)
    if arguments.json:
        print(record.to_json())
    return _compare(recorded, record.requests)


def _from_flags(arguments: argparse.Namespace) -> Record:
    count = len(arguments.prompts)
    if not count:
        raise ValueError("give at least one prompt, or --input FILE, or --replay FILE")
    given = flags.settings(arguments)
    for name, values in given.items():
        if len(values) not in (1, count):
            raise ValueError(f"{flag(name)} is given {len(values)} times: give it once, or once a prompt ({count})")
    requests = [
        Request(prompt, SamplingParams(**{name: values[row % len(values)] for name, values in given.items()}))
        for row, prompt in enumerate(arguments.prompts)
    ]
    if len(given.get("seed", ())) == 1 and sum(request.params.temperature > 0 for request in requests) > 1:
        _terminal.tell(
            "rowseed: warning: with one --seed, the prompts share their noise, so their samples are not independent. "
            "Give a --seed for each, or pass --out, which derives one for each."
        )
    length = DEFAULT_LENGTH if arguments.max_new_tokens is None else arguments.max_new_tokens
    return Record(DEFAULT_MODEL if arguments.model is None else arguments.model, length, requests)


def _from_file(arguments: argparse.Namespace) -> Record:
    names = "max_new_tokens", "dry_breaker", *flags.SETTINGS
    extra = [flag(name) for name in names if getattr(arguments, name) is not None]
    if extra or arguments.prompts:
        raise ValueError(f"--replay takes prompts and settings from the file, so leave out {[*extra, 'PROMPT'][0]}")
    data = sys.stdin.buffer.read() if arguments.replay == "-" else Path(arguments.replay).read_bytes()
    try:
        record = Record.from_json(data)
    except ValueError as error:
        raise ValueError(f"cannot replay {arguments.replay}: {error}") from None
    if arguments.model is not None:
        record.model, record.revision = arguments.model, None
    return record


def _print_text(request: Request, first: bool) -> None:
    text = f"{request.prompt}{request.text}"
    if not first:
        print()
    if sys.stderr.isatty():  # in a log, the progress line has the seed
        print(f"seed {request.params.seed}", file=sys.stderr)
    print(_terminal.printable(text) if sys.stdout.isatty() else text, flush=True)


def _compare(recorded: list[list[int] | None], requests: list[Request]) -> int:
    same = different = 0
    for number, (before, request) in enumerate(zip(recorded, requests, strict=True), 1):
        if before == request.tokens:
            same += 1
        elif before is not None:
            different += 1
            pairs = itertools.zip_longest(before, request.tokens or ())
            step = next(step for step, (old, new) in enumerate(pairs, 1) if old != new)
            print(f"Prompt {number} differs from the record at new token {step}.", file=sys.stderr)
    if different:
        print("Unless the record was edited, the model's logits differ, as on other hardware.", file=sys.stderr)
    elif same:
        print(f"Same tokens as recorded, for {same} of {len(requests)} prompts.", file=sys.stderr)
    return int(different > 0)
