"""From the flags of `rowseed generate` to its prompts, and to the samples that it has to draw for them."""

import argparse
import dataclasses
import secrets
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rowseed import SamplingParams, _terminal, derive_seed
from rowseed._requests.loaders import BREAKERS, breaker_ids
from rowseed._runs import inputs
from rowseed._runs.prompts import Prompt, prompts_in
from rowseed._runs.record import Record
from rowseed._runs.samples import Sample
from rowseed._runs.settings import params_for
from rowseed._runs.source import fields_of
from rowseed._runs.texts import ids_of

from . import flags

if TYPE_CHECKING:
    from rowseed._runs.model import Model

_MAX_SAMPLES = 1_000_000


def read(name: str) -> bytes:
    return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()


def prompts_of(arguments: argparse.Namespace, record: Record | None) -> list[Prompt]:
    file = "the input" if arguments.input == "-" else arguments.input
    entries: Iterable[tuple[str, dict[str, Any]]]
    if record is not None:
        listed = ({**(request.options or {}), "prompt": request.prompt, "id": None} for request in record.requests)
        entries = ((f"request {n}", entry) for n, entry in enumerate(listed, 1))
    elif file is not None:
        entries = inputs.entries(read(arguments.input), file, arguments.input_format)
    else:
        entries = ((f"prompt {n}", {"prompt": text}) for n, text in enumerate(arguments.prompts, 1))
    if not (prompts := prompts_in(entries, arguments.chat)):
        raise ValueError(f"{file} has no prompts")
    if (count := (arguments.n or 1) * len(prompts)) > _MAX_SAMPLES:
        raise ValueError(f"a run has at most {_MAX_SAMPLES:,} samples, and this would have {count:,}")
    given = flags.settings(arguments)
    for name, values in given.items():
        if len(values) not in (1, len(prompts)):
            raise ValueError(f"{flags.flag(name)} is given {len(values)} times: give it once, or once for each prompt")
    for own in flags_by_prompt(arguments):  # a bad value is refused before the model loads
        SamplingParams(**own, end_tokens=[0])
    return prompts


def flags_by_prompt(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """The settings that are given: one entry if all prompts have the same, and else one for each."""
    given = flags.settings(arguments)
    return [_row(given, row) for row in range(max(map(len, given.values()), default=1))]


def _row(given: dict[str, list[Any]], row: int) -> dict[str, Any]:
    return {name: values[row % len(values)] for name, values in given.items()}


def how_made(arguments: argparse.Namespace, model: "Model") -> dict[str, Any]:
    """The fields that a record has, and each sample too."""
    limits = {name: getattr(arguments, name) for name in ("max_new_tokens", "stop", "end_tokens", "date")}
    return limits | fields_of(model.source)


def samples_of(
    arguments: argparse.Namespace, prompts: list[Prompt], model: "Model", record: Record | None
) -> list[Sample]:
    """Each has all but its tokens."""
    given, count, samples = {"seed": [secrets.randbits(63)], **flags.settings(arguments)}, arguments.n or 1, []
    # A run derives even the seed of a lone sample, since --resume can add others to it.
    has_own_seed = len(given["seed"]) == count * len(prompts) and (len(prompts) > 1 or arguments.out is None)
    shared = how_made(arguments, model)
    stated, breakers = {} if arguments.no_model_defaults else model.settings, tuple[int, ...]()
    for row, prompt in enumerate(prompts):
        ids = ids_of(model.tokenizer, prompt, arguments.date)
        model.context.check(prompt.place, len(ids), arguments.max_new_tokens)
        if record is not None:
            params = record.requests[row].params
        elif (params := params_for(stated, _row(given, row), arguments.end_tokens, len(ids))).dry_multiplier:
            breakers = breakers or tuple(breaker_ids(arguments.dry_breaker or BREAKERS, model.tokenizer))  # it is slow
            params = dataclasses.replace(params, dry_breakers=breakers)
        if row == 0:
            _describe(params, count)
        for number in range(count):
            sample = Sample(id=prompt.id, sample=number, tokens=[], prompt_tokens=ids, params=params, **shared)
            if record is None and not has_own_seed:  # vLLM and SGLang take 63 bits as they are
                sample = sample.with_settings(seed=derive_seed(params.seed, prompt.id, number) % (1 << 63))
                sample.run_seed = str(params.seed)
            samples.append(sample)
    return samples


def _describe(params: SamplingParams, count: int) -> None:
    off = vars(SamplingParams()) | {"seed": None, "temperature": None}
    on = [f"{name} {value}"[:80] for name, value in vars(params).items() if value != off[name]]
    _terminal.tell(f"Drawing with {', '.join(on)}.")
    if params.temperature == 0 and count > 1:
        _terminal.tell("The draws are greedy, so a prompt's samples will be equal.")
