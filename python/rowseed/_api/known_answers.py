"""Runs the rows of stream1.json through the public functions."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rowseed._backends.known_rows import row_logits, row_settings
from rowseed._core.requests import Need
from rowseed._requests.history import History
from rowseed._requests.params import SamplingParams
from rowseed._requests.slots import plan_of

from .audit import audit_tokens
from .filtering import count_kept
from .logprobs import logprobs, logprobs_with_entropy
from .sampling import sample
from .sampling_batch import SamplingBatch


def mismatches(
    row: dict[str, Any],
    backend: Any,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    draws_only: bool = False,
) -> Iterator[str]:
    """Describes each result of one row that is not the known answer. Its logits must be exact in `dtype`.

    `draws_only` leaves out the scores of given tokens, and the steps with an edit after a filter.
    """
    logits = row_logits(row).to(device, dtype)
    draws = len(row["tokens"])
    offsets = [(row["offset"] + step) % (1 << 64) for step in range(draws)]
    tokens = sample(logits.expand(draws, -1), row["seed"], offsets, backend=backend, **row_settings(row, draws, device))
    if tokens.tolist() != row["tokens"]:
        yield f"tokens are {tokens.tolist()}, not {row['tokens']}"

    settings = row_settings(row, 1, device)
    kept = count_kept(logits, backend=backend, **settings).item()
    if kept != row["kept"]:
        yield f"{kept} tokens are kept, not {row['kept']}"

    for step in row.get("steps", ()):
        params = SamplingParams.from_json(json.dumps({"stream": 1, "seed": row["seed"], **step["params"]}))
        if draws_only and plan_of(params).work.needs & Need.LATE_EDITS:
            continue
        drawn, sizes = _step(row, params, logits, backend)
        if (drawn, sizes) != (step["tokens"], step["kept"]):
            yield f"with {step['params']}, a step draws {drawn} of {sizes}, not {step['tokens']} of {step['kept']}"
    if draws_only:
        return

    scored = torch.tensor([row["scored"]], dtype=torch.int64).to(device)
    for mode, known in row["logprobs"].items():
        got = logprobs(logits, scored, mode=mode, backend=backend, **settings)[0]
        yield from _differs(f"{mode} log-probabilities", got, known)
    for mode, known in row.get("entropy", {}).items():
        got = logprobs_with_entropy(logits, scored, mode=mode, backend=backend, **settings).entropy
        yield from _differs(f"{mode} entropies", got, [known])
    if "margins" in row:
        count = scored.shape[1]
        given = logits.expand(count, -1), scored[0], row["seed"], row["offset"]
        got = audit_tokens(*given, backend=backend, **row_settings(row, count, device)).margins
        yield from _differs("margins", got, row["margins"])


def _step(row: dict[str, Any], params: SamplingParams, logits: Tensor, backend: Any) -> tuple[list[int], list[int]]:
    """The tokens at eight offsets, and the size of the set that each is drawn from."""
    prompt, output = (torch.tensor([ids] * 8).to(logits.device) for ids in row["history"])
    offsets = [(row["offset"] + step) % (1 << 64) for step in range(8)]
    batch = SamplingBatch([params] * 8, logits.device)
    given = {"history": History(prompt, output), "backend": backend}
    tokens = batch.sample(logits.expand(8, -1), offsets, **given)
    drawn = batch.sample_with_logprobs(logits.expand(8, -1), offsets, mode="filtered", top_n=logits.shape[1], **given)
    return tokens.tolist(), (drawn.top_tokens >= 0).sum(1).tolist()


def _differs(what: str, got: Tensor, known: list[str]) -> Iterator[str]:
    found, expected = [value.hex() for value in got.tolist()], [float.fromhex(text).hex() for text in known]
    if found != expected:
        yield f"{what} are {found}, not {expected}"
