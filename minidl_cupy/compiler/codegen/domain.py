"""A group's axes as a kernel sees them: in memory order, merged where every tensor allows, and cut into vectors."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from minidl.core.spec import Shape
from minidl_cupy.compiler.codegen.members import Members
from minidl_cupy.compiler.layout import VECTOR_BYTES, Array, Strides

NARROW_LIMIT = (1 << 31) - (1 << 22)  # leaves room for the steps that a thread takes past the end


class Dim(NamedTuple):
    """Adjacent axes that act as one. It has the strides of the innermost, `axis`."""

    axis: int
    size: int


def merge_axes(shape: Shape, order: Sequence[int], all_strides: Collection[Strides]) -> list[Dim]:
    """The axes in `order` as few dims, the innermost first."""
    dims: list[Dim] = []
    for axis in reversed(order):
        if shape[axis] == 1:
            continue
        if dims and all(strides[axis] == strides[dims[-1].axis] * dims[-1].size for strides in all_strides):
            dims[-1] = Dim(dims[-1].axis, dims[-1].size * shape[axis])
        else:
            dims.append(Dim(axis, shape[axis]))
    return dims


def needs_wide_indices(shape: Shape, arrays: Iterable[Array]) -> bool:
    spans = ((array.layout.extent[1] - array.layout.extent[0]) // array.dtype.itemsize for array in arrays)
    return max(math.prod(size or 1 for size in shape), *spans, 0) > NARROW_LIMIT


def is_aligned(array: Array, other_strides: Iterable[int], count: int) -> bool:
    """Whether every run of `count` lanes starts where one vector access can."""
    alignment = min(count * array.dtype.itemsize, VECTOR_BYTES)
    offsets = (array.layout.misalignment, *[stride * array.dtype.itemsize for stride in other_strides])
    return not any(offset % alignment for offset in offsets)


class Domain(NamedTuple):
    """A thread stays at one position of the `fixed` dims and moves along the `swept` ones, `lanes` at a time."""

    rank: int
    fixed: list[Dim]
    swept: list[Dim]
    lanes_are_swept: bool
    lanes: int
    wide: bool

    @property
    def lane_axis(self) -> int | None:
        dims = self.swept if self.lanes_are_swept else self.fixed
        return dims[0].axis if dims else None

    @property
    def fixed_size(self) -> int:
        return math.prod(dim.size for dim in self.fixed)

    @property
    def swept_size(self) -> int:
        return math.prod(dim.size for dim in self.swept)

    def varies(self, strides: Strides) -> bool:
        """Whether a thread meets more than one value."""
        return any(strides[dim.axis] for dim in self.swept)


class Source(NamedTuple):
    """Where the lanes of a step lie, as C++."""

    tensor: str
    offset: str
    step: str | None  # from lane to lane, unless they are one aligned vector
    is_packed: bool

    def load(self, count: str = "COUNT") -> str:
        step = "" if self.step is None else f", {self.step}"
        if self.is_packed:
            return f"load_bits<{count}>({self.tensor}, {self.offset}{step})"
        return f"load_{'strided' if step else 'vector'}<{count}>({self.tensor} + {self.offset}{step})"

    def prefetch(self) -> str:
        return f"prefetch_to_l2({self.tensor} + {self.offset}{' / 8' * self.is_packed});"


class Addressing:
    """Spells coordinates, offsets, loads and stores. Strides of 0, and of 1 along the lanes, are part of the source."""

    def __init__(self, domain: Domain, members: Members) -> None:
        self.domain, self.members = domain, members
        self.coordinates = {
            dim.axis: f"{kind}{number}"
            for kind, dims in (("fixed", domain.fixed), ("swept", domain.swept))
            for number, dim in enumerate(dims)
        }

    def split(self, dims: list[Dim], declaration: str = "", index: str = "at") -> list[str]:
        """Statements that take a flat index apart into the coordinates of `dims`."""
        rest = "rest" if index == "at" else f"{index}_rest"
        names = [self.coordinates[dim.axis] for dim in dims]
        sizes = [self.members.size(dim.size, dim.axis) for dim in dims[:-1]]
        values = [*(f"{size}.divmod({rest})" for size in sizes), rest]
        lines = [f"{declaration}{name} = {value};" for name, value in zip(names, values, strict=False)]
        return [f"Index {rest} = {index};", *lines] if lines else []

    def stride(self, strides: Strides, axis: int | None) -> str:
        if axis is None or not strides[axis]:
            return "0"
        if axis == self.domain.lane_axis and strides[axis] == 1:
            return "1"
        return self.members.index("stride", strides[axis], (strides, axis))

    def offset(self, strides: Strides) -> str:
        """Of the first lane."""
        terms = [f"{name} * {self.stride(strides, axis)}" for axis, name in self.coordinates.items() if strides[axis]]
        return " + ".join(terms).replace(" * 1", "") or "0"

    def lane_offset(self, strides: Strides) -> str:
        """Of lane `i`."""
        return f"({self.offset(strides)} + i * {self.stride(strides, self.domain.lane_axis)})"

    def _is_vector(self, array: Array, strides: Strides, more: Strides) -> bool:
        lane_axis = self.domain.lane_axis
        others = [strides[axis] for axis in self.coordinates if axis != lane_axis]
        return (
            lane_axis is not None and strides[lane_axis] == 1 and is_aligned(array, (*others, *more), self.domain.lanes)
        )

    def _offset_with_cell(self, strides: Strides, cell_strides: Strides) -> str:
        cell = zip("whd", reversed(cell_strides), strict=False)
        terms = [f"cell.{name} * {self.members.index('stride', stride)}" for name, stride in cell]
        return f"({' + '.join([self.offset(strides), *terms])})"

    def source(self, array: Array, strides: Strides, cell_strides: Strides = ()) -> Source:
        """With `cell_strides`, it is also offset by the pooling coordinates in `cell`."""
        tensor, offset = self.members.tensor(array), self._offset_with_cell(strides, cell_strides)
        is_vector = self._is_vector(array, strides, cell_strides)
        return Source(
            tensor, offset, None if is_vector else self.stride(strides, self.domain.lane_axis), array.is_packed
        )

    def load(self, array: Array, strides: Strides, cell_strides: Strides = ()) -> str:
        return self.source(array, strides, cell_strides).load()

    def store(self, array: Array, strides: Strides, values: str, exists: str = "Always{}") -> str:
        tensor, offset = self.members.tensor(array), f"({self.offset(strides)})"
        if array.is_packed:
            return f"store_bits_if({exists}, {tensor}, {offset}, {values});"
        if self._is_vector(array, strides, ()):
            return f"store_vector_if({exists}, {tensor} + {offset}, {values});"
        step = self.stride(strides, self.domain.lane_axis)
        return f"store_strided_if({exists}, {tensor} + {offset}, {values}, {step});"
