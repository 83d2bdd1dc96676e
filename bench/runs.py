"""How the memory and time of `rowseed diff` and `rowseed audit` grow with a run."""

import contextlib
import functools
import io
import itertools
import tempfile
import time
from pathlib import Path

import msgspec
import torch

from rowseed import SamplingParams
from rowseed._runs.samples import Sample

from . import memory
from .report import at_most
from .session import Session
from .workloads import Unavailable

_SIZES = {"diff": (10_000, 100_000), "audit": (2_000, 20_000)}
_LIMITS = {"diff": 200, "audit": 50}  # MB
_VOCAB, _PROMPT, _LENGTH, _DISTINCT = 512, 32, 64, 8


def runs(session: Session) -> None:
    session.begin(
        "runs",
        f"The rise in a new process's peak resident memory, for samples of {_LENGTH} tokens after {_PROMPT}. "
        f"In diff --json every pair differs. The audit's model is a random one with {_VOCAB} tokens.",
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        samples = _honest_samples(folder)
        for command, sizes in _SIZES.items():
            for size in (2, 20) if session.rehearsal else sizes:
                session.progress(f"{command} of {size:,} samples")
                measure = functools.partial(_measure, *(_command(command, folder, samples, n) for n in (1, size)))
                peak, seconds = measure() if session.rehearsal else memory.in_a_new_process(measure)
                megabytes = at_most(peak / 1e6, _LIMITS[command])
                session.add({"setting": command, "samples": size}, {"peak, MB": megabytes, "CPU seconds": seconds})


def _honest_samples(folder: Path) -> list[Sample]:
    """Of a model that is saved in that folder."""
    try:
        import tokenizers
        import transformers

        from rowseed._runs.drawing import draw
        from rowseed._runs.model import Model
    except ImportError as error:
        raise Unavailable(f"it needs the transformers extra: {error}") from None
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(_VOCAB)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = {"vocab_size": _VOCAB, "n_embd": 16, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.logging.disable_progress_bar()
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    model = Model(str(folder), None, None, torch.device("cpu"))
    model.leave_settings_to_params()
    shared = {"prompt_tokens": list(range(_PROMPT)), "max_new_tokens": _LENGTH, **msgspec.structs.asdict(model.source)}
    params = SamplingParams(seed=1, top_p=0.9).split(_DISTINCT)
    return draw(model, [Sample(id=0, tokens=[], params=own, **shared) for own in params])


def _command(name: str, folder: Path, samples: list[Sample], size: int) -> list[str]:
    """It writes the runs that the command reads. The second one's samples are shifted by one id."""
    paths = [folder / f"{size}-{side}.jsonl" for side in ("ab" if name == "diff" else "a")]
    for shift, path in enumerate(paths):
        with path.open("wb") as file:
            for number, sample in zip(range(size), itertools.cycle(samples[shift:] + samples[:shift])):
                file.write(msgspec.structs.replace(sample, id=f"prompt-{number}").to_line())
    return [name, *map(str, paths), "--json", *(["--device", "cpu"] if name == "audit" else [])]


def _measure(warm_up: list[str], command: list[str]) -> tuple[int, float]:
    from rowseed._cli import main

    def run(arguments: list[str]) -> None:
        errors = io.StringIO()
        with tempfile.TemporaryFile("w") as out, contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
            if main(arguments) != (arguments[0] == "diff"):
                raise RuntimeError(f"{arguments[0]} ended otherwise than it should: {errors.getvalue()}")

    run(warm_up)  # imports the code
    start = time.process_time()
    return memory.peak_rise(lambda: run(command)), time.process_time() - start
