"""Each build of each kernel has the bits of its plain reference, and those are near the true values."""

import math

import plain_kernels as plain
import pytest
import torch
from tiny_models import same_bits
from torch.nn import functional

from rowseed._invariant import kernels

DTYPES = torch.float32, torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_all_give(expected, builds, name, *arguments):
    for build in builds:
        assert same_bits(getattr(build, name)(*arguments), expected), build.__name__


# Around each limit of the tiles: 4 rows, 16 rows, 128 rows, 3 and 6 columns, 16 terms and 768 terms.
LINEAR_SIZES = [
    (1, 1, 1),
    (1, 13, 48),
    (2, 6, 16),
    (3, 7, 17),
    (5, 12, 768),
    (16, 7, 800),
    (17, 13, 1541),
    (131, 5, 33),
]
LINEAR_SIZES += [(2, 12, 1552), (0, 3, 4), (3, 0, 4), (3, 4, 0)]


@each_dtype
def test_linear(builds, dtype):
    for rows, columns, depth in LINEAR_SIZES:
        x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, depth), (columns, depth), (columns,)))
        for own in bias, None:
            assert_all_give(plain.linear(x, weight, own), builds, "linear", x, weight, own)
        true = functional.linear(x.double(), weight.double(), bias.double())
        torch.testing.assert_close(
            plain.linear(x, weight, bias), true.to(dtype), atol=2e-5, rtol=torch.finfo(dtype).eps
        )


@each_dtype
def test_linear_reads_any_layout(builds, dtype):
    x, weight, bias = torch.randn(3, 5, 2, 64).to(dtype), torch.randn(33, 26).to(dtype), torch.randn(26).to(dtype)
    for own_x in x[..., ::2].permute(2, 0, 1, 3), x[0, 0, 0, 1:33], x[:1, 0, 0, :32].expand(20, 32):
        for own_weight in weight[1:].T[::2], weight.flatten()[1 : 1 + 13 * 32].view(13, 32):
            assert_all_give(plain.linear(own_x, own_weight, bias[::2]), builds, "linear", own_x, own_weight, bias[::2])


@each_dtype
def test_linear_with_a_transposed_weight(builds, dtype):
    for rows, columns, depth in (1, 48, 16), (5, 101, 37), (18, 50, 790):
        x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, depth), (depth, columns), (columns,)))
        assert_all_give(plain.linear(x, weight.T, bias), builds, "linear", x, weight.T, bias)


@each_dtype
def test_torch_s_own_arithmetic_is_the_same_in_a_vector_and_alone(dtype):
    """The mode leaves these to torch, which has other code for a vector's tail and for an operand of one value."""
    a, b = (torch.randn(2, 131) * 3).to(dtype)
    for operation in torch.add, torch.sub, torch.mul, torch.div:
        for other in b, b.float(), b[:1].expand(131):
            alone = [operation(a[n : n + 1], other[n : n + 1]) for n in range(131)]
            assert same_bits(operation(a, other), torch.cat(alone))
        for other in 0.7978845608, 30.0, torch.tensor(1.1):
            assert same_bits(operation(a, other), torch.cat([operation(it, other) for it in a.split(1)]))
            assert same_bits(operation(other, a), torch.cat([operation(other, it) for it in a.split(1)]))


def test_a_value_that_is_not_finite_stays_in_its_row_and_column(builds):
    x, weight = torch.randn(20, 21), torch.randn(8, 21)
    x[3, 20], weight[5, 0] = math.nan, math.inf
    for build in builds:
        assert (~build.linear(x, weight, None).isfinite()).sum() == 20 + 8 - 1


def true_gelu_tanh(x):
    return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


# torch's own gelu loses its tail, where 1 + erf is 0.
TRUE = {"gelu": lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2, "gelu_tanh": true_gelu_tanh, "silu": functional.silu}


@pytest.mark.parametrize("name", plain.ELEMENTWISE)
def test_elementwise(builds, name):
    any_bits = torch.randint(-(2**31), 2**31, (20_001,), dtype=torch.int32).view(torch.float32)
    x = torch.cat([any_bits, torch.randn(20_000) * 5, torch.rand(5000) * 1e6, torch.arange(2000) * math.pi / 2])
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    for values in x, x[:6000].view(20, 300).T, x[7], every_half.view(torch.bfloat16), every_half.view(torch.float16):
        assert_all_give(plain.elementwise(name, values), builds, name, values)

    x = x[(x.abs() <= 2**27) & ((x > 0) | (name != "rsqrt"))]
    true = (TRUE.get(name) or getattr(torch, name))(x.double())
    ulp = torch.ldexp(torch.ones_like(true), true.frexp().exponent.clamp(min=-125) - 24)
    assert ((plain.elementwise(name, x) - true).abs() / ulp).max() < 0.52


@each_dtype
@pytest.mark.parametrize("width", [1, 7, 40, 577])
def test_norms_and_the_mean(builds, dtype, width):
    x, weight, bias = (torch.randn(3, 2, width) + 3).to(dtype), torch.randn(width).to(dtype), torch.randn(width)
    assert_all_give(plain.mean(x), builds, "mean", x)
    torch.testing.assert_close(plain.mean(x), x.double().mean(-1, keepdim=True).to(dtype))
    for own in (weight, bias, 1e-5, True), (None, None, 1e-5, True), (weight, None, 1e-6, False):
        assert_all_give(plain.norm(x, *own), builds, "norm", x, *own)
        true = kernels._stock_norm(*(it.double() if torch.is_tensor(it) else it for it in (x, *own)))
        torch.testing.assert_close(plain.norm(x, *own), true.to(dtype))


def attention_inputs(heads, groups, positions, length, depth, dtype=torch.float32):
    """The first request's mask is causal, with padding. The second's is random."""
    query = torch.randn(2, positions, heads, depth).to(dtype).transpose(1, 2)
    key, value = torch.randn(2, groups, length, depth).to(dtype), torch.randn(2, groups, length, depth + 3).to(dtype)
    sees = torch.rand(2, 1, positions, length) < 0.5
    sees[0, 0] = torch.ones(positions, length).tril(length - positions) * (torch.arange(length) >= 2)
    return query, key, value, sees


@each_dtype
@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_attention(builds, dtype, softcap):
    for sizes in (1, 1, 1, 1, 1), (6, 2, 1, 70, 16), (3, 1, 13, 13, 10), (2, 2, 35, 41, 5), (40, 1, 2, 9, 3):
        inputs = attention_inputs(*sizes, dtype)
        for scale in 0.375, 40.0:  # the second has weights that are negligible
            expected = plain.attention(*inputs, scale, softcap)
            assert_all_give(expected, builds, "attention", *inputs, scale, softcap)
            true = kernels._stock_attention(*(it.double() for it in inputs[:3]), inputs[3], scale, softcap)
            torch.testing.assert_close(expected, true.to(dtype), atol=1e-5 * scale, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_key_that_a_query_does_not_see_cannot_reach_it(builds, poison):
    query, key, value, sees = attention_inputs(2, 1, 20, 20, 8)
    clean = builds[0].attention(query, key, value, sees, 0.5, 0.0)
    key[:, :, 1], value[:, :, 9] = poison, poison
    blind = ~sees[:, 0, :, 1] & ~sees[:, 0, :, 9]
    for build in builds:
        out = build.attention(query, key, value, sees, 0.5, 0.0)
        assert blind.any() and same_bits(out[blind], clean[blind]) and not out[sees[:, 0, :, 9]].isfinite().any()


def test_threads_change_nothing(builds, set_threads):
    x, weight = torch.randn(150, 800), torch.randn(400, 800)
    calls = [("linear", x, weight, None), ("linear", x[:2], weight, None), ("silu", x), ("mean", weight)]
    calls += [("norm", x, None, None, 1e-5, True), ("attention", *attention_inputs(4, 2, 100, 200, 32), 0.2, 0.0)]
    set_threads(1)
    alone = [getattr(builds[0], name)(*arguments) for name, *arguments in calls]
    set_threads(3)
    for expected, call in zip(alone, calls, strict=True):
        assert_all_give(expected, builds, *call)


def test_what_a_kernel_cannot_read_is_refused():
    native, x, inputs = kernels.native(), torch.ones(2, 4), attention_inputs(2, 1, 3, 3, 4)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for words, call in [
        (r"weight of \[N, K\]", lambda: native.linear(x, x.T, None)),
        ("dtype of their weight", lambda: native.linear(x, x.half(), None)),
        ("for each feature", lambda: native.linear(x, x, x[0])),
        ("for each feature", lambda: native.norm(x, x[:, 0], None, 1e-5, True)),
        ("float32, bfloat16 or float16", lambda: native.silu(x.double())),
        ("on the CPU", lambda: native.silu(x.to("meta"))),
        ("no subclass", lambda: native.silu(x.as_subclass(type("Quantised", (torch.Tensor,), {})))),
        ("freed", lambda: native.silu(freed)),
        ("four dimensions", lambda: native.silu(x[None, None, None])),
        ("a mask of", lambda: native.attention(*inputs[:3], inputs[3][..., :2], 1.0, 0.0)),
        ("boolean", lambda: native.attention(*inputs[:3], inputs[3].float(), 1.0, 0.0)),
        ("keys and values of", lambda: native.attention(inputs[0][..., :3], *inputs[1:], 1.0, 0.0)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_a_build_with_a_wrong_bit_is_left_out(builds, monkeypatch):
    if len(builds) < 2:
        pytest.skip("this processor runs one build")
    assert kernels.native.__wrapped__() is builds[0]
    mean = builds[0].mean
    monkeypatch.setattr(builds[0], "mean", lambda x: mean(x).nextafter(torch.tensor(9, dtype=x.dtype)))
    with pytest.warns(UserWarning, match="gives wrong bits"):
        assert kernels.native.__wrapped__() is builds[1]
