"""The run-time arguments of a generated struct. Sizes, strides and numbers all go here, and never into its source."""

import ctypes
from collections.abc import Hashable
from typing import Any

from minidl.core.dtypes import DType, Number, bool_, compute_dtype
from minidl.core.primitives import Pointwise
from minidl_cupy.compiler.layout import Array
from minidl_cupy.device.headers import c_type
from minidl_cupy.device.kernel import Fields, Pointer

FAULT = Pointer(-1)  # the last slot holds the stream's Fault


class LateNumber(int):
    """In place of a number that differs from call to call: the slot whose "address" holds its bits."""

    def __repr__(self) -> str:
        return f"number{int(self)}"


def operand_dtype(primitive: Pointwise, position: int) -> DType:
    """What an operand is converted to."""
    return bool_ if primitive.op == "where" and not position else compute_dtype(primitive.dtype)


def scalar_word(number: Number, dtype: DType) -> int:
    """The number as `scalar` in elements.cuh reads it. Integers wrap, and floats overflow to infinity."""
    if dtype.kind == "bool":
        return int(bool(number))
    if dtype.kind == "integer":
        return int(number) % (1 << 64) if number - number == 0 else 0
    number_type = ctypes.c_float if dtype.itemsize == 4 else ctypes.c_double
    return int.from_bytes(number_type(number), "little")


class Members:
    def __init__(self, wide: bool) -> None:
        self.wide = wide  # whether indices need 64 bits
        self.names: dict[Hashable, str] = {}
        self.declared: list[tuple[str, str, Any]] = []

    def add(self, type_name: str, label: str, value: Any, key: Hashable = None) -> str:
        """Returns how the member is spelled. Members of the same label and key are one."""
        name = self.names.get((label, key)) if key is not None else None
        if name is None:
            name = f"{label}{len(self.declared)}"
            self.names[label, key] = name
            self.declared.append((type_name, name, value))
        return f"body.{name}"

    def tensor(self, array: Array, key: Hashable = None) -> str:
        return self.add("u8*" if array.is_packed else f"{c_type(array.dtype)}*", "tensor", array.pointer, key)

    def index(self, label: str, value: int, key: Hashable = None) -> str:
        return self.add("Index", label, value, key)

    def size(self, value: int, key: Hashable) -> str:
        if self.wide:
            return self.add("WideDivmod", "size", Fields(value=max(value, 1)), key)
        return self.add("FastDivmod", "size", value, key)

    def scalar(self, number: Number, dtype: DType) -> str:
        word = Pointer(int(number)) if isinstance(number, LateNumber) else scalar_word(number, dtype)
        return f"scalar<{c_type(dtype)}>({self.add('u64', 'scalar', word)})"

    def fault(self) -> str:
        return self.add("Fault*", "fault", FAULT, "only")

    def finish(self) -> tuple[list[str], Fields]:
        """The declarations and their values, with the small ones last so that none needs padding."""
        ordered = sorted(self.declared, key=lambda member: member[0] in ("int", "Index", "FastDivmod"))
        return [f"{type_name} {name};" for type_name, name, _ in ordered], Fields(member[1:] for member in ordered)
