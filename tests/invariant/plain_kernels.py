"""The arithmetic of csrc/invariant in NumPy, one output's operations after another, with no tiles."""

import math

import numpy as np
import torch

F32, F64 = np.float32, np.float64
NORMAL_FIT = [-0.007557265611314, 0.03743557092264, -0.055293724178, -0.007095246523886, 0.0682538747461]
NORMAL_FIT += [-0.04661371102148, 0.08668269850842, 0.04648139230174, 0.08536783008351, 0.09280578940723]
NORMAL_FIT += [0.0997998140159, 0.09973297728888]


def wide(tensor):
    return tensor.detach().double().numpy()


def rounded(values, like):
    return torch.from_numpy(np.asarray(values).astype(F32)).to(like.dtype)


def fused(a, b, c):
    """float32's a * b + c. The float64 sum is rounded to odd, so that rounding it again is as good as rounding once."""
    product, c = a.astype(F64) * b, c.astype(F64)
    total = product + c
    lost = (product - (total - (total - product))) + (c - (total - product))
    inexact_and_even = (lost != 0) & np.isfinite(total) & (total.view(np.int64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(F32)


def linear(x, weight, bias=None):
    padding = [(0, 0), (0, -x.shape[-1] % 16)]
    rows, weights = np.pad(wide(x).reshape(x.shape[:-1].numel(), x.shape[-1]), padding), np.pad(wide(weight), padding)
    y = np.zeros((len(rows), len(weights)), F32) + (F32(0) if bias is None else wide(bias).astype(F32))
    for block in range(0, rows.shape[1], 768):
        sums = np.zeros((*y.shape, 16), F32)
        for k in range(block, min(block + 768, rows.shape[1]), 16):
            sums = fused(rows[:, None, k : k + 16], weights[:, k : k + 16], sums)
        for half in 8, 4, 2, 1:
            sums = sums[..., :half] + sums[..., half:]
        y = y + sums[..., 0]
    return rounded(y, x).view(*x.shape[:-1], len(weight))


def exponential(x, less=0):
    x = np.clip(x, -700, 700)
    turns = np.rint(x * 1.4426950408889634)
    rest, power = x - turns * 0.6931471805599453, np.ldexp(1.0, np.nan_to_num(turns).astype(int))
    return power * (rest * np.polyval([1 / math.factorial(n) for n in range(8, 0, -1)], rest)) + (power - less)


def tanh(x):
    grown = exponential(2 * x, 1)
    return grown / (grown + 2)


def sine(x, shift):
    whole = np.rint(x * 0.3183098861837907 + shift) + 0.0
    rest = x
    for part in "0x1.921fb5p1", "0x1.110b46p-25", "0x1.1a62633145c07p-53":
        rest = rest - (whole - shift) * float.fromhex(part)
    value = rest * np.polyval([(-1) ** n / math.factorial(2 * n + 1) for n in range(7, -1, -1)], rest * rest)
    return np.where(abs(x) <= 2**27, np.where(whole % 2, -value, value), np.nan)


def gelu(x):
    t = 4 / (4 + abs(x))
    tail = exponential(-0.5 * x * x) * t * np.polyval(NORMAL_FIT, t)
    return x * np.where(x < 0, tail, 1 - tail)


ELEMENTWISE = {
    "sin": lambda x: sine(x, 0),
    "cos": lambda x: sine(x, 0.5),
    "tanh": tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + exponential(-x)),
    "silu": lambda x: x / (1 + exponential(-x)),
    "gelu": gelu,
    "gelu_tanh": lambda x: x / (1 + exponential(-1.5957691216057308 * (x + 0.044715 * x * x * x))),
}


def elementwise(name, x):
    with np.errstate(all="ignore"):
        return rounded(ELEMENTWISE[name](wide(x)), x)


def in_order(terms):
    total = 0.0
    for term in terms:
        total = total + term
    return total


def mean_of(values):
    by_column = np.moveaxis(values, -1, 0)
    return (in_order(in_order(by_column[lane::8]) for lane in range(8)) / len(by_column))[..., None]


def mean(x):
    return rounded(mean_of(wide(x)), x)


def norm(x, weight, bias, epsilon, centred):
    values = wide(x) - (mean_of(wide(x)) if centred else 0)
    values = values * (1 / np.sqrt(mean_of(values * values) + epsilon))
    return rounded(values * (1 if weight is None else wide(weight)) + (0 if bias is None else wide(bias)), x)


def attention(query, key, value, sees, scale, softcap):
    requests, heads, positions, depth = query.shape
    queries = wide(query)
    keys, values = (np.repeat(wide(it), heads // it.shape[1], 1) for it in (key, value))
    out = np.zeros((requests, positions, heads, value.shape[-1]), F32)
    for request, position in np.ndindex(requests, positions):
        if not (seen := sees[request, 0, position].numpy()).any():
            continue
        own_keys, own_values = keys[request][:, seen], values[request][:, seen]
        scores = np.zeros(own_keys.shape[:2], F32)
        for d in range(depth):
            scores = fused(own_keys[..., d], queries[request, :, position, d, None], scores)
        scores = scores * F32(scale)
        if softcap:
            scores = (tanh(scores.astype(F64) / softcap) * softcap).astype(F32)
        exponents = (scores - scores.max(1, keepdims=True)).astype(F64)
        weights = np.where(exponents < -64, 0, exponential(exponents)).astype(F32)
        sums = np.zeros(out.shape[2:], F32)
        for n in range(weights.shape[1]):
            sums = fused(own_values[:, n], weights[:, n, None], sums)
        out[request, position] = (sums + F32(0)) * (1 / in_order(weights.T.astype(F64)))[:, None]
    return rounded(out, query)
