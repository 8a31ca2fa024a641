"""Reading an image at positions that a grid gives, from -1 at its first cell to 1 at its last."""

import math
from collections.abc import Sequence

from minidl import ops
from minidl.core.dtypes import compute_dtype, promote_types
from minidl.core.errors import ShapeError
from minidl.nn.functional.arguments import require_choice, require_float
from minidl.ops.arguments import integers
from minidl.ops.calling import checks_tensors
from minidl.ops.elementary import gathered, widened
from minidl.tensor import Tensor
from minidl.tracing import composite


def _in_cells(position: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    """Grid positions as cell numbers with fractions, brought inside the axis unless the padding is zeros."""
    start, span = (0.0, size - 1) if align_corners else (-0.5, size)
    distance = (position + 1) * (span / 2)
    if padding_mode == "zeros":
        return distance + start
    if padding_mode == "reflection" and span:
        distance = distance.abs() % (2 * span)
        distance = ops.where(distance < span, distance, 2 * span - distance)
    cell = distance + start
    return ops.where(cell <= 0, 0, ops.where(cell >= size - 1, size - 1, cell))  # no gradient on the edge itself


def _taps(cell: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The whole cells that each point reads along one axis, and their weights. Both are [N, taps, points]."""
    if mode == "nearest":
        nearest = cell.round()[:, None]
        return nearest.detach(), nearest * 0 + 1  # the grid's gradient is zero, not absent
    below = cell.detach().floor()
    return ops.stack([below, below + 1], 1), ops.stack([below + 1 - cell, cell - below], 1)


@composite
def _sample(input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    dtype = promote_types(input.dtype, grid.dtype)
    (batch, channels, *sizes), points = input.shape, math.prod(grid.shape[1:-1])
    positions = grid.to(compute_dtype(dtype)).flatten(1, -2).unbind(-1)[::-1]  # a grid lists the last axis first
    # Each axis multiplies the taps of those before it. A tap outside the image reads cell 0, and is masked.
    index, weight = ops.zeros((1, 1, 1), dtype=int, device=grid.device), positions[0].new_ones(1, 1, 1)
    inside = index == 0
    for position, size in zip(positions, sizes, strict=True):
        cells, shares = _taps(_in_cells(position, size, padding_mode, align_corners), mode)
        within = (cells >= 0) & (cells < size)
        index = (index[:, :, None] * size + cells.where(within, 0).long()[:, None]).flatten(1, 2)
        weight = (weight[:, :, None] * shares[:, None]).flatten(1, 2)
        inside = (inside[:, :, None] & within[:, None]).flatten(1, 2)
    values = gathered(widened(input).flatten(2), 2, index.flatten(1)[:, None]).unflatten(2, (index.shape[1], points))
    output = (values.where(inside[:, None], 0) * weight[:, None]).sum(2)
    return output.reshape(batch, channels, *grid.shape[1:-1]).to(dtype)


@checks_tensors
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Reads [N, C, H, W] at the (x, y) of a grid [N, H', W', 2], or [N, C, D, H, W] at those of [N, D', H', W', 3].

    With `align_corners`, -1 and 1 are the centres of the outermost cells, and without it their outer edges.
    """
    require_choice("grid_sample", "mode", mode, ("bilinear", "nearest"))
    require_choice("grid_sample", "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    for given in (input, grid):
        require_float("grid_sample", given)
    rank = input.ndim - 2
    if rank not in (2, 3) or 0 in input.shape[2:]:
        raise ShapeError(f"grid_sample: input must be [N, C] and 2 or 3 axes that are not empty, got {input.shape}")
    if grid.ndim != input.ndim or (len(grid), grid.shape[-1]) != (len(input), rank):
        raise ShapeError(
            f"grid_sample: input {input.shape} needs a grid of [{len(input)}, {rank} sizes, {rank}], got {grid.shape}"
        )
    return _sample(input, grid, mode, padding_mode, bool(align_corners))


@composite
def _affine_grid(theta: Tensor, sizes: tuple[int, ...], align_corners: bool) -> Tensor:
    *columns, grid = widened(theta).reshape(len(theta), *(1,) * len(sizes), *theta.shape[1:]).unbind(-1)
    for trailing, (column, size) in enumerate(zip(columns, reversed(sizes), strict=True), 1):
        reach = 1 if align_corners and size > 1 else (size - 1) / size
        line = ops.linspace(-reach, reach, size, dtype=column.dtype, device=theta.device)
        grid = grid + column * line.reshape(size, *(1,) * trailing)
    return grid.to(theta.dtype)


@checks_tensors
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid that maps an output of `size`, [N, C, *spatial], through the matrices [N, 2, 3] or [N, 3, 4]."""
    require_float("affine_grid", theta)
    size = integers("affine_grid", "size", (size,))
    rank = len(size) - 2
    if rank not in (2, 3) or min(size) < 1:
        raise ShapeError(f"affine_grid: size must be [N, C] and 2 or 3 more, all positive, got {size}")
    if theta.shape != (size[0], rank, rank + 1):
        raise ShapeError(f"affine_grid: size {size} needs a theta of {(size[0], rank, rank + 1)}, got {theta.shape}")
    return _affine_grid(theta, size[2:], bool(align_corners))
