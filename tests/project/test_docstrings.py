"""Each public function says what it takes, and has an example that runs as shown."""

import doctest
import inspect
import re

import pytest
import torch
import torch.distributed as dist
from support.ranks import LOOPBACK

import rowseed
import rowseed.distributed
import rowseed.integrations.flashinfer
import rowseed.integrations.transformers
import rowseed.integrations.trl
import rowseed.jax

MODULES = rowseed, rowseed.filters, rowseed.distributed, rowseed.integrations.transformers, rowseed.integrations.trl
MODULES += (rowseed.integrations.flashinfer,)


def home_of(function):
    return next(module for module in MODULES if function.__qualname__.split(".")[0] in module.__all__)


def name_of(function):
    return f"{function.__module__.split('._')[0]}.{function.__qualname__}"


def public_callables(*modules):
    for module in modules:
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and not name.endswith("Result"):  # a user reads these, and does not make them
                yield value
            for member in vars(value) if inspect.isclass(value) else ():
                if not member.startswith("_") and inspect.isroutine(getattr(value, member)):
                    yield getattr(value, member)


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("function", list(public_callables(*MODULES, rowseed.jax)), ids=name_of)
def test_each_argument_has_its_own_entry(function):
    listed = re.search(r"^Args:\n((?: +.*\n)+)", inspect.cleandoc(function.__doc__) + "\n", re.MULTILINE)
    entries = re.findall(r"^    \**(\w+): ", listed[1], re.MULTILINE) if listed else []
    assert entries == [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("function", list(public_callables(*MODULES)), ids=name_of)
def test_its_example_runs_as_shown(function):
    names = {"torch": torch, "rowseed": rowseed, **vars(home_of(function))}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, function.__qualname__, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert result.attempted and not result.failed
