"""The classes of whole saved modules. A file only names them, and a load imports nothing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from minidl import nn

_safe: list[Any] = []


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Lets `load` make modules of these classes."""
    _safe.extend(safe_globals)


@contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """`add_safe_globals`, inside a `with` block."""
    added = list(safe_globals)
    _safe.extend(added)
    try:
        yield
    finally:
        for each in added:
            _safe.remove(each)


def is_module_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, nn.Module)


@cache
def _layers() -> dict[str, type]:
    """By their public names, which outlast a move to another file."""
    return {f"minidl.nn.{name}": kind for name, kind in vars(nn).items() if is_module_class(kind)}


def class_name(kind: type) -> str:
    public = f"minidl.nn.{kind.__name__}"
    return public if _layers().get(public) is kind else f"{kind.__module__}.{kind.__qualname__}"


def _defined(kind: type[Any]) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _defined(subclass)


def allowed_classes(trusted: bool) -> dict[str, type]:
    """minidl's layers and the safe classes. For a `trusted` file, also every module class that is defined by now."""
    classes = [*(_defined(nn.Module) if trusted else ()), *filter(is_module_class, _safe)]
    return {class_name(kind): kind for kind in classes} | _layers()
