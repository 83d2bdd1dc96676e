"""The stream in JAX: the tokens and log-probabilities of `rowseed.sample`, from JAX arrays. See docs/jax.md."""

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"rowseed.jax needs JAX: pip install 'rowseed[jax]' ({error})", name=error.name) from None

from ._api import SampleResult, logprobs, pack_seeds, sample, sample_with_logprobs

__all__ = ["SampleResult", "logprobs", "pack_seeds", "sample", "sample_with_logprobs"]
