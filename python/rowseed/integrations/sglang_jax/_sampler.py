"""Carries each request's seed to the device, and draws there with `rowseed.jax.sample`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from sgl_jax.srt.layers.sampler import Sampler

from rowseed import NO_TOKEN
from rowseed.integrations._hooks import Hooks, filter_order
from rowseed.jax import sample

_ORDER = filter_order("joint")  # its own, anywhere but on a TPU
_BATCHES, _RUNNER = "sgl_jax.srt.sampling.sampling_batch_info", "sgl_jax.srt.model_executor.model_runner:ModelRunner"
HOOKS = Hooks({"sgl_jax.srt.layers.sampler:Sampler.apply_penalties": "self logits sampling_metadata"})


@HOOKS.around(f"{_RUNNER}.sample", "self logits_output sampling_metadata positions ...")
def _sample(unused: Any, runner: Any, output: Any, metadata: Any, positions: Any, *args: Any, **kwargs: Any) -> Any:
    return _draw(output.next_token_logits, metadata, positions, min(runner.model_config.hf_eos_token_id or {0}))


@HOOKS.around(f"{_BATCHES}:SamplingBatchInfo.from_schedule_batch", "batch ...")
def _with_seeds(make: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    """The engine filters and merges this column with the others."""
    info = make(batch, *args, **kwargs)
    info.sampling_seeds = np.array([request.sampling_params.rowseed_seed for request in batch.reqs], np.int64)
    return info


@HOOKS.around(f"{_BATCHES}:SamplingMetadata.from_model_worker_batch", "batch pad_size mesh ...")
@HOOKS.around(f"{_BATCHES}:SamplingMetadata.from_model_worker_batch_for_precompile", "batch pad_size mesh ...")
def _with_seeds_on_device(
    make: Callable[..., Any], batch: Any, pad_size: int = 0, mesh: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """As pairs of words: the engine's own upload keeps only the low ones. A batch that only compiles has no seeds."""
    metadata, given = make(batch, pad_size, mesh, *args, **kwargs), batch.sampling_info.sampling_seeds
    seeds = np.zeros(len(metadata.top_ks), "<i8")
    if given is not None:
        seeds[: len(given)] = given
    everywhere = NamedSharding(mesh, PartitionSpec()) if jax.process_count() == 1 else None  # as its other columns are
    metadata.sampling_seeds = jax.device_put(seeds.view("<u4").reshape(-1, 2), everywhere)
    return metadata


@functools.partial(jax.jit, static_argnames="end_token")
def _draw(logits: jax.Array, metadata: Any, positions: jax.Array, end_token: int) -> jax.Array:
    logits = Sampler().apply_penalties(logits.reshape(-1, logits.shape[-1]), metadata)
    # The engine spells a greedy request as temperature 1 with top-k 1.
    filters = {"top_k": metadata.top_ks, "top_p": metadata.top_ps, "min_p": metadata.min_ps, "filter_order": _ORDER}
    tokens = sample(logits, metadata.sampling_seeds, positions + 1, temperature=metadata.temperatures[:, 0], **filters)
    return jnp.where(tokens == NO_TOKEN, end_token, tokens)  # to its overlap scheduler, a negative id is a placeholder
