"""The memory behind tensors. Copies are lazy: a copy borrows its source's buffer until either is written."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from minidl.autograd.modes import modes
from minidl.autograd.tape import Edge
from minidl.core.backend import Backend, Buffer
from minidl.core.dtypes import DType
from minidl.core.primitives import Pointwise, Slice
from minidl.core.spec import Spec
from minidl.tensor import base  # still loading: Tensor is built on this module
from minidl.tensor.declaration import Tensor
from minidl.tensor.strides import Strides
from minidl.tensor.views import ViewChain

_new_object = object.__new__


class VersionCounter:
    """Counts the writes that autograd should notice."""

    version = 0


class Storage(VersionCounter):
    """One buffer, and the version counter of all its tensors but those from `.data`."""

    strides: Strides | None = None  # those that PyTorch would have, or None for row-major; the buffer has its own
    changes = 0  # counts every change of `buffer` or its values, so that what was derived from it can be renewed
    generation = 0  # counts the events that make programs traced on this storage out of date
    pinned = False  # writes keep the buffer, because a compiled program or an optimizer expects it
    shared = False  # another library can see the memory
    write_refusal: str | None = None  # why the memory must not be written
    computed_in: object = None  # the compiled call that made it
    borrowed = False
    writable = True  # false for a borrowed broadcast
    sharers: list[weakref.ref[Storage]] | None = None  # the storages on this memory: one list, held by them all
    low_copy: Storage | None = None  # the values in autocast's dtype
    copied_at = -1  # in such a copy: the `changes` of the original that it reflects

    def __init__(self, backend: Backend, spec: Spec, buffer: Buffer) -> None:
        self.backend, self.spec, self.buffer = backend, spec, buffer

    def tensor(
        self,
        view: ViewChain | None = None,
        spec: Spec | None = None,
        counter: VersionCounter | None = None,
        edge: Edge | None = None,
    ) -> Tensor:
        tensor = _new_object(base.Tensor)
        tensor._storage, tensor._view, tensor._spec = self, view, spec or self.spec
        tensor._counter, tensor._edge, tensor._base = counter or self, edge, None
        return tensor

    def lend(self) -> Storage:
        """A storage that keeps the present values."""
        if modes.tracer is not None:
            copy = modes.tracer.lend(self)
        else:
            copy = Storage(self.backend, self.spec, self.buffer)
            copy.join(self)
        if self.strides is not None:
            copy.strides = self.strides
        return copy

    def join(self, lender: Storage, *, writable: bool = True) -> None:
        """Notes that this storage's buffer is on the lender's memory."""
        sharers = lender.sharers
        if sharers is None:
            sharers = lender.sharers = [weakref.ref(lender)]
        elif len(sharers) >= 64 and len(sharers).bit_count() == 1:  # now and then, forget those that left
            sharers[:] = map(weakref.ref, _members(sharers))
        sharers.append(weakref.ref(self))
        self.sharers, self.borrowed, self.writable = sharers, True, writable and lender.writable and not lender.shared

    def make_private(self) -> None:
        """Ends all borrowing of this memory, so that it can be written. The owner stays, and borrowers move."""
        sharers = self.sharers
        if sharers is None:
            return
        others = [other for other in _members(sharers) if other is not self]
        if not self.borrowed:
            for other in others:
                other._move()
        elif others or not self.writable:
            self._move()
        self.sharers, self.borrowed = None, False

    def copied_buffer(self) -> Buffer:
        return self.backend.run(Pointwise("cast", self.spec.dtype), self.buffer)[0]

    def _move(self) -> None:
        self.replace(self.copied_buffer())

    def replace(self, buffer: Buffer) -> None:
        """Takes a buffer that nothing else holds."""
        self.buffer, self.sharers, self.borrowed, self.writable = buffer, None, False, True
        self.changes += 1

    def write(self, source: Buffer, region: Slice | None = None) -> None:
        if self.borrowed and region is None:
            self.replace(self.backend.run(Pointwise("cast", self.spec.dtype), source)[0])
            return
        self.make_private()
        self.backend.write(self.buffer, source, region)
        self.changes += 1

    def take_values(self, buffer: Buffer, source: Storage) -> None:
        """Writes all of this storage from a rearrangement of `source`. Unless the address matters, no data moves."""
        if self.pinned or self.shared or source.shared or source is self:
            self.write(buffer)
        else:
            self.replace(buffer)
            self.join(source)

    def share(self) -> None:
        """Prepares the memory for another library to read and write."""
        self.make_private()
        self.shared = True

    def low_precision(self, dtype: DType) -> Storage:
        """The values in `dtype`, converted again only after a write."""
        copy = self.low_copy
        if copy is None or copy.spec.dtype is not dtype:
            (buffer,) = self.backend.run(Pointwise("cast", dtype), self.buffer)
            copy = self.low_copy = Storage(self.backend, Spec(self.spec.shape, dtype), buffer)
            copy.copied_at, copy.strides = self.changes, self.strides
        elif copy.copied_at != self.changes or self.shared:
            copy.convert_from(self)
        return copy

    def convert_from(self, original: Storage) -> None:
        (buffer,) = self.backend.run(Pointwise("cast", self.spec.dtype), original.buffer)
        if self.pinned:
            self.write(buffer)
        else:
            self.replace(buffer)
        self.copied_at = original.changes

    def outdate_traces(self) -> None:
        self.generation += 1


def new_tensors(backend: Backend, specs: Sequence[Spec], buffers: Sequence[Buffer]) -> list[Tensor]:
    """`Storage(...).tensor()` for each buffer, outside a trace. Every eager result is made here, so it calls little."""
    tensors: list[Tensor] = []
    for buffer in buffers:
        tensor = _new_object(base.Tensor)
        tensor._spec = spec = specs[len(tensors)]
        tensor._storage = tensor._counter = Storage(backend, spec, buffer)
        tensor._view = tensor._edge = tensor._base = None
        tensors.append(tensor)
    return tensors


def _members(sharers: list[weakref.ref[Storage]]) -> dict[Storage, None]:
    return {storage: None for sharer in sharers if (storage := sharer()) and storage.sharers is sharers}
