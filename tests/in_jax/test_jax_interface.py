"""Arguments, derivatives and the TPU's lowering. Most of these only trace, which is much faster than compiling."""

import doctest
import functools
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax_support import to_jax, to_torch
from support.rows import normal
from support.targets import REFERENCE

import rowseed.integrations.sglang_jax
import rowseed.jax
from rowseed._core.bitmasks import pack_bits
from rowseed.jax._arguments import make_batch, with_scored, word64

LOGITS, TOKENS = np.zeros((2, 40), np.float32), np.array([1, 2])


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"logits": torch.zeros(2, 40)}, TypeError, "logits must be a JAX or NumPy array, got Tensor"),
        ({"logits": np.zeros((2, 40))}, TypeError, "dtype of logits must be float32 or .*, got float64"),
        ({"logits": LOGITS[0]}, ValueError, r"logits must have shape \[B, V\], got \[40\]"),
        ({"logits": LOGITS[:, :0]}, ValueError, "vocabulary of 1 to"),
        ({"seed": 2**64}, ValueError, "seed must be in"),
        ({"seed": 1.0}, TypeError, "seed must be an integer"),
        ({"seed": jax.random.key(0)}, TypeError, "dtype of seed must be an integer type, got key"),
        ({"seed": np.zeros((2, 2), np.int32)}, TypeError, "seed, as pairs of words, must be uint32"),
        ({"offset": np.zeros((3, 2), np.uint32)}, ValueError, r"offset, as pairs of words, must have shape \[2, 2\]"),
        ({"offset": [1, 2, 3]}, ValueError, "offset must have length 2"),
        ({"temperature": -1}, ValueError, "temperature must be at least 0"),
        ({"temperature": np.ones((2, 1))}, ValueError, r"temperature must have shape \[2\] or \[\]"),
        ({"temperature": torch.ones(2)}, TypeError, "temperature must be a scalar, a list, or a JAX"),
        ({"top_k": np.ones(2)}, TypeError, "dtype of top_k must be an integer type"),
        ({"top_p": [0.5, -1]}, ValueError, r"top_p\[1\] must be at least 0"),
        ({"top_p": [jnp.ones(())] * 2}, TypeError, "top_p must be one array, got a list of them"),
        ({"filter_order": "top_p_first"}, ValueError, "filter_order must be one of"),
        ({"allowed": np.ones((2, 40))}, TypeError, "dtype of allowed must be int32 or uint32 or bool"),
        ({"allowed": np.ones((2, 2), bool)}, ValueError, r"allowed must have shape \[2, 40\]"),
        ({"allowed": np.ones((2, 1), np.int32)}, ValueError, r"allowed must have shape \[2, 2\]"),
        ({"mode": "processed"}, ValueError, "mode must be one of"),
        ({"top_n": 41}, ValueError, "top_n must be between 0 and"),
        ({"top_n": jnp.int32(1)}, TypeError, "static_argnames"),
    ],
)
def test_a_bad_argument_is_named(changes, error, cause):
    with pytest.raises(error, match=cause):
        rowseed.jax.sample_with_logprobs(**{"logits": LOGITS, "seed": 0, "offset": 0, **changes})


def test_tokens_of_the_wrong_shape_are_named():
    with pytest.raises(ValueError, match=r"tokens must have shape \[2\] or \[2, n\], got \[3\]"):
        rowseed.jax.logprobs(LOGITS, np.zeros(3, int))


def test_every_form_of_a_seed_has_its_value():
    def words(seed):
        return np.stack(word64("seed", seed, 2), 1).tolist()

    ones = 2**32 - 1
    for seed in -1, 2**64 - 1, jnp.int8(-1), np.full(2, -1), np.full(2, 2**64 - 1), jnp.full((2, 2), ones, jnp.uint32):
        assert words(seed) == [[ones, ones]] * 2
    assert words(np.full(2, ones, np.uint32)) == [[ones, 0]] * 2
    assert words([2**32 + 5, 7]) == words(np.array([[5, 1], [7, 0]], np.uint32)) == [[5, 1], [7, 0]]


def test_a_seed_that_jit_may_have_cut_is_refused():
    seeds = rowseed.derive_seed(1, torch.arange(2)).numpy()
    for cut in seeds, seeds.view(np.uint64), seeds[0]:
        with pytest.raises(TypeError, match="pack_seeds"):
            jax.jit(rowseed.jax.sample).trace(LOGITS, cut, 0)
    whole = jax.jit(lambda seed: jnp.stack(word64("seed", seed, 2), 1))
    assert np.array(whole(rowseed.jax.pack_seeds(seeds))).view("<i8").ravel().tolist() == seeds.tolist()
    assert whole(7).tolist() == [[7, 0]] * 2
    with pytest.raises(OverflowError):
        whole(2**40)


def test_a_boolean_mask_is_packed_as_in_torch():
    flags = normal(2, 3, 40) > 0
    batch = make_batch(np.zeros((2, 3, 40), np.float32), (1.0, 0, 1.0, 0.0, "joint"), flags.numpy(), positions=True)
    assert np.array(batch.allowed).view(np.int32).tolist() == pack_bits(flags).tolist()


@pytest.mark.parametrize("setting", [{"temperature": 0.5}, {"top_k": np.ones(2, int)}, {"top_p": [0.5, 1]}])
def test_a_setting_with_no_mode_is_refused(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} needs a mode"):
        rowseed.jax.logprobs(LOGITS, TOKENS, **setting)


def test_a_wide_count_or_id_does_not_wrap_into_range():
    wide = np.array([2**32 + 1, -(2**32) + 1])
    batch, ids = with_scored(make_batch(LOGITS, (1.0, wide, 1.0, 0.0, wide), None), wide)
    for column in batch.settings.top_k, batch.settings.filter_order, ids.ravel():
        assert column[0] > 2**22 and column[1] < 0


@pytest.mark.whole
def test_empty_batches():
    assert rowseed.jax.sample(LOGITS[:0], 0, 0).shape == (0,)
    for logits, tokens in (LOGITS, np.zeros((2, 0), int)), (LOGITS[:, None][:, :0], np.zeros((2, 0), int)):
        assert jax.eval_shape(rowseed.jax.logprobs, logits, tokens).shape == (2, 0)


@pytest.mark.whole
def test_the_temperature_has_torch_s_derivative():
    logits, tokens = normal(4, 40), torch.arange(4)
    logits[0, 9] = -torch.inf
    temperature = torch.tensor([0.7, 2.0, 0.0, torch.inf], requires_grad=True)
    [expected] = torch.autograd.grad(
        REFERENCE.logprobs(logits, tokens, mode="scaled", temperature=temperature).sum(), temperature
    )

    def gradient(mode):
        call = functools.partial(rowseed.jax.logprobs, to_jax(logits), to_jax(tokens), mode=mode)
        return to_torch(jax.grad(lambda t: call(temperature=t).sum())(to_jax(temperature.detach())))

    torch.testing.assert_close(gradient("scaled"), expected)
    assert expected[:2].all() and not gradient("raw").any()


def total_logprob(logits):
    return rowseed.jax.logprobs(logits, TOKENS).sum()


@pytest.mark.parametrize(
    ("transformed", "error", "cause"),
    [
        (jax.jacfwd(total_logprob), TypeError, "forward-mode"),
        (jax.hessian(total_logprob), (TypeError, NotImplementedError), "forward-mode|no second derivative"),
        (jax.grad(lambda x: jax.grad(total_logprob)(x)[0, 0]), NotImplementedError, "no second derivative"),
    ],
    ids=["forward", "hessian", "reverse twice"],
)
def test_a_derivative_that_is_not_offered_raises(transformed, error, cause):
    with pytest.raises(error, match=cause):
        jax.jit(transformed).lower(LOGITS)


def test_it_lowers_for_a_tpu_with_no_64_bit_type_no_callback_and_no_sort_of_a_row():
    vocab = 128_256

    def step(logits, seeds, offsets, allowed, settings):
        tokens = rowseed.jax.sample(logits, seeds, offsets, allowed=allowed, **settings)
        drawn = rowseed.jax.sample_with_logprobs(logits, seeds, offsets, mode="filtered", top_n=5, **settings)
        grad = jax.grad(lambda x: rowseed.jax.logprobs(x, tokens, mode="filtered", **settings).sum())(logits)
        return jax.tree.leaves(drawn), grad

    def rows(dtype, *shape):
        return jax.ShapeDtypeStruct((8, *shape), dtype)

    settings = dict.fromkeys(("temperature", "top_p", "min_p"), rows("float32")) | {"top_k": rows("int32")}
    arguments = rows("bfloat16", vocab), rows("uint32", 2), rows("int32"), rows("int32", vocab // 32), settings
    exported = jax.export.export(jax.jit(step), platforms=["tpu"])(*arguments)
    text = exported.mlir_module()
    assert exported.platforms == ("tpu",)
    assert set(re.findall(r"custom_call @([\w.]+)", text)) <= {"mhlo.topk"}
    assert not re.search(r"-> .*(?:x|<)(?:u?i|f)64>", text)
    ordered = re.findall(r"(?:top_?k|call @sort).*?tensor<([\dx]+)x[a-z]", text)
    assert ordered and max(int(shape.split("x")[-1]) for shape in ordered) == vocab // 32


@pytest.mark.whole
def test_importing_rowseed_does_not_import_jax_and_its_absence_is_named():
    program = "import sys, rowseed; assert 'jax' not in sys.modules; sys.modules['jax'] = None; import rowseed.jax"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "rowseed.jax needs JAX: pip install 'rowseed[jax]'" in done.stderr.splitlines()[-1]


def test_sglang_jax_is_never_off_by_an_oversight(monkeypatch):
    monkeypatch.delenv("ROWSEED_SAMPLER", raising=False)
    with pytest.raises(ValueError, match="set ROWSEED_SAMPLER to 1"):
        rowseed.integrations.sglang_jax.register()
    monkeypatch.setenv("ROWSEED_SAMPLER", "0")
    assert rowseed.integrations.sglang_jax.register() is False


@pytest.mark.whole
@pytest.mark.parametrize("name", ["sample", "sample_with_logprobs", "logprobs", "pack_seeds"])
def test_a_docstring(name):
    example = doctest.DocTestParser().get_doctest(
        getattr(rowseed.jax, name).__doc__, {"rowseed": rowseed}, name, None, 0
    )
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


@pytest.mark.whole
def test_the_manual_s_examples_hold_what_they_assert():
    page = (Path(__file__).parents[2] / "docs/jax.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), names)
    assert names["tokens"].min() >= 0
