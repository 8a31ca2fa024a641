"""Padding the last axes of a tensor."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from minidl import ops
from minidl.core.errors import ShapeError
from minidl.core.primitives import Pad, Slice
from minidl.nn.functional.resampling import MOST_READS, AxisMap, Taps, resample
from minidl.ops.arguments import as_number, integers
from minidl.ops.calling import checks_tensors
from minidl.ops.elementary import in_format_of, like_copy_of, row_major
from minidl.ops.promotion import stored
from minidl.tensor import Tensor, apply
from minidl.tracing import composite

Sides = dict[int, tuple[int, int]]


def _cropped(input: Tensor, axis: int, before: int, after: int) -> Tensor:
    """What negative padding leaves of an axis."""
    start, end = max(0, -before), input.shape[axis] - max(0, -after)
    if end < start:
        raise ShapeError(f"pad: cannot crop {(before, after)} from axis {axis} of input {tuple(input.shape)}")
    return input if end - start == input.shape[axis] else input.narrow(axis, start, end - start)


def _with_constant(input: Tensor, sides: Sides, value: float) -> Tensor:
    shape, start, kept = list(input.shape), [0] * input.ndim, input
    for axis, (before, after) in sides.items():
        shape[axis] += before + after
        start[axis] = max(0, before)
        kept = _cropped(kept, axis, before, after)
    fill = stored("pad", as_number("pad", value), input.dtype)
    (output,) = apply(Pad(Slice(tuple(start), (1,) * input.ndim, tuple(kept.shape)), tuple(shape), fill), kept)
    return like_copy_of(kept, output) if output._spec == kept._spec else in_format_of(output, input)


def _borders(input: Tensor, axis: int, before: int, after: int, mode: str) -> tuple[Tensor, Tensor]:
    size = input.shape[axis]
    most = {"reflect": size - 1, "circular": size, "replicate": max(before, after) if size else -1}[mode]
    if max(before, after) > most:
        raise ShapeError(
            f"pad: mode {mode!r} can add at most {max(most, 0)} to each side of axis {axis} of input "
            f"{tuple(input.shape)}, got {(before, after)}"
        )
    if mode == "reflect":
        return input.narrow(axis, 1, before).flip(axis), input.narrow(axis, size - 1 - after, after).flip(axis)
    if mode == "circular":
        return input.narrow(axis, size - before, before), input.narrow(axis, 0, after)
    first, last = (
        input.narrow(axis, edge, 1).expand(*input.shape[:axis], count, *input.shape[axis + 1 :])
        for edge, count in ((0, before), (size - 1, after))
    )
    return first, last


def _bordered(input: Tensor, sides: Sides, mode: str) -> Tensor:
    """Each border and corner is a view of the input, so that none waits for another."""
    if not sides:
        return input
    (axis, (before, after)), *others = sides.items()
    if mode == "circular":  # it alone wraps around what is left after cropping
        input, before, after = _cropped(input, axis, before, after), max(0, before), max(0, after)
    first, last = _borders(input, axis, max(0, before), max(0, after), mode)
    parts = [_bordered(input, dict(others), mode)]
    if before > 0:
        parts.insert(0, _bordered(first, dict(others), mode))
    if after > 0:
        parts.append(_bordered(last, dict(others), mode))
    return _cropped(ops.cat(parts, axis), axis, before, after)


@composite
def _with_borders(input: Tensor, sides: Sides, mode: str) -> Tensor:
    output = _bordered(input, dict(sorted(sides.items())), mode) if sides else input.clone()
    return in_format_of(output, input) if mode != "circular" and len(sides) == input.ndim - 2 else row_major(output)


def _border_taps(inputs: int, outputs: int, before: int, mode: str) -> Taps:
    cell, last = np.arange(outputs) - before, inputs - 1
    index = {"reflect": last - abs(last - abs(cell)), "replicate": cell.clip(0, last), "circular": cell % inputs}[mode]
    return index[None], np.ones((1, outputs))


def _has_few_copies(input: Tensor, sides: Sides, mode: str) -> bool:
    """Of each cell, so that the gradient can gather them in one pass."""
    widths = [max(pair) for pair in sides.values() if any(pair)]
    grows = bool(widths) and input.numel() > 0 and min(map(min, sides.values())) >= 0
    return grows and (mode != "replicate" or math.prod(width + 1 for width in widths) <= MOST_READS)


@checks_tensors
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads by (before, after) pairs that go from the last axis backwards. A negative size crops."""
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise NotImplementedError(f"pad: mode must be 'constant', 'reflect', 'replicate' or 'circular', got {mode!r}")
    sizes = integers("pad", "pad", (list(pad) if isinstance(pad, Iterable) else pad,))
    if len(sizes) % 2 or len(sizes) > 2 * input.ndim:
        raise ShapeError(f"pad: takes a (before, after) pair for at most each axis of {tuple(input.shape)}, got {pad}")
    sides = {input.ndim - 1 - at: (sizes[2 * at], sizes[2 * at + 1]) for at in range(len(sizes) // 2)}
    if mode == "constant":
        return _with_constant(input, sides, value or 0)
    if value:
        raise ShapeError(f"pad: only mode 'constant' takes a value, got mode {mode!r} and value {value}")
    if not (input.requires_grad and _has_few_copies(input, sides, mode)):
        return _with_borders(input, sides, mode)
    maps = {
        axis: AxisMap(_border_taps, input.shape[axis], before + input.shape[axis] + after, (before, mode))
        for axis, (before, after) in sides.items()
        if before or after
    }
    return resample(input, maps, partial(_with_borders, sides=sides, mode=mode))
