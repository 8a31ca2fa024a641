"""Python's copy of what CUDA headers declare: constants, aliases, templates and the layout of structs.

    operation = header(path).SomeKernel(T=bfloat16, RANK=2)
    operation.THREADS, operation.SharedStorage.size, operation.Params.members

Functions are skipped, and the rest is worked out only when it is asked for. kernels/kit/README.md lists the few forms
that are understood. The compiler checks the size of every kernel's `Params` against this copy.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from minidl.core import dtypes
from minidl.core.dtypes import DType

HEADER_FOLDER = Path(__file__).parent.parent  # an include names a header by its path in the package

_INCLUDE = re.compile(r"#(?<!.#)include <(.+\.cuh)>")  # at the start of a line: ^ is many times slower
_IGNORED = re.compile(r'//.*|"[^"\n]*"|#(?:.*\\\n)*.*')  # comments, strings and directives
_HEAD_END = re.compile("[{;]")
_TEMPLATE = r"(?:template <(?P<parameters>[^>]*)> )?"
_STRUCT = re.compile(_TEMPLATE + r"struct (?:alignas\((?P<alignment>.*)\) )?(?P<name>\w+)")
_DEFINITIONS = re.compile(_TEMPLATE + r"(?:using|(?:static )?constexpr \w+) (?P<list>\w+ = .*)")
_MEMBERS = re.compile(r"(?:const )?(.+?) ?((?:\*? ?\b[a-z]\w*(?:\[[^]]+\])*(?:, |$))+)")
# Template brackets touch the word before them, and comparisons have spaces.
_AS_PYTHON = {
    r"\b(typename|template) ": "",
    r"(?<=\w)<": "(",
    r"(?<=[\w)])>+": lambda found: ")" * len(found[0]),
    "::": ".",
    "/": "//",
    "&&": "and",
    r"\|\|": "or",
    "!(?!=)": "not ",
}


class Scalar(NamedTuple):
    name: str
    code: str  # for the `struct` module
    size: int
    alignment: int


class Array(NamedTuple):
    element: Any
    length: int
    size: int
    alignment: int


POINTER, TENSOR_MAP = Scalar("void*", "Q", 8, 8), Scalar("TensorMap", "128s", 128, 64)
_SCALARS = {
    name: Scalar(name, code, size, size)
    for size, codes in {
        1: {"bool": "?", "char": "b", "i8": "b", "u8": "B"},
        2: {"short": "h", "u16": "H", "half": "H", "bfloat16": "H"},
        4: {"int": "i", "u32": "I", "float": "f"},
        8: {"i64": "q", "u64": "Q", "double": "d"},
    }.items()
    for name, code in codes.items()
}
_BUILT_IN: dict[str, Any] = _SCALARS | {"TensorMap": TENSOR_MAP, "true": True, "false": False}
_BUILT_IN |= {"sizeof": lambda of: of.size, "same_type": lambda a, b: a == b, "Choose": lambda c, a, b: a if c else b}
_C_TYPES = {dtypes.float64: "double", dtypes.float32: "float", dtypes.float16: "half", dtypes.int64: "i64"}
_C_TYPES |= {dtypes.int32: "int", dtypes.int16: "short", dtypes.int8: "i8", dtypes.uint8: "u8"}


def c_type(dtype: DType) -> str:
    return _C_TYPES.get(dtype, dtype.name)


def include(*headers: str) -> str:
    return "".join(f"#include <{name}>\n" for name in headers)


@cache
def read_header(name: str) -> str:
    return (HEADER_FOLDER / name).read_text(encoding="utf-8")


def included_headers(source: str) -> dict[str, str]:
    """The text of every header that `source` includes, directly or not."""
    found: dict[str, str] = {}
    pending = _INCLUDE.findall(source)
    while pending:
        name = pending.pop()
        if name not in found:
            found[name] = read_header(name)
            pending += _INCLUDE.findall(found[name])
    return found


def _statements(text: str) -> Iterator[tuple[str, str]]:
    """The outermost statements: what comes before any braces, on one line, and what lies between them."""
    text, start = _IGNORED.sub("", text), 0
    while mark := _HEAD_END.search(text, start):
        opening = closing = mark.start()
        depth = int(mark[0] == "{")
        while depth:
            previous, closing = closing, text.index("}", closing + 1)
            depth += text.count("{", previous + 1, closing) - 1
        yield " ".join(text[start:opening].split()), text[opening + 1 : closing]
        start = closing + 1


class _Declaration(NamedTuple):
    parameters: list[str]  # of a template
    expression: str  # a constant's or an alias's value, or a struct's alignment
    body: str | None = None  # of a struct


@lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[dict[str, _Declaration], list[tuple[str, str]], list[str]]:
    """The declarations by name, each namespace with its text, and the statements that declare data members."""
    declared, namespaces, data = {}, [], []
    for head, body in _statements(text):
        if head.startswith("namespace "):
            outer, _, inner = head.removeprefix("namespace ").partition("::")
            namespaces.append((outer, f"namespace {inner} {{{body}}}" if inner else body))
        elif found := _STRUCT.fullmatch(head) or _DEFINITIONS.fullmatch(head):
            parameters = re.findall(r"(\w+)(?: = \w+)?(?:,|$)", found["parameters"] or "")
            if found.re is _STRUCT:
                declared[found["name"]] = _Declaration(parameters, found["alignment"] or "1", body)
            for name, value in re.findall(r"(\w+) = (.+?)(?=, \w+ = |$)", found.groupdict().get("list", "")):
                declared[name] = _Declaration(parameters, value)
        elif head and not re.search(r"\b(DEVICE|static_assert|struct)\b", head):
            data.append(head)
    return declared, namespaces, data


@lru_cache(maxsize=4096)
def _compiled(expression: str) -> CodeType:
    for pattern, replacement in _AS_PYTHON.items():
        expression = re.sub(pattern, replacement, expression)  # type: ignore[call-overload]
    return compile(re.sub(r"([^?:]+)\?([^?:]+):", r"\2 if \1 else ", expression).strip(), "<header>", "eval")


class Scope:
    """A namespace or a struct. Whatever C++ can name inside it is an attribute, and a template is a function."""

    def __init__(self, name: str, sources: tuple[str, ...], texts: list[str], outer: Any, **known: Any) -> None:
        self.name, self.sources = name, sources  # how C++ spells it, and the source code that must come before that
        self._outer, self._known, self._parsed = outer, known, [_parse(text) for text in texts]

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scope) and (self.name, self.sources) == (other.name, other.sources)

    def __hash__(self) -> int:
        return hash((self.name, self.sources))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            with suppress(KeyError):
                return self.__dict__.setdefault(name, self[name])
        raise AttributeError(f"{name} is not declared in a form that Python reads", name=name)

    def __getitem__(self, name: str) -> Any:
        if name not in self._known:
            self._known[name] = self._look_up(name)
        return self._known[name]

    def evaluate(self, expression: str) -> Any:
        """The type or the number that a C++ expression stands for here."""
        return eval(_compiled(expression), {"__builtins__": {"min": min, "max": max}}, self)  # type: ignore[arg-type]

    def _look_up(self, name: str) -> Any:
        for declared, _, _ in self._parsed:
            if name in declared:
                define = partial(self._define, name, declared[name])
                return lru_cache(maxsize=1024)(define) if declared[name].parameters else define()
        texts = [text for _, namespaces, _ in self._parsed for found, text in namespaces if found == name]
        return Scope(f"{self.name}::{name}".lstrip(":"), self.sources, texts, self) if texts else self._outer[name]

    def _define(self, name: str, declaration: _Declaration, /, *values: Any, **named: Any) -> Any:
        parameters, expression, body = declaration
        if named and list(named) != parameters[len(values) :]:
            raise TypeError(f"{name} takes {parameters}, in that order, got {len(values)} values and {list(named)}")
        given = [_SCALARS[c_type(v)] if isinstance(v, DType) else v for v in (*values, *named.values())]
        spelled = ", ".join(v.name if isinstance(v, Scope | Scalar) else str(v).lower() for v in given)
        sources = dict.fromkeys(text for v in (self, *given) if isinstance(v, Scope) for text in v.sources)
        name = f"{self.name}::{name}".lstrip(":") + (f"<{spelled}>" if parameters else "")
        known = dict(zip(parameters, given, strict=False), _alignas=expression)
        scope = Scope(name, tuple(sources), [body or ""], self, **known)
        return scope.evaluate(expression) if body is None else scope

    @cached_property
    def members(self) -> dict[str, tuple[int, Any]]:
        """Each data member's offset and type, by C's rules."""
        members, end = {}, 0
        for statement in self._parsed[0][2]:
            if "=" in statement or "&" in statement or not (found := _MEMBERS.fullmatch(statement)):
                raise TypeError(f"{self.name} has a member that is not plain data: {statement}")
            for declarator in found[2].split(", "):
                name, *lengths = re.findall(r"(?<=\[)[^]]+|\w+", declarator)
                declared = POINTER if declarator.startswith("*") else self.evaluate(found[1])
                for length in map(self.evaluate, reversed(lengths)):
                    declared = Array(declared, length, length * declared.size, declared.alignment)
                end += -end % declared.alignment
                members[name], end = (end, declared), end + declared.size
        return members

    @cached_property
    def alignment(self) -> int:
        return max([self.evaluate(self._known["_alignas"]), *(of.alignment for _, of in self.members.values())])

    @cached_property
    def size(self) -> int:
        end = max((offset + of.size for offset, of in self.members.values()), default=1)
        return end + -end % self.alignment


@lru_cache(maxsize=1024)
def declarations(source: str) -> Scope:
    """The global namespace of some source code, with the headers that it includes."""
    return Scope("", (source,), [source, *included_headers(source).values()], {}, **_BUILT_IN)


def header(path: str) -> Scope:
    """The namespace that a header opens, or else the global one."""
    scope, opened = declarations(include(path)), re.search(r"\nnamespace (\S+)", read_header(path))
    return scope.evaluate(opened[1]) if opened else scope
