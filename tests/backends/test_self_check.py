"""`auto` checks a backend before it trusts it, and passes over one that fails. Stand-ins play a GPU's two backends."""

import types
import warnings
from unittest import mock

import pytest
import torch
from support.rows import normal
from support.targets import Target
from torch.fx.experimental.proxy_tensor import make_fx

import rowseed
from rowseed import _backends
from rowseed._backends import self_check, spot_checks
from rowseed._backends.protocol import BackendBroken, BackendUnavailable

CPU, LOGITS = torch.device("cpu"), normal(2, 70)
EXPECTED = rowseed.sample(LOGITS, 1, 0, backend="torch")


class StandIn:
    """The CPU kernel, with a record of the vocabularies that it was given, and a fault."""

    def __init__(self, operations=None):
        self.real, self.operations, self.vocabs = _backends.choose("cpu", CPU), operations, []
        self.fault = lambda outputs: None

    def __getattr__(self, name):
        return getattr(self.real, name)

    def offers(self, operation):
        return self.operations is None or operation in self.operations

    def run(self, batch, outputs):
        self.vocabs.append(batch.logits.shape[-1])
        self.real.run(batch, outputs)
        self.fault(outputs)


def forget():
    _backends._load.cache_clear()
    _backends._chosen.clear()
    _backends._passed.clear()
    _backends._spot_checked.clear()


@pytest.fixture
def gpu(monkeypatch):
    backends = types.SimpleNamespace(cuda=StandIn(("tokens", "counts")), triton=StandIn())
    monkeypatch.setitem(_backends.PREFERRED, "cpu", _backends.PREFERRED["cuda"])
    for name, backend in vars(backends).items():
        monkeypatch.setitem(_backends.LOADERS, name, lambda device, backend=backend: backend)
    forget()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "rowseed")
        yield backends
    forget()


def cannot_launch(outputs):
    raise RuntimeError("no kernel image is available")


def off_by_one(name):
    return lambda outputs: getattr(outputs, name) is None or getattr(outputs, name)[-1].add_(1)


def test_the_first_call_checks_once_and_cuda_serves_what_it_offers(gpu):
    assert torch.equal(rowseed.sample(LOGITS, 1, 0), EXPECTED)
    checks = len(gpu.cuda.vocabs) - 1
    assert checks > 0 and not gpu.triton.vocabs
    rowseed.count_kept(LOGITS)
    rowseed.kept_mask(LOGITS)
    assert gpu.cuda.vocabs[checks:] == [70, 70] and gpu.triton.vocabs.count(70) == 1 < len(gpu.triton.vocabs)


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (off_by_one("tokens"), "wrong tokens"),
        (off_by_one("counts"), "wrong counts"),
        (cannot_launch, "no kernel image"),
    ],
)
def test_a_faulty_backend_is_dropped_with_one_warning_and_the_next_serves(gpu, fault, why):
    gpu.cuda.fault = fault
    with pytest.warns(RuntimeWarning, match=f"drops its 'cuda' backend.*{why}"):
        assert torch.equal(rowseed.sample(LOGITS, 1, 0), EXPECTED)
    assert rowseed.warm_up("cpu", vocab_size=70) == "triton"
    assert 70 not in gpu.cuda.vocabs


@pytest.mark.parametrize(
    ("operation", "method"),
    [
        *((name, name) for name in ("step", "narrow", "gradient")),
        *((name, "run") for name in ("mask", "margins")),
        ("penalties", "apply_penalties"),
        ("repeats", "penalise_repeats"),
    ],
)
def test_each_other_kernel_is_checked_before_its_first_use(gpu, operation, method):
    assert _backends.resolve("auto", CPU, "scores") == "triton"
    setattr(gpu.triton, method, lambda *arguments: None)
    with pytest.warns(RuntimeWarning, match=f"drops its 'triton' backend.*its kernel for '{operation}'"):
        assert _backends.resolve("auto", CPU, operation) == "torch"


def test_a_kernel_that_writes_nothing_is_dropped(gpu):
    gpu.cuda.run = lambda batch, outputs: None
    with pytest.warns(RuntimeWarning, match="wrong tokens"):
        assert rowseed.warm_up("cpu", vocab_size=70) == "triton"


def test_torch_serves_when_both_are_dropped(gpu):
    gpu.cuda.fault, gpu.triton.fault = cannot_launch, off_by_one("scores")
    with pytest.warns(RuntimeWarning) as caught:
        assert rowseed.warm_up("cpu") == "torch"
    assert ["cannot launch" in str(caught[0].message), "wrong scores" in str(caught[1].message)] == [True, True]
    assert torch.equal(rowseed.sample(LOGITS, 1, 0), EXPECTED)


def test_a_backend_that_is_not_installed_is_passed_over_quietly(gpu, monkeypatch):
    def absent(device):
        raise BackendUnavailable("this build has no CUDA kernel")

    monkeypatch.setitem(_backends.LOADERS, "cuda", absent)
    assert rowseed.warm_up("cpu", vocab_size=70) == "triton"


@pytest.mark.parametrize("capturing", [False, True])
def test_a_backend_that_does_not_load_is_tried_once_and_dropped_with_a_warning(gpu, monkeypatch, capturing):
    load = mock.Mock(side_effect=BackendBroken("its kernel did not load: the driver is too old"))
    monkeypatch.setitem(_backends.LOADERS, "cuda", load)
    monkeypatch.setattr(self_check, "must_wait", lambda device: capturing)
    with pytest.warns(RuntimeWarning, match="drops its 'cuda' backend.*too old"):
        assert torch.equal(rowseed.sample(LOGITS, 1, 0), EXPECTED)
    assert _backends.resolve("auto", CPU) == "triton" and load.call_count == 1


def test_a_triton_whose_driver_does_not_start_is_broken_and_not_absent(monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(triton.runtime, "driver", None)
    with pytest.raises(BackendBroken, match="driver did not start"):
        _backends.LOADERS["triton"](torch.device("cuda", 0))


def test_a_named_backend_is_used_as_it_is(gpu):
    gpu.cuda.fault = off_by_one("tokens")
    assert not torch.equal(rowseed.sample(LOGITS, 1, 0, backend="cuda"), EXPECTED)


def test_no_check_runs_during_a_capture(gpu, monkeypatch):
    with monkeypatch.context() as capturing:
        capturing.setattr(self_check, "must_wait", lambda device: True)
        rowseed.sample(LOGITS, 1, 0)
        with pytest.raises(RuntimeError, match="before you capture"):
            rowseed.warm_up("cpu")
    assert gpu.cuda.vocabs == [70]
    rowseed.sample(LOGITS, 1, 0)
    assert max(gpu.cuda.vocabs) > 70


def test_a_gpu_s_backend_is_not_captured_before_it_is_checked(gpu, monkeypatch):
    monkeypatch.setattr(self_check, "must_wait", lambda device: True)
    device = torch.device("cuda", 0)
    with pytest.raises(RuntimeError, match=r"has not checked its 'cuda' backend.*call rowseed\.warm_up"):
        _backends.choose("auto", device)
    _backends._passed["cuda", device] = True
    assert _backends.choose("auto", device) is gpu.cuda


def test_a_capture_is_noticed(monkeypatch):
    for capturing in True, False:
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda capturing=capturing: capturing)
        assert self_check.must_wait(torch.device("cuda", 0)) == capturing


def test_no_check_runs_during_a_trace(gpu):
    make_fx(lambda logits: rowseed.sample(logits, 1, 0))(LOGITS)
    assert gpu.cuda.vocabs == [70]


def test_after_warm_up_no_call_checks(gpu):
    assert rowseed.warm_up("cpu", dtype=torch.float16, vocab_size=99) == "cuda"
    assert 99 in gpu.cuda.vocabs and 99 in gpu.triton.vocabs
    gpu.cuda.vocabs.clear(), gpu.triton.vocabs.clear()
    rowseed.sample(LOGITS, 1, 0), rowseed.filter_logits(LOGITS)
    assert gpu.cuda.vocabs == gpu.triton.vocabs == [70]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"dtype": torch.int8}, "dtype"), ({"vocab_size": 0}, "vocab_size"), ({"device": "cuda:99"}, "no device")],
)
def test_warm_up_names_a_bad_argument(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rowseed.warm_up(**{"device": "cpu", **arguments})


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_the_real_gpu_backends_pass(name):
    target = Target.or_skip(name)
    self_check.verify(lambda: target.backend, target.device, torch.bfloat16, brief=False)  # or it raises
    for operation in filter(target.backend.offers, spot_checks.CALLS):
        self_check.verify_operation(target.backend, operation, target.device, torch.bfloat16)
