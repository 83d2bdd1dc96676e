"""`make check-hosts`: fetches each host's newest wheel, and checks rowseed's hooks against its source.

Nothing of a host is installed or run. To check other releases, name them: `check_hosts.py vllm==0.35.0`.
"""

import ast
import functools
import importlib.util
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

from rowseed import integrations
from rowseed.integrations._hooks import fits

# Each engine's own package, and rowseed's files that hook into it.
HOSTS = {
    "vllm": ("vllm", ["_vllm/plugin.py", "_vllm/sampler.py"]),
    "sglang": ("sglang", ["_sglang/*.py"]),
    "sglang-jax": ("sgl_jax", ["sglang_jax/_[a-z]*.py"]),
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
                # Python 3.11 cannot parse `class Name[T]`.
                source = re.sub(rb"\b((?:class|def) \w+)\[[\w, ]+\]", rb"\1", (self.files / file).read_bytes())
                return ast.parse(source), package
        return None

    def find(self, module, path):
        """What defines a dotted name, through imports and base classes, or None."""
        if (found := self.module(module)) is None:
            return None
        (tree, package), (first, *rest) = found, path.split(".")
        if (node := definitions(tree).get(first)) is None:
            starred = (it.module for it in tree.body if isinstance(it, ast.ImportFrom) and it.names[0].name == "*")
            return next(filter(None, (self.find(origin, path) for origin in starred)), self.module(f"{module}.{path}"))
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
            case _:  # a class that is built again from its own body keeps its methods
                found = definitions(node) | found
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
    every = zip([*positional, *args.kwonlyargs], defaults, strict=True)
    return {arg.arg: default is None for arg, default in every if arg.arg != "cls"}


def problems(wheel, hooks):
    source = Source(wheel)
    for name, expected in hooks.items():
        if (node := source.find(*name.split(":"))) is None:
            yield f"{name} is missing"
        elif expected is not None and not fits(expected, parameters(node)):
            yield f"{name} has ({' '.join(parameters(node))}), where rowseed expects ({expected})"


def needs(host):
    """All that rowseed hooks or imports there. Its files are imported with stand-ins for the host and for JAX."""
    if host == "transformers":  # it is installed, and has a plain table
        return importlib.import_module("rowseed.integrations.transformers._continuous")._HOOKS
    (package, patterns), folder = HOSTS[host], Path(integrations.__file__).parent
    hooks, absent = {}, ["jax", "jax.numpy", "jax.sharding", "rowseed.jax"]
    files = [file.relative_to(folder) for pattern in patterns for file in folder.glob(pattern)]
    for node in (node for file in files for node in ast.walk(ast.parse((folder / file).read_bytes()))):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.split(".")[0] == package:
            hooks |= {f"{node.module}:{alias.name}": None for alias in node.names}
            absent.append(node.module)
    with mock.patch.dict(sys.modules, {name: mock.MagicMock() for name in absent}):
        for file in files:
            module = importlib.import_module(".".join([integrations.__name__, *file.with_suffix("").parts]))
            hooks |= module.HOOKS.expected if hasattr(module, "HOOKS") else {}
    return hooks


def check(requirement):
    hooks = needs(re.match(r"[\w-]+", requirement)[0])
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
    sys.exit(not all([check(requirement) for requirement in sys.argv[1:] or [*HOSTS, "transformers"]]))
