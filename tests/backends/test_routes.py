"""Every fast path and fallback of the CPU and Triton kernels is reached, with the reference's result.

cuda/test_cuda_simulated.py does the same for the CUDA kernel.
"""

import dataclasses
import re

import native
import pytest
import simulator
import torch
from support.rows import normal, peaked
from support.targets import REFERENCE, Target, assert_same

from rowseed import SamplingParams, _backends

CPU = torch.device("cpu")


def run_examples(target):
    spiky, flat, ties = peaked(1, 9000), normal(1, 9000), torch.zeros(1, 9000)
    lopsided = torch.where(torch.arange(9000) % 512 < 32, flat, -50)  # most of a vector's lanes hold no likely block
    sparse = torch.where(torch.arange(9000) % 32 == 0, flat, -50)  # a block's one likely token is far below its bound
    for logits, seeds, settings in [
        (spiky, 1, {"temperature": 0}),
        (spiky, 2, {"top_k": 10, "top_p": 0.9, "min_p": 1e-3}),
        (spiky, 1, {"top_k": 10, "top_p": 0.9, "filter_order": "joint"}),
        (spiky.bfloat16(), 3, {"top_p": 0.9, "allowed": normal(1, 282).view(torch.int32).expand(3, -1)}),
        (flat, 40 if not target.simulated else 1, {}),
        (lopsided, 1, {}),
        (sparse, 40 if not target.simulated else 1, {}),
        (flat, 1, {"top_k": 40, "top_p": 0.5}),
        (flat, 2, {"top_k": 1500}),
        (flat, 1, {"top_k": 1500, "top_p": 0.5}),
        (flat.half(), 3, {"top_p": 0.001}),
        (ties[:, :8], 8, {"top_p": 0.5 + 2**-20}),
        (ties, 2, {"top_p": 1e-4}),
        (ties, 1, {"top_k": 3000, "top_p": 0.3}),
    ]:
        arguments = logits.expand(seeds, -1), range(seeds), 0
        assert_same(*(backend.sample(*arguments, **settings) for backend in (target, REFERENCE)))
    assert_same(*(backend.count_kept(spiky, top_p=0.9) for backend in (target, REFERENCE)))
    for mode, top_n, top_k in ("raw", 3, 0), ("filtered", 700, 900):
        settings = {"mode": mode, "top_n": top_n, "top_k": top_k}
        logits = torch.cat([flat, flat * torch.nan])
        assert_same(*(backend.sample_with_logprobs(logits, 1, 0, **settings) for backend in (target, REFERENCE)))


def step_examples(target):
    ties, ids = torch.zeros(1, 500), torch.arange(9).expand(4, -1)
    for logits, settings in [
        (peaked(1, 9000), {"presence_penalty": 1, "xtc_probability": 1}),
        (peaked(1, 9000), {"epsilon_cutoff": 1e-4}),
        (normal(1, 9000), {"eta_cutoff": 3e-4}),
        (normal(1, 9000), {"epsilon_cutoff": 0.02}),
        (normal(1, 9000), {"eta_cutoff": 0.5}),
        (ties, {"epsilon_cutoff": 1 / 500}),
        (normal(1, 9000), {"typical_p": 0.5}),
        (normal(1, 9000), {"dynatemp_range": 0.5}),
        (normal(1, 9000) * 1e3, {"dynatemp_range": 1}),
        (torch.cat([ties, ties[:, :1] + 0.01], 1), {"epsilon_cutoff": 1 / 500}),
    ]:
        arguments = SamplingParams(seed=0, **settings).split(4), logits.expand(4, -1), ids, ids, 0
        assert_same(*(backend.step(*arguments) for backend in (target, REFERENCE)))


@pytest.mark.parametrize("variant", _backends.CPU_VARIANTS)
def test_cpu(variant, monkeypatch):
    target, taken = Target.or_skip(f"_cpu_{variant}"), []
    backend = _backends.choose(target.name, CPU)
    for name in "run", "step":
        kernel = getattr(backend, name)
        monkeypatch.setattr(backend, name, lambda *call, kernel=kernel: taken.append(kernel(*call)))
    run_examples(target)
    step_examples(target)
    target.sample_with_logprobs(normal(1, 30_000).bfloat16(), 1, 0)
    routes = re.findall(r"(k\w+) = 1 << (\d+)", (native.CSRC / "cpu/routes.h").read_text())
    missed = [name for name, bit in routes if not any(bits >> int(bit) & 1 for bits in taken)]
    assert routes and missed == (["kWeighByTable"] if variant == "avx512" else [])


def triton_with(label, sizes):
    target = Target.or_skip("triton")
    default = target.backend
    plan = default.plan._replace(sizes=default.plan.sizes._replace(**sizes))
    return target.variant(label, dataclasses.replace(default, plan=plan))


@pytest.mark.whole
def test_triton_runs_every_statement_that_chooses_a_token():
    """With small sizes, so that short rows take each loop more than once."""
    target = triton_with("small", {"tile": 64, "span": 256, "candidates": 32, "tries": 2})
    if not target.simulated:
        pytest.skip("only the simulator shows which statements run")
    with simulator.watch() as launches:
        run_examples(target)
    compiled = {line for launch in launches for line in launch.kernel.lines()}
    run = {line for launch in launches for line in launch.kernel.lines(launch.hits)}
    stages = {f"{name}.py" for name in ("scan", "candidates", "totals", "cut", "select", "race", "draw")}
    assert stages <= {file for file, _ in run}
    assert sorted(line for line in compiled - run if line[0] in stages) == []


def test_triton_on_a_model_s_vocabulary():
    logits = torch.cat([peaked(1, 140_000), normal(1, 140_000) * 3]).bfloat16()
    settings = {"top_k": [50, 0], "top_p": 0.9, "top_n": 2}
    targets = Target.or_skip("triton"), REFERENCE
    assert_same(*(backend.sample_with_logprobs(logits, 1, 0, **settings) for backend in targets))
