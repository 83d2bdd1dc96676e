"""The check of a host's hooks, at start-up and from its source, and what the serving engines share."""

import sys
import types
import zipfile

import pytest
import torch
from engines import check_hosts

from rowseed import SamplingBatch, SamplingParams
from rowseed.integrations import _hooks, _serving, _sglang, _vllm


@pytest.mark.parametrize(
    ("signature", "expected", "fits"),
    [
        ("self, a, b", "self a b", True),
        ("self, a, b, new=1", "self a b", True),
        ("self, a, b, new", "self a b", False),
        ("self, a, b, new", "self a b ...", True),
        ("self, a, new, *, b, newer", "self a ... b", True),
        ("self, a, b, *args, **kwargs", "self a b", True),
        ("self, new, a, b", "self a b ...", False),
        ("self, b, a", "self a b ...", False),
        ("self, a", "self a b ...", False),
        ("self, a, renamed", "self a ... b", False),
    ],
)
def test_an_added_argument_fits_and_a_changed_one_does_not(monkeypatch, tmp_path, signature, expected, fits):
    source = f"class Base:\n    def hook({signature}): pass\nif True:\n    class Host(Base): pass\n"
    exec(source, vars(module := types.ModuleType("host")))
    monkeypatch.setitem(sys.modules, "host", module)
    hooks = {"host:Host.hook": expected}
    if fits:
        _hooks.require_hooks("torch", "1.0", hooks)
    else:
        with pytest.raises(RuntimeError, match=r"Host\.hook has other parameters.*Tested versions: 1\.0"):
            _hooks.require_hooks("torch", "1.0", hooks)

    with zipfile.ZipFile(tmp_path / "host.whl", "w") as wheel:
        wheel.writestr("host/__init__.py", "from host.outer import *")
        wheel.writestr("host/outer.py", "from .inner import Host")
        wheel.writestr("host/inner.py", source + "Host = rebuilt(Host)\nclass Generic[T]: pass")
    *changed, missing = check_hosts.problems(tmp_path / "host.whl", hooks | {"host:Host.gone": None})
    assert (not changed, missing) == (fits, "host:Host.gone is missing")


def test_hooks_are_installed_together_or_not_at_all(monkeypatch):
    host, plugin = types.ModuleType("host"), types.ModuleType("plugin.hooks")
    host.add, host.LIMIT = lambda a, b=0, new=0: a + b + new, 1
    plugin.HOOKS = hooks = _hooks.Hooks({"host:gone": None})
    hooks.around("host:add", "a ...")(lambda add, a, *args, **kwargs: add(10 * a, *args, **kwargs))
    hooks.replace("host:LIMIT", 0)
    for module in host, plugin:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    for modules, problem in (["hooks"], "host:gone is missing"), (["hooks", "absent"], "No module named"):
        with pytest.raises(RuntimeError, match=f"{problem}.*Tested versions: 1"):
            _hooks.install("torch", "1", "plugin", *modules)
        assert (host.add(1), host.LIMIT) == (1, 1)
    host.gone = None
    _hooks.install("torch", "1", "plugin", "hooks")
    assert (host.add(1, 2, new=3), host.LIMIT) == (15, 0)


@pytest.mark.parametrize("host", check_hosts.HOSTS)
def test_the_check_from_source_finds_each_host_s_hooks_without_the_host(host):
    hooks = check_hosts.needs(host)
    assert len(hooks) > 9 and all(name.startswith(check_hosts.HOSTS[host][0]) for name in hooks)
    assert any("Sampler." in name and expected for name, expected in hooks.items())


def in_vllm(extra, temperature=0.7):
    plain = vars(SamplingParams(temperature=temperature, top_p=0.9))
    kind = types.SimpleNamespace(name="RANDOM_SEED" if temperature else "GREEDY")
    return _vllm.translated(types.SimpleNamespace(**plain, sampling_type=kind, extra_args=extra), 5, None)


def in_sglang(extra, temperature=0.7):
    spelled = {"temperature": temperature or 1.0, "top_k": 1 << 30 if temperature else 1, "logit_bias": None}
    plain = vars(SamplingParams(top_p=0.9)) | spelled
    return _sglang.translated(types.SimpleNamespace(**plain, custom_params=extra), 5)


@pytest.mark.parametrize(("translate", "order"), [(in_vllm, "min_p_first"), (in_sglang, "joint")])
def test_extra_settings_join_the_engine_s_own(monkeypatch, translate, order):
    monkeypatch.delenv("ROWSEED_FILTER_ORDER", raising=False)
    own, extra = {"seed": 5, "temperature": 0.7, "top_p": 0.9}, {"dry_multiplier": 0.8, "dry_breakers": [3]}
    theirs = {"banned_tokens": [1], "__req__": object()}  # a custom processor's, and SGLang's own
    assert translate(None) == translate(theirs) == SamplingParams(**own, filter_order=order)
    assert translate(extra | theirs) == SamplingParams(**own, **extra, filter_order=order)
    for extra in {"samplers": ["top_p", "temperature"]}, {"filter_order": "top_k_first"}:
        assert translate(extra) == SamplingParams(**own, **extra)


@pytest.mark.parametrize("translate", [in_vllm, in_sglang])
@pytest.mark.parametrize(
    ("extra", "temperature", "message"),
    [
        ({"xtc_probability": 2}, 1, "xtc_probability"),
        ({"dry_base": "high"}, 1, "dry_base"),
        ({"no_repeat_ngram_size": [2]}, 1, "no_repeat_ngram_size"),
        ({"samplers": ["xtc"]}, 1, "samplers does not name 'top_p'"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["\n"]}, 1, "tokenizer"),
        ({"dry_multiplier": 1, "dry_breakers": [100]}, 1, "dry_breakers must be ids below 100"),
        ({"min_p": 0.1}, 1, "min_p is a setting of the engine's own request"),
        ({"dynatemp_range": 0.5}, 0, "greedy request"),
    ],
)
def test_a_bad_extra_setting_is_named(translate, extra, temperature, message):
    with pytest.raises(ValueError, match=message):
        _serving.check_request(translate(extra, temperature), 100, has_embeddings=False)


def test_slots_grow_and_forget_the_requests_that_have_ended():
    slots, logits = _serving.Slots(1, "cpu"), torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    requests = [SamplingParams(seed=1, logit_bias=dict.fromkeys(range(490), -50)), SamplingParams(seed=2, top_k=3)]
    for slot, params in (5, SamplingParams(presence_penalty=1)), *enumerate(requests):
        slots.assign(slot, params)
    assert slots.reads_history()
    slots.keep_only({0, 1})
    assert not slots.reads_history()
    assert torch.equal(slots.batch.sample(logits, 3, torch.arange(2)), SamplingBatch(requests, "cpu").sample(logits, 3))
