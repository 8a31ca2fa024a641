"""Reads from the source which modules import which, by any means."""

import ast
import re
from collections.abc import Iterator, Mapping
from importlib.util import resolve_name
from pathlib import Path

Graph = dict[str, set[str]]

_IMPORTERS = {"import_module", "__import__", "resolve_name", "run_module"}
_REFERENCE = re.compile(r"(\w+(?:\.\w+)+):\w+")  # as entry points write an object


def within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def read_sources(root: Path, *packages: str) -> dict[str, str]:
    """Each file's text by its dotted path, in which a package ends with `__init__`."""
    paths = [path for package in packages for path in (root / package).rglob("*.py")]
    return {".".join(path.relative_to(root).with_suffix("").parts): path.read_text() for path in paths}


def _pattern(node: ast.expr, module: str) -> str:
    """The text of an expression, with `*` for what is known only at run time."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Name("__name__"):
            return module
        case ast.FormattedValue(value):
            return _pattern(value, module)
        case ast.JoinedStr(parts):
            return "".join(_pattern(part, module) for part in parts)
        case ast.BinOp(left, ast.Add(), right):
            return _pattern(left, module) + _pattern(right, module)
    return "*"


def _named(source: str, module: str, package: str) -> Iterator[str]:
    nodes = list(ast.walk(ast.parse(source)))
    aliases = (node for node in nodes if isinstance(node, ast.alias) and node.name in _IMPORTERS)
    importers = _IMPORTERS | {alias.asname for alias in aliases}
    for node in nodes:
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(origin, names, level):
                origin = resolve_name("." * level + (origin or ""), package)
                yield from (origin if alias.name == "*" else f"{origin}.{alias.name}" for alias in names)
            case ast.Call(ast.Name(called) | ast.Attribute(attr=called), [name, *_]) if called in importers:
                yield resolve_name(_pattern(name, module).partition(":")[0], package)
            case ast.Subscript(ast.Attribute(ast.Name("sys"), "modules"), ast.Constant(str(name))):
                yield name
            case ast.Constant(str(text)) if reference := _REFERENCE.fullmatch(text):
                yield reference[1]


def import_graph(sources: Mapping[str, str]) -> Graph:
    """What each module imports. A name that is made at run time counts as every module that it could be."""
    graph: Graph = {path.removesuffix(".__init__"): set() for path in sources}
    for path, source in sources.items():
        module = path.removesuffix(".__init__")
        for name in _named(source, module, path.rpartition(".")[0]):
            if "*" in name:
                start = name.partition("*")[0]
                graph[module] |= {other for other in graph if other.startswith(start) and "__main__" not in other}
            else:
                graph[module].add(max((other for other in graph if within(name, other)), key=len, default=name))
        graph[module].discard(module)
    return graph


def against_the_order(graph: Graph, layers: list[set[str]]) -> list[tuple[str, str]]:
    """The imports of a later layer. A module is in the layer that has the longest start of its name."""
    numbers = {name: number for number, names in enumerate(layers) for name in names}

    def layer(module: str) -> int:
        return numbers[max((name for name in numbers if within(module, name)), key=len)]

    inside = {module for module in graph if any(within(module, name) for name in numbers)}
    return sorted((one, other) for one in inside for other in graph[one] & inside if layer(other) > layer(one))
