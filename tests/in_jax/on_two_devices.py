"""Run by test_jax_programs.py, since the number of devices is fixed when JAX starts. Each argument names a check."""

import re
import sys

import jax
import numpy as np
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 2)
CONFIGURED = dict(jax.config.values)

import rowseed.jax  # noqa: E402 (it must not change those)

LOGITS = torch.randn(4, 3001, generator=torch.Generator().manual_seed(0))
SEEDS, SETTINGS = [1, 2, 3, 4], {"top_k": [0, 5, 500, 0], "top_p": [0.5, 0.9, 0.9, 1.0]}
EXPECTED = rowseed.sample(LOGITS, SEEDS, 7, backend="torch", **SETTINGS).tolist()
ARRAYS = LOGITS.numpy(), rowseed.jax.pack_seeds(SEEDS), {name: np.array(column) for name, column in SETTINGS.items()}
ROWS = PartitionSpec("rows")


def draw(logits, seeds, settings):
    return rowseed.jax.sample(logits, seeds, 7, **settings)


def gradient(logits, seeds, settings):
    """Through `sample_with_logprobs`."""
    return jax.grad(lambda x: rowseed.jax.sample_with_logprobs(x, seeds, 7, **settings).logprobs.sum())(logits)


def mesh_of(kind):
    return jax.make_mesh((2,), ("rows",), axis_types=(kind,))


def check_sharded(function, mesh, *, seeds=ROWS):
    """The tokens stay where their logits are. Returns the compiled program."""
    specs = ROWS, seeds, ROWS
    arrays = [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in zip(ARRAYS, specs, strict=True)]
    compiled = jax.jit(function).lower(*arrays).compile()
    tokens = compiled(*arrays)
    assert tokens.tolist() == EXPECTED and tokens.sharding.shard_shape((4,)) == (2,)
    return compiled.as_text()


def automatic():
    """XLA's CPU device gathers what `top_k` is given, but that is never a row of logits."""
    gathered = re.findall(r"\[4,([\d,]+)\]\S* all-gather\(", check_sharded(draw, mesh_of(AxisType.Auto)))
    assert all(np.prod(list(map(int, shape.split(",")))) <= 2048 for shape in gathered), gathered


def explicit():
    assert " all-" not in check_sharded(draw, mesh_of(AxisType.Explicit), seeds=PartitionSpec())


def manual():
    mesh = mesh_of(AxisType.Auto)
    assert " all-" not in check_sharded(jax.shard_map(draw, mesh=mesh, in_specs=ROWS, out_specs=ROWS), mesh)


def mapped():
    """A rare stage is still a branch, which the rows that do not need it can skip."""
    pairs = jax.tree.map(lambda array: array.reshape(2, 2, *array.shape[1:]), ARRAYS)
    lowered = jax.jit(jax.vmap(draw)).lower(*pairs)
    assert lowered.compile()(*pairs).ravel().tolist() == EXPECTED
    assert (
        lowered.as_text().count("stablehlo.case") == jax.jit(draw).lower(*ARRAYS).as_text().count("stablehlo.case") > 0
    )


def gradients():
    leaf = LOGITS.clone().requires_grad_()
    [expected] = torch.autograd.grad(rowseed.logprobs(leaf, torch.tensor(EXPECTED)).sum(), leaf)
    mesh = mesh_of(AxisType.Explicit)
    arrays = jax.device_put(ARRAYS, NamedSharding(mesh, ROWS))
    for function in gradient, jax.shard_map(gradient, mesh=mesh, in_specs=ROWS, out_specs=ROWS):
        with jax.set_mesh(mesh):
            assert np.array_equal(jax.jit(function)(*arrays), expected)


def unconfigured():
    """After the import and the checks so far. JAX's modules add settings of their own as they are imported."""
    assert CONFIGURED.items() <= jax.config.values.items()


def in_64_bit_mode():
    jax.config.update("jax_enable_x64", True)
    seeds = np.array([-1, 2**40, 3, -(2**62)])
    tokens = jax.jit(draw)(ARRAYS[0], seeds, ARRAYS[2])
    assert (
        tokens.dtype == np.int32 and tokens.tolist() == rowseed.sample(LOGITS, seeds.tolist(), 7, **SETTINGS).tolist()
    )
    assert jax.eval_shape(gradient, *ARRAYS).dtype == np.float32


for name in sys.argv[1:]:
    globals()[name]()
    print(name)
