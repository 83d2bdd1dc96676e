"""Makes torch behave as on a device with no random number generator."""

import contextlib
import functools
import warnings
from unittest import mock

import torch

_FUNCTIONS = ("manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state")


class RngUsed(Exception):
    pass


def _refuse(*arguments, **keywords):
    raise RngUsed


class _Generator:
    __new__ = _refuse


@functools.cache
def _random_operators():
    """Those that only call others, like dropout, are left alone. So is attention, which is tagged for its dropout."""
    found = []
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "aten" and "attention" not in name:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if torch.Tag.nondeterministic_seeded in operator.tags and not operator.has_kernel_for_dispatch_key(
                torch.DispatchKey.CompositeImplicitAutograd
            ):
                found.append(operator)
    return found


@contextlib.contextmanager
def no_rng():
    """The operators' kernels are replaced, since a dispatch mode would not see inside rowseed's own operators."""
    state = torch.get_rng_state()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch, "Generator", _Generator))
        for module in torch, torch.random, torch.cuda:
            stack.enter_context(mock.patch.multiple(module, **dict.fromkeys(_FUNCTIONS, _refuse)))
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about overriding kernels
            for operator in _random_operators():
                for device in "CPU", "CUDA":
                    library.impl(operator, _refuse, device)
        yield
    assert torch.equal(torch.get_rng_state(), state)
