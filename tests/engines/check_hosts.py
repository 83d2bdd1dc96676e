"""`make check-hosts`: fetches each host's newest wheel, and checks rowseed's hooks against its source.

Nothing of a host is installed or run. To check other releases, name them: `check_hosts.py vllm==0.35.0`.
"""

import ast
import functools
import importlib.util
import pkgutil
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from rowseed.integrations._hooks import fits

TABLES = {
    "vllm": ["_vllm.plugin:_HOOKS", "_vllm.plugin:_SAMPLER_HOOKS"],
    "sglang": ["_sglang.plugin:_HOOKS"],
    "sglang-jax": ["sglang_jax._plugin:_HOOKS"],
    "transformers": ["transformers._continuous:_HOOKS"],
}


class Source:
    """The definitions in a wheel's modules."""

    def __init__(self, wheel):
        self.files, self.module = zipfile.Path(wheel), functools.cache(self._module)

    def _module(self, name):
        """Its tree and its package, or None."""
        path = name.replace(".", "/")
        for file, package in (f"{path}.py", name.rpartition(".")[0]), (f"{path}/__init__.py", name):
            if (self.files / file).exists():
                return ast.parse((self.files / file).read_bytes()), package
        return None

    def find(self, module, path):
        """The node that defines a dotted name, through imports and base classes, or None."""
        if (found := self.module(module)) is None:
            return None
        (node, package), (first, *rest) = found, path.split(".")
        node = definitions(node).get(first)
        if isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            [name] = (alias.name for alias in node.names if (alias.asname or alias.name) == first)
            return self.find(origin, ".".join([name, *rest]))
        if not rest:
            return node
        if not isinstance(node, ast.ClassDef):
            return None
        inherited = (self.find(module, f"{base.id}.{rest[0]}") for base in node.bases if isinstance(base, ast.Name))
        return definitions(node).get(rest[0]) or next(filter(None, inherited), None)


def definitions(scope):
    """What each name of a module or a class is bound by, also under an `if` or a `try`."""
    found = {}
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                found[node.name] = node
            case ast.ImportFrom():
                found |= {alias.asname or alias.name: node for alias in node.names}
            case ast.Name(ctx=ast.Store()):
                found[node.id] = scope
            case _:
                found |= definitions(node)
    return found


def parameters(node):
    """Each with whether it is required. A class stands for its fields."""
    if isinstance(node, ast.ClassDef):
        return {field.target.id: field.value is None for field in node.body if isinstance(field, ast.AnnAssign)}
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        return {}
    args = node.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    return {arg.arg: default is None for arg, default in zip([*positional, *args.kwonlyargs], defaults, strict=True)}


def problems(wheel, hooks):
    source = Source(wheel)
    for name, expected in hooks.items():
        if (node := source.find(*name.split(":"))) is None:
            yield f"{name} is missing"
        elif expected is not None and not fits(expected, parameters(node)):
            yield f"{name} has ({' '.join(parameters(node))}), where rowseed expects ({expected})"


def check(requirement):
    tables = TABLES[re.match(r"[\w-]+", requirement)[0]]
    hooks = {name: it for table in tables for name, it in pkgutil.resolve_name(f"rowseed.integrations.{table}").items()}
    with tempfile.TemporaryDirectory() as folder:
        # A wheel only, since pip runs a source package's build. Some hosts need a newer Python than rowseed does.
        flags = ["--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", "download", *flags, requirement], check=True)
        [wheel] = Path(folder).iterdir()
        found = list(problems(wheel, hooks))
    print(
        f"{' '.join(wheel.name.split('-')[:2])}: {len(hooks) - len(found)} of {len(hooks)} hooks fit",
        *found,
        sep="\n  ",
    )
    return not found


if __name__ == "__main__":
    sys.exit(not all([check(requirement) for requirement in sys.argv[1:] or TABLES]))
