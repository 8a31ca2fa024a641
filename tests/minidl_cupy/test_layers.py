"""Imports and includes point one way, those inside functions and under TYPE_CHECKING too."""

import ast
import re
from pathlib import Path

import pytest

import minidl_cupy

ROOT = Path(minidl_cupy.__file__).parent
# Each uses only itself and those before it.
KERNELS = ("kernels/kit", "kernels/matmul", "kernels/conv", "kernels/attention")
LAYERS = ("device", "tuning", *KERNELS, "compiler", "executor", "benchmark", "backend")
FOLDERS = {f"kernels/conv/{path.parent.name}/" for path in ROOT.glob("kernels/conv/*/__init__.py")}
FAMILIES = sorted(FOLDERS - {"kernels/conv/strips/"})  # which has no kernels, but parts that two families share
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in ROOT.rglob("*")
    if path.suffix in (".py", ".cuh") and path.parent not in (ROOT, ROOT / "kernels")
}


def uses(name):
    """The package's paths that a file imports, includes, or names as a header."""
    yield from re.findall(r"[<\"]([\w/]+/\w+\.cuh)", SOURCES[name])
    for node in ast.walk(ast.parse(SOURCES[name])) if name.endswith(".py") else ():
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{name} has a relative import"
            for alias in node.names:
                package, *path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if package == "minidl_cupy":
                    yield "/".join(path) + "/"


def layer(path):
    return [path.startswith(name) for name in LAYERS].index(True)


def test_each_folder_uses_only_those_above_it():
    edges = [(name, used) for name in SOURCES for used in uses(name)]
    assert len(edges) > 200
    assert [(name, used) for name, used in edges if layer(used) > layer(name)] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_only_dispatch_knows_a_family(family):
    users = {name for name in SOURCES if any(used.startswith(family) for used in uses(name))}
    assert {name for name in users if not name.startswith(family)} == {"kernels/conv/dispatch.py"}
