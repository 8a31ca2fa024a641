"""Kernels and launches as plain data, so that plans can be made and tested with no GPU."""

import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from minidl.core.dtypes import DType
from minidl_cupy.device.headers import POINTER, TENSOR_MAP, Array, Scalar, Scope

WARP = 32


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class Kernel:
    """`operation` is a struct that has THREADS, MIN_BLOCKS, Params and `static run(const Params&)`."""

    name: str
    operation: Scope
    waits_itself: bool = False  # it calls `grid_dependency_sync` after its set-up, before a thread uses a buffer
    cluster: int = 1  # adjacent blocks that run together, on a card that has clusters

    @cached_property
    def source(self) -> str:
        wait = "" if self.waits_itself else "  grid_dependency_sync();\n"
        cluster = f"__cluster_dims__({self.cluster}, 1, 1) " if self.cluster > 1 else ""
        return (
            f"{''.join(self.operation.sources)}\nusing Operation = {self.operation};\n"
            f'static_assert(sizeof(Operation::Params) == {self.operation.Params.size}, "Python misreads Params");\n'
            f'extern "C" __global__ void {cluster}__launch_bounds__(Operation::THREADS, Operation::MIN_BLOCKS)\n'
            f"{self.name}(const __grid_constant__ Operation::Params params) {{\n"
            f"{wait}  Operation::run(params);\n"
            "}\n"
        )


class Fields(dict[str, Any]):
    """The values of a struct's members, by name. They don't change once given, so they can be hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class Pointer(NamedTuple):
    """An address known at launch: the buffer called `buffer`, plus bytes. A buffer of None is the null pointer."""

    buffer: Any
    offset: int = 0


@dataclass(frozen=True)
class TensorMap:
    """What TMA is told of an array. All tuples have the innermost axis first.

    With `corners`, the lower and upper one for each spatial axis, it is an im2col map and `box` is (channels, pixels).
    """

    pointer: Pointer
    dtype: DType
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of every axis but the first
    box: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    round_to_tf32: bool = False


def box_lengths(size: int, length: int) -> tuple[int, int]:
    """Of the whole boxes that cover an axis, and of a shorter last one. Either is 0 if there is none."""
    return length * (size >= length), size % length


class Packed(NamedTuple):
    """A struct's bytes, and by rising offset the holes in them that wait for addresses."""

    template: bytes
    holes: tuple[tuple[int, Pointer | TensorMap], ...]

    @property
    def pointers(self) -> list[Pointer]:
        return [hole.pointer if isinstance(hole, TensorMap) else hole for _, hole in self.holes]

    def fields(self) -> tuple[Callable[..., bytes], list[Any], list[tuple[int, Any]]]:
        """The struct as `pack(*fields)`: that function, the fields, and each hole with the number of its field."""
        codes, fields, holes, end = "=", [], [], 0
        for start, hole in self.holes:
            if start > end:
                codes += f"{start - end}s"
                fields.append(self.template[end:start])
            declared = POINTER if isinstance(hole, Pointer) else TENSOR_MAP
            codes, end = codes + declared.code, start + declared.size
            holes.append((len(fields), hole))
            fields.append(b"")
        return struct.Struct(f"{codes}{len(self.template) - end}s").pack, [*fields, self.template[end:]], holes


def joined(parts: Iterable[Packed]) -> Packed:
    template, holes = bytearray(), []
    for part in parts:
        holes += [(len(template) + offset, hole) for offset, hole in part.holes]
        template += part.template
    return Packed(bytes(template), tuple(holes))


def fast_divmod(value: int) -> Fields:
    """A `FastDivmod`. 0 is the size of something empty, which no kernel divides by."""
    shift = max(value - 1, 0).bit_length()
    return Fields(value=value, multiplier=value and (((1 << shift) - value) << 32) // value + 1, shift=shift)


def pack(declared: Scope, value: Any) -> Packed:
    """Lays a value out as the header declares it.

    A struct takes `Fields` with exactly its members, or a named tuple that has them as attributes. A `FastDivmod` takes
    an integer. An array takes a sequence, which is filled up with zeros, or what is `Packed` already. A `Pointer` goes
    where 64 bits are declared.
    """
    template, holes = bytearray(declared.size), []

    def put(declared: Any, value: Any, offset: int, name: str) -> None:
        if isinstance(declared, Scalar):
            hole = POINTER if isinstance(value, Pointer) else TENSOR_MAP if isinstance(value, TensorMap) else None
            try:
                if not hole or hole.code != declared.code:
                    struct.pack_into(declared.code, template, offset, value)
                elif value != Pointer(None):
                    holes.append((offset, value))
            except struct.error:
                raise ValueError(f"{name} is declared as {declared.name}, got {value}") from None
        elif isinstance(value, Packed) and len(value.template) <= declared.size:
            template[offset : offset + len(value.template)] = value.template
            holes.extend((offset + at, hole) for at, hole in value.holes)
        elif isinstance(declared, Array):
            if len(value) > declared.length:
                raise ValueError(f"{name} has room for {declared.length} elements, got {len(value)}")
            for index, element in enumerate(value):
                put(declared.element, element, offset + index * declared.element.size, name)
        else:
            value = fast_divmod(value) if declared.name == "FastDivmod" else value
            if hasattr(value, "_fields"):
                value = {member: getattr(value, member) for member in declared.members}
            if value.keys() != declared.members.keys():
                raise TypeError(f"{declared} has the members {list(declared.members)}, got {list(value)}")
            for member, (at, of) in declared.members.items():
                put(of, value[member], offset + at, member)

    put(declared, value, 0, declared.name)
    return Packed(bytes(template), tuple(holes))


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a kernel. `params` are the values of its Params, as `pack` takes them."""

    kernel: Kernel
    grid: tuple[int, ...]
    threads: int
    params: Any
    shared_bytes: int = 0

    @cached_property
    def packed(self) -> Packed:
        return pack(self.kernel.operation.Params, self.params)


def rebind(launch: Launch, places: Mapping[Any, Pointer]) -> Launch:
    """The launch with the buffers that `places` names moved there."""

    def moved(item: Any) -> Any:
        if isinstance(item, Pointer):
            place = places.get(item.buffer, Pointer(item.buffer))
            return Pointer(place.buffer, place.offset + item.offset)
        if isinstance(item, TensorMap):
            return replace(item, pointer=moved(item.pointer))
        if isinstance(item, Fields):
            return Fields(zip(item, map(moved, item.values()), strict=True))
        return getattr(item, "_make", tuple)(map(moved, item)) if isinstance(item, tuple | list) else item

    return replace(launch, params=moved(launch.params))
