"""What a sample's logits depend on, beside its tokens. Runs and records keep it, and `diff` compares it.

To record one more thing, add a field above `versions`, and set it in `Model`. A flag of the same name then follows it
on `--resume` and `--replay`. In a run from before that field, it is None, which stands for "not known".
"""

from typing import Annotated, Any

import msgspec


class Source(msgspec.Struct, kw_only=True):
    model: str | None = None
    revision: str | None = None  # the Hub's commit
    digest: str | None = None  # of a folder's weights and config
    server: str | None = None  # its kind, such as "vllm". Its address may change, and is no part of a run.
    dtype: str | None = None
    device: str | None = None
    # The version of the batch-invariant arithmetic. With it, the next two are None, since they cannot matter.
    batch_invariant: Annotated[int, msgspec.Meta(ge=1)] | None = None
    batch_size: Annotated[int, msgspec.Meta(ge=1)] | None = None
    processor: str | None = None  # the GPU's name, or the CPU's instruction set and number of threads
    versions: dict[str, str] | None = None


SOURCE_FIELDS: tuple[str, ...] = Source.__struct_fields__
WEIGHTS = "model", "revision", "digest"
# These often change without changing a token, so it takes a trial to tell.
_OFTEN_HARMLESS = "processor", "versions"
# For these, None is a known value: a model in this process, with transformers' own arithmetic.
_ALWAYS_KNOWN = "server", "batch_invariant"


def fields_of(source: Source) -> dict[str, Any]:
    return {name: getattr(source, name) for name in SOURCE_FIELDS}


def differing(a: Source, b: Source) -> list[str]:
    """The fields that are known to differ."""
    pairs = {name: (getattr(a, name), getattr(b, name)) for name in SOURCE_FIELDS}
    if a.digest is not None and a.digest == b.digest:  # a folder that was copied or moved
        del pairs["model"]
    return [name for name, (x, y) in pairs.items() if x != y and (name in _ALWAYS_KNOWN or None not in (x, y))]


def conflicts(a: Source, b: Source) -> list[str]:
    """The fields that keep the two out of one run."""
    return [name for name in differing(a, b) if name not in _OFTEN_HARMLESS]
