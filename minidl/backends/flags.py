"""Attributes that read and set the switches."""

from typing import Any

from minidl.core.switches import switches
from minidl.namespaces import missing


def flag(switch: str, on: Any = True, off: Any = False) -> Any:
    return property(
        lambda self: getattr(switches, switch) == on,
        lambda self, value: setattr(switches, switch, on if value else off),
    )


class Flags:
    """Refuses a flag that minidl lacks, since setting it would silently do nothing."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            raise missing(f"minidl.backends.{type(self).__name__.lower()}", name, dir(type(self)))
        super().__setattr__(name, value)
