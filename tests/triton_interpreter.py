"""Importing this takes two costs out of Triton's interpreter, which are most of its time. Neither changes a result."""

import dataclasses

from triton.runtime import interpreter

# Its overflow checks redo each 32-bit operation in 64 bits, for an assertion that is off outside debug mode.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)

# It patches `triton.language` again at each call of a device function. Once a launch for each module is enough.
_patched_modules = set()
_launch, _call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__


def _launch_afresh(self, *arguments, **keywords):
    _patched_modules.clear()
    return _launch(self, *arguments, **keywords)


def _call_patched(self, *arguments, **keywords):
    module = self.fn.__module__
    if module in _patched_modules or not module.startswith("triton."):  # the launch has patched what our kernels see
        return self.rewrite()(*arguments, **keywords)
    _patched_modules.add(module)
    return _call(self, *arguments, **keywords)


interpreter.GridExecutor.__call__ = _launch_afresh
interpreter.InterpretedFunction.__call__ = _call_patched
