"""Storages whose values are still part of a program."""

from __future__ import annotations

from typing import Any, Protocol

from minidl.core.backend import Backend, Buffer
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import Pointwise
from minidl.core.program import Value
from minidl.core.spec import Spec
from minidl.tensor.storage import Storage
from minidl.tracing.errors import trace_error


class Owner(Protocol):
    def interrupt(self, why: str) -> None: ...


class Pending(Storage):
    """Made by a recorded operation, or written by one. Whoever wants its memory has the program run first.

    One that is only written keeps its old buffer in its `__dict__`, behind the property.
    """

    value: Value
    owner: Owner | None  # None once the program has failed

    def __init__(self, backend: Backend, value: Value, owner: Owner, call: object) -> None:
        self.backend, self.spec, self.value, self.owner, self.computed_in = backend, value.spec, value, owner, call

    def resolve(self) -> None:
        if self.owner is None:
            raise trace_error("this tensor has no values, because the compiled call that made it failed")
        self.owner.interrupt("a tensor's memory is used outside the program")

    @property
    def buffer(self) -> Buffer:
        self.resolve()
        return self.buffer

    @buffer.setter
    def buffer(self, buffer: Buffer) -> None:
        self.resolve()
        self.buffer = buffer

    def make_private(self) -> None:
        self.resolve()
        self.make_private()


def defer(storage: Any, value: Value, owner: Owner) -> None:
    """Makes an ordinary storage wait for a write."""
    _ = storage.buffer  # one that a card is still filling becomes ordinary
    storage.__class__, storage.value, storage.owner = Pending, value, owner
    storage.changes += 1


def settle(storage: Any, source: Storage | None = None) -> None:
    """Makes it ordinary again, with its old memory or else on that of `source`."""
    if source is not None:
        vars(storage)["buffer"] = source.buffer
        storage.join(source)
    storage.__class__ = Storage
    storage.value = storage.owner = None


def old_buffer(storage: Storage) -> Buffer:
    """The memory of a storage from outside, with no wait for a write."""
    return vars(storage)["buffer"]


def is_lost(storage: Storage) -> bool:
    return type(storage) is Pending and storage.owner is None


class HostScalar(Storage):
    """A number that the host supplies for every run."""

    pinned = True

    def __init__(self, backend: Backend, dtype: DType, number: Number) -> None:
        self.number, self.conversion = repr(number), Pointwise("cast", dtype)
        super().__init__(backend, Spec((), dtype), backend.run(self.conversion, number)[0])

    def set(self, number: Number) -> None:
        if repr(number) != self.number:
            self.write(self.backend.run(self.conversion, number)[0])
            self.number = repr(number)
