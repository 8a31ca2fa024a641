"""Kernels and launches as plain data, so that plans can be made and tested with no GPU."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from minidl.core.dtypes import DType

WARP = 32
TENSOR_MAP_BYTES = 128

_C_TYPES = {
    "float64": "double",
    "float32": "float",
    "float16": "half",
    "bfloat16": "bfloat16",
    "int64": "i64",
    "int32": "int",
    "int16": "short",
    "int8": "i8",
    "uint8": "u8",
    "bool": "bool",
}


def c_type(dtype: DType) -> str:
    return _C_TYPES[dtype.name]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def instantiate(template: str, *parameters: str | int | bool | DType) -> str:
    """Spells a C++ template instantiation."""
    words = (
        c_type(p) if isinstance(p, DType) else str(p).lower() if isinstance(p, bool) else str(p) for p in parameters
    )
    return f"{template}<{', '.join(words)}>"


def include(*headers: str) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)


@dataclass(frozen=True)
class Kernel:
    """`operation` names a struct of `prelude` that has THREADS, MIN_BLOCKS, Params and `static run(const Params&)`."""

    name: str
    prelude: str
    operation: str
    waits_itself: bool = False  # it calls `follow_previous_kernel` in every thread, after set-up that reads no buffer
    cluster: int = 1  # adjacent blocks that run together, from sm_90 on

    @cached_property
    def source(self) -> str:
        wait = "" if self.waits_itself else "  follow_previous_kernel();\n"
        cluster = f"__cluster_dims__({self.cluster}, 1, 1) " if self.cluster > 1 else ""
        return (
            f"{self.prelude}\nusing Operation = {self.operation};\n"
            f'extern "C" __global__ void {cluster}__launch_bounds__(Operation::THREADS, Operation::MIN_BLOCKS)\n'
            f"{self.name}(const __grid_constant__ Operation::Params params) {{\n"
            f"{wait}  Operation::run(params);\n"
            "}\n"
        )


class Pointer(NamedTuple):
    """An address known at launch: the buffer called `buffer`, plus bytes. A buffer of None is the null pointer."""

    buffer: Any
    offset: int = 0


class Divisor(NamedTuple):
    """Division of 0 .. 2^31 - 1 by a multiplication, as `Divisor` in common.cuh reads it."""

    value: int
    multiplier: np.uint32
    shift: int


def divisor(value: int) -> Divisor:
    if value == 0:  # the size of something empty, which no kernel divides by
        return Divisor(0, np.uint32(0), 0)
    shift = (value - 1).bit_length()
    return Divisor(value, np.uint32((((1 << shift) - value) << 32) // value + 1), shift)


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


class PackedArguments(NamedTuple):
    """A kernel's Params, and the places in it that wait for addresses."""

    template: bytes
    pointers: tuple[tuple[int, Pointer], ...]
    tensor_maps: tuple[tuple[int, TensorMap], ...]

    def fields(self) -> tuple[Callable[..., bytes], list[Any], list[tuple[int, Any]]]:
        """The Params as `pack(*fields)`: that function, the fields, and each hole with the number of its field."""
        codes, fields, holes, end = "=", [], [], 0
        for start, hole in sorted((*self.pointers, *self.tensor_maps), key=itemgetter(0)):
            if start > end:
                codes += f"{start - end}s"
                fields.append(self.template[end:start])
            code, size = ("Q", 8) if isinstance(hole, Pointer) else (f"{TENSOR_MAP_BYTES}s", TENSOR_MAP_BYTES)
            codes, end = codes + code, start + size
            holes.append((len(fields), hole))
            fields.append(b"")
        return struct.Struct(f"{codes}{len(self.template) - end}s").pack, [*fields, self.template[end:]], holes


def _pack(item: Any) -> tuple[bytes, int, list[tuple[int, Any]]]:
    """Returns the bytes, the alignment and the holes of one member, by C's layout rules."""
    if isinstance(item, Pointer):
        return bytes(8), 8, [] if item.buffer is None else [(0, item)]
    if isinstance(item, TensorMap):
        return bytes(TENSOR_MAP_BYTES), 64, [(0, item)]
    if isinstance(item, bytes):
        return item, 4, []
    if isinstance(item, np.generic):
        return item.tobytes(), item.itemsize, []
    if isinstance(item, int | float):
        return struct.pack("f" if isinstance(item, float) else "i", item), 4, []
    data, alignment, holes = bytearray(), 1, []
    for member in item:
        member_data, member_alignment, member_holes = _pack(member)
        data += bytes(-len(data) % member_alignment)
        holes += [(len(data) + offset, hole) for offset, hole in member_holes]
        data += member_data
        alignment = max(alignment, member_alignment)
    return bytes(data).ljust(round_up(max(len(data), 1), alignment), b"\0"), alignment, holes


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a kernel.

    `arguments` mirrors the kernel's Params. An int or bool is `int`, a float is `float`, a NumPy scalar is its own
    type, bytes are a table that is already packed, and a tuple is a nested struct or an array.
    """

    kernel: Kernel
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[Any, ...]
    shared_bytes: int = 0

    @cached_property
    def packed(self) -> PackedArguments:
        template, _, holes = _pack(self.arguments)
        return PackedArguments(
            template,
            tuple(hole for hole in holes if isinstance(hole[1], Pointer)),
            tuple(hole for hole in holes if isinstance(hole[1], TensorMap)),
        )


def rebind(launch: Launch, places: Mapping[Any, Pointer]) -> Launch:
    """The launch with the buffers that `places` names moved there."""

    def moved(item: Any) -> Any:
        if isinstance(item, Pointer):
            place = places.get(item.buffer, Pointer(item.buffer))
            return Pointer(place.buffer, place.offset + item.offset)
        if isinstance(item, TensorMap):
            return replace(item, pointer=moved(item.pointer))
        return tuple(map(moved, item)) if isinstance(item, tuple | list) else item

    return replace(launch, arguments=moved(launch.arguments))
