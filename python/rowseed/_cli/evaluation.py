"""`rowseed generate --out`: draws samples for many prompts, into a run."""

import argparse
import contextlib
import dataclasses
import datetime
import sys
from pathlib import Path
from typing import Any

from rowseed import SamplingParams, _terminal, derive_seed
from rowseed._requests.samplers import ON_HISTORY, SWITCHES
from rowseed._runs.lines import checked_text
from rowseed._runs.prompts import Prompt, read_prompts
from rowseed._runs.samples import Sample, differences
from rowseed._runs.writing import RunFile

from . import flags
from .flags import flag

FLAGS = "input", "n", "stop", "chat", "batch_size", "no_model_defaults", "resume"
_MAX_SAMPLES = 1_000_000
# Penalties change greedy draws too, so they are not among these.
_ASK_FOR_SAMPLING = {flag for name, own in SWITCHES.items() if name not in ON_HISTORY for flag in own}
_NOT_APPLIED = "min_length", "min_new_tokens", "stop_strings"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("runs").add_argument
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    add("--input", metavar="FILE", help='JSON Lines with "prompt" or "messages", and maybe "id"; - reads stdin')
    add("--out", type=Path, metavar="RUN", help="the file for the samples; it is never overwritten")
    add("-n", type=int, help="samples for each prompt (default: 1)")
    add("--stop", action="append", metavar="TEXT", help="ends a sample; give it for each text")
    add("--chat", **switch, help="send each plain prompt as a user's message")
    add("--batch-size", type=int, metavar="N", help="more is faster, but may change the model's logits (default: 1)")
    add("--no-model-defaults", **switch, help="leave out the settings of the model's generation config")
    add("--resume", **switch, help="add the samples that RUN lacks")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    given = {name: values[0] for name, values in flags.settings(arguments).items()}
    SamplingParams(**given)  # a bad value is refused before the model loads
    device, prompts = _terminal.choose_device(arguments.device), _prompts(arguments)
    count, length = arguments.n or 1, arguments.max_new_tokens or flags.DEFAULT_LENGTH
    if count * len(prompts) > _MAX_SAMPLES:
        raise ValueError(f"a run has at most {_MAX_SAMPLES:,} samples, and this would have {count * len(prompts):,}")

    with contextlib.closing(RunFile(arguments.out, bool(arguments.resume))) as file:
        name, revision = flags.DEFAULT_MODEL if arguments.model is None else arguments.model, None
        if file.done:
            given.setdefault("seed", int(file.done[0].run_seed or 0))
            revision = file.done[0].revision if file.done[0].model == name else None
        model = flags.load_model(name, revision, arguments.dtype, device)
        stated = model.take_settings()
        params = _params({} if arguments.no_model_defaults else stated, given)
        _describe(params, count)
        params = flags.with_breakers(params, arguments, model)
        shared = {"run_seed": str(params.seed), "max_new_tokens": length, "stop": arguments.stop or [], **model.about}
        if model.reads_the_date():  # a run that is resumed tomorrow must have the same prompts
            shared["date"] = (file.done and file.done[0].date) or datetime.date.today().isoformat()
        samples = []
        for prompt in prompts:
            ids = model.encode(prompt.place, prompt.content, length, shared.get("date"))
            for number in range(count):
                # vLLM and SGLang take 63 bits as they are.
                own = dataclasses.replace(params, seed=derive_seed(params.seed, prompt.id, number) % (1 << 63))
                samples.append(Sample(id=prompt.id, sample=number, prompt_tokens=ids, params=own, **shared))
        done = _check_done(file, samples)

        size, cut = arguments.batch_size or 1, sum(sample.finish == "length" for sample in file.done)
        with _terminal.bar("Sampling", len(samples), len(done)) as advance:
            for start in range(0, len(samples), size):
                # A batch that was written in part runs whole again, so that its logits are those of an unbroken run.
                batch = [dataclasses.replace(sample) for sample in samples[start : start + size]]
                if missing := [sample for sample in batch if sample.key not in done]:
                    model.draw(batch)
                    file.append(missing)
                    advance(len(missing))
                    cut += sum(sample.finish == "length" for sample in missing)
    limit = f"; {cut} ended at --max-new-tokens {length}" if cut else ""
    _terminal.tell(f"{arguments.out} has {len(samples)} samples, {len(samples) - len(done)} of them new{limit}.")
    return 0


def _check(arguments: argparse.Namespace) -> None:
    if arguments.json or arguments.replay is not None:
        raise ValueError(f"--out writes a run, so leave out {'--json' if arguments.json else '--replay'}")
    if str(arguments.out) == "-":
        raise ValueError("--out must be a file, so that the run can be resumed: - does not stand for stdout")
    if (arguments.input is None) == (not arguments.prompts):
        raise ValueError("--out needs either --input FILE or prompts, and not both")
    for name, values in flags.settings(arguments).items():
        if len(values) > 1:
            raise ValueError(f"{flag(name)} is given {len(values)} times, but a run takes it once")
    for name in "n", "batch_size", "max_new_tokens":
        if (value := getattr(arguments, name)) is not None and value < 1:
            raise ValueError(f"{flag(name)} must be at least 1, got {value}")
    for stop in arguments.stop or ():
        if not checked_text("--stop", stop):
            raise ValueError("--stop must not be empty")
        if "\\n" in stop:
            _terminal.tell("rowseed: warning: --stop has a backslash and an n. For a newline, write $'\\n' in bash.")


def _prompts(arguments: argparse.Namespace) -> list[Prompt]:
    if arguments.input is None:
        texts = enumerate(arguments.prompts, 1)
        prompts = [Prompt(n, checked_text(f"prompt {n}", text), f"prompt {n}") for n, text in texts]
    elif arguments.input == "-":
        prompts = read_prompts(sys.stdin.buffer.read(), "the input")
    else:
        prompts = read_prompts(Path(arguments.input).read_bytes(), arguments.input)
    if not arguments.chat:
        return prompts
    return [
        it._replace(content=[{"role": "user", "content": it.content}]) if isinstance(it.content, str) else it
        for it in prompts
    ]


def _params(stated: dict[str, Any], given: dict[str, Any]) -> SamplingParams:
    """As in vLLM, what the model does not state is off. It is greedy only if it says so, and no flag sets a sampler."""
    samples = stated.get("do_sample") is not False or bool(given.keys() & _ASK_FOR_SAMPLING)
    for name in filter(stated.get, _NOT_APPLIED):
        _terminal.tell(f"rowseed: warning: a run does not apply the {name} of the model's generation config.")
    try:
        return SamplingParams.from_generation_config({"top_k": 0, **stated, "do_sample": samples}, **given)
    except ValueError as error:
        raise ValueError(f"with the model's generation config, {error}. --no-model-defaults leaves it out") from None


def _describe(params: SamplingParams, count: int) -> None:
    off = vars(SamplingParams(seed=0))
    on = [
        f"{name} {value}"
        for name, value in vars(params).items()
        if value != off[name] or name in ("seed", "temperature")
    ]
    _terminal.tell(f"Drawing with {', '.join(it[:80] for it in on)}.")
    if params.temperature == 0 and count > 1:
        _terminal.tell("rowseed: warning: the draws are greedy, so a prompt's samples will be equal.")


def _check_done(file: RunFile, samples: list[Sample]) -> set[Any]:
    """The keys of the samples that are written, each of which must be one that this command would draw."""
    wanted = {sample.key: sample for sample in samples}
    for sample in file.done:
        if sample.key not in wanted:
            raise ValueError(f"cannot resume {file.path}: it has {sample}, which these prompts and -n do not give")
        names = "run_seed", "model", "revision", "dtype", "max_new_tokens", "stop", "prompt_tokens", "params"
        if found := differences(sample, wanted[sample.key], names):
            raise ValueError(f"cannot resume {file.path}: for {sample}, it and this command have {found[0]}")
    return {sample.key for sample in file.done}
