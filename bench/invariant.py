"""What `batch_invariant` costs, and how accurate it is, beside the stock model."""

import contextlib
import copy
import functools
import io
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from . import timing
from .report import at_least, at_most
from .session import Session, ratio
from .workloads import Unavailable

SMOL, GPT_2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_CONTEXT = 32  # tokens before a decoding step
# The requests, the new tokens of each, and the most that the time may be over stock's.
_CASES = {"decode, batch 1": (1, 1, 1.1), "decode, batch 8": (8, 1, 0.75)}
_CASES |= {"prefill of 128": (1, 128, 1.25), "prefill of 1,024": (1, 1024, 1.4)}
_SECONDS = 3  # for each case; one whose first round takes longer has that round alone
_PROMPTS = 32
_TEXT = (
    "The ferry left the harbour at six, with the tide against it and fog on the water. By the time it reached the "
    "island, the passengers had finished the coffee, and the captain had begun to explain how a lighthouse lens "
    "gathers the light of one small lamp into a beam that can be seen for twenty miles."
)


def invariant(session: Session) -> None:
    accuracy(session)
    speed(session)


def _models(session: Session, name: str, dtype: torch.dtype) -> dict[str, Any]:
    try:
        transformers = import_module("transformers")
        transformers.logging.disable_progress_bar()
        if session.rehearsal:
            stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TINY)).eval().to(dtype)
        else:
            stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except (ImportError, OSError) as error:
        raise Unavailable(f"{name} did not load: {error}") from None
    convert = import_module("rowseed.integrations.transformers").batch_invariant
    return {"stock": stock, "invariant": convert(copy.deepcopy(stock))}


def _cpu_seconds(call: Callable[[], object]) -> float:
    """Not the wall clock's, so that other programs count for little."""
    start = time.process_time()
    call()
    return time.process_time() - start


@torch.inference_mode()
def accuracy(session: Session) -> None:
    session.begin("accuracy", "The RMS error of the log-probabilities, from a float64 pass with the same weights.")
    for name in GPT_2, SMOL:
        for dtype in _DTYPES:
            session.progress(f"{name}, {dtype}")
            models, ids = _models(session, name, dtype), torch.arange(8)[None]
            if not session.rehearsal:
                ids = (
                    import_module("transformers")
                    .AutoTokenizer.from_pretrained(name)(_TEXT, return_tensors="pt")
                    .input_ids
                )
            found = {which: model(ids).logits.double().log_softmax(-1) for which, model in models.items()}
            true = models["stock"].double()(ids).logits.log_softmax(-1)
            errors = {which: float((it - true).square().mean().sqrt()) for which, it in found.items()}
            figures = {which: f"{error:.2e}" for which, error in errors.items()}
            case = {"model": name, "dtype": str(dtype).removeprefix("torch.")}
            session.add(case, {**figures, "ratio": at_most(errors["invariant"] / errors["stock"], 1)})


def _timed_pass(model: Any, requests: int, tokens: int) -> Callable[[], float]:
    ids, cache = torch.arange(requests * tokens).view(requests, tokens), {}
    if tokens == 1:
        output = model(torch.arange(_CONTEXT)[None], logits_to_keep=1)
        cache = {name: output[name] for name in output.keys() - {"logits"}}
        for it in cache.values():
            it.batch_repeat_interleave(requests)
    return functools.partial(_cpu_seconds, lambda: model(ids, logits_to_keep=1, **cache))


@torch.inference_mode()
def speed(session: Session) -> None:
    session.begin("invariant", f"A forward pass of {SMOL}, in CPU time on one thread.")
    for dtype in _DTYPES:
        models = _models(session, SMOL, dtype)
        for setting, (requests, tokens, target) in _CASES.items():
            session.progress(f"{setting}, {dtype}")
            samplers = {name: _timed_pass(model, requests, tokens) for name, model in models.items()}
            times = timing.alternate(samplers, 0 if session.rehearsal else _SECONDS, 1)
            figures = {f"{name}, ms": times[name].median / 1e3 for name in models}
            case = {"dtype": str(dtype).removeprefix("torch."), "setting": setting}
            session.add(case, {**figures, "ratio": at_most(ratio(times, "invariant", "stock"), target)}, times)


def generate(session: Session) -> None:
    """Takes one time of each, since the slower takes minutes."""
    session.begin("generate", "rowseed generate, with its loading of the model, in CPU time on one thread.")
    name, count, length = (GPT_2, 2, ["--max-new-tokens", "1"]) if session.rehearsal else (SMOL, _PROMPTS, [])
    _models(session, name, torch.bfloat16)  # so that neither pays for the imports or the download
    words, seconds = _TEXT.split(), {}
    prompts = [" ".join(words[n : n + 4 + n % 9]) for n in range(count)]
    for which, flags in ("default", []), ("--no-batch-invariant", ["--no-batch-invariant"]):
        session.progress(f"rowseed generate, {which}")
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as said:
            command = ["generate", *prompts, "--model", name, "--device", "cpu", "--seed", "1", *flags]
            command += [*length, "--out", f"{folder}/run"]
            seconds[which] = _cpu_seconds(functools.partial(_run, command, said))
    figures = {f"{which}, s": value for which, value in seconds.items()}
    speed_up = at_least(seconds["--no-batch-invariant"] / seconds["default"], 3)
    case = {"model": name, "prompts": count}
    session.add(case, {**figures, "speed-up": speed_up.value if session.rehearsal else speed_up})


def _run(command: list[str], said: io.StringIO) -> None:
    if import_module("rowseed._cli").main(command):
        raise Unavailable(said.getvalue())
