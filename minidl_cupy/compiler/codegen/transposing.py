"""A copy that transposes matrices, as the sweep of transposing.cuh. A generated one uses little of each cache line."""

import math

from minidl_cupy.compiler.codegen.body import Struct
from minidl_cupy.compiler.codegen.domain import NARROW_LIMIT, merge_axes
from minidl_cupy.compiler.codegen.sweeps import Sweep
from minidl_cupy.compiler.layout import VECTOR_BYTES, Array
from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import Fields, ceil_div

_PATH = "compiler/codegen/transposing.cuh"
_HEADER = header(_PATH)
_SHORTEST_SIDE = 16  # along a shorter one, a generated copy's strided accesses still share their lines
_FEWEST_ELEMENTS = 1 << 16  # fewer take no longer than a launch


def _lanes(array: Array, row: int) -> int:
    size = array.dtype.itemsize
    return math.gcd(row * size, array.layout.misalignment, VECTOR_BYTES) // size


def transposing_sweep(source: Array, target: Array) -> Sweep | None:
    """None unless both are dense, and differ by the exchange of the two innermost runs of axes."""
    layouts = (source.layout, target.layout)
    if source.is_packed or target.is_packed or source.dtype is not target.dtype:
        return None
    if source.layout.spec.size < _FEWEST_ELEMENTS or not all(layout.is_dense(layout.order) for layout in layouts):
        return None
    dims = merge_axes(source.shape, source.layout.order, [layout.strides for layout in layouts])
    if len(dims) not in (2, 3):
        return None
    (column_axis, columns), (row_axis, rows), *_ = dims
    if (target.layout.strides[row_axis], target.layout.strides[column_axis]) != (1, rows):
        return None
    if not _SHORTEST_SIDE <= min(rows, columns) <= max(rows, columns) <= NARROW_LIMIT:
        return None
    operation = _HEADER.Transposing(source.dtype, _lanes(source, columns), _lanes(target, rows))
    row_tiles, column_tiles = (ceil_div(side, operation.TILE) for side in (rows, columns))
    params = Fields(source=source.pointer, target=target.pointer, rows=rows, columns=columns)
    params.update(row_tiles=row_tiles, column_tiles=column_tiles)
    blocks = source.layout.spec.size // (rows * columns) * row_tiles * column_tiles
    return Sweep(str(operation), (Struct("", Fields(), frozenset([_PATH])),), params, blocks, operation.SHARED_BYTES)
