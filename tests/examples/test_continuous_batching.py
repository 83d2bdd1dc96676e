"""examples/continuous_batching.py"""

import functools
import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rowseed import SamplingBatch, SamplingParams

PATH = str(Path(__file__).parents[2] / "examples" / "continuous_batching.py")
example = SimpleNamespace(**runpy.run_path(PATH))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@functools.cache
def each_alone():
    model, outputs = example.Engine(1, 1, "cpu").model, []
    for request in example.make_requests():
        output, batch = [], SamplingBatch([request.params], "cpu")
        while len(output) < example.MAX_OUTPUT and example.END not in output:
            so_far, histories = (
                request.prompt + output,
                (torch.tensor([ids]).long() for ids in (request.prompt, output)),
            )
            output.append(batch.step(model[so_far[-1], None], *histories, len(so_far)).item())
        outputs.append(output)
    return outputs


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("slots", "rows"), [(6, 4), (3, 8)])
def test_any_schedule_gives_the_tokens_of_each_request_alone(slots, rows, device):
    engine = example.Engine(slots, rows, device)
    assert engine.serve(example.make_requests(), random.Random(slots)) == each_alone()
    assert engine.preemptions > 0
    assert len(set(map(len, each_alone()))) > 1


def test_a_request_with_no_token_fails_alone():
    hopeless = example.Request([1], SamplingParams(logit_bias=dict.fromkeys(range(example.VOCAB), -torch.inf)))
    engine = example.Engine(2, 2, "cpu")
    engine.batch = type(engine.batch)(engine.batch, "cpu", max_logit_bias=example.VOCAB)
    healthy = example.make_requests()[0]
    assert engine.serve([healthy, hopeless], random.Random(0)) == [each_alone()[0], []]
    assert (healthy.failed, hopeless.failed) == (False, True)


def test_a_step_reads_no_value_on_the_host():
    called = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.append(func)
            return func(*args, **(kwargs or {}))

    engine = example.Engine(4, 4, "cpu")
    engine.batch[0] = example.SamplingParams(presence_penalty=1, typical_p=0.5, dry_multiplier=1)
    with Recorder():
        engine.forward()
    assert [op.name() for op in called if op.namespace == "rowseed"] == ["rowseed::step"]
    assert not [op for op in called if torch.Tag.data_dependent_output in op.tags]


def test_the_script_runs(capsys):
    runpy.run_path(PATH, run_name="__main__")
    assert capsys.readouterr().out.endswith("alone: True\n")
