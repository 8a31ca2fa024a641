"""The parts of `torch.jit` that model code uses to keep out of TorchScript's way. Nothing is ever scripted here."""

from collections.abc import Callable
from typing import Any, Final, TypeVar

from minidl.namespaces import missing_names

__all__ = ["Final", "annotate", "export", "ignore", "is_scripting", "is_tracing", "unused"]

Marked = TypeVar("Marked")


def is_scripting() -> bool:
    return False


def is_tracing() -> bool:
    """False under `minidl.compile` too, as it is under `torch.compile`."""
    return False


def annotate(the_type: object, the_value: Marked) -> Marked:
    return the_value


def unused(fn: Marked) -> Marked:
    return fn


def export(fn: Marked) -> Marked:
    return fn


def ignore(drop: bool | Callable[..., Any] = False) -> Any:
    """Works bare, as `@ignore`, and called, as `@ignore(drop=True)`."""
    return unused if isinstance(drop, bool) else drop


__getattr__ = missing_names(globals())
