"""Products over named or numbered axes, each lowered to batched matrix products."""

import math
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

from minidl.core.errors import ShapeError
from minidl.core.spec import broadcast_shapes
from minidl.ops.arguments import axes_of, axis_of, tensor_list
from minidl.ops.calling import operation
from minidl.ops.elementary import broadcast, permuted, reduced, reshaped, without
from minidl.ops.products import matmul
from minidl.ops.views import broadcast_tensors
from minidl.tensor.declaration import Tensor

__all__ = ["cross", "einsum", "kron", "tensordot"]

Label = str | int  # a letter, or an axis under "..." counted from the end
Labelled = tuple[Tensor, list[Label]]


def _labels(term: str, hidden: int) -> list[Label]:
    before, _, after = term.partition("...")
    if not set(before + after) <= set(string.ascii_letters):
        raise ShapeError(f"einsum: subscripts are letters and at most one '...', got {term!r}")
    return [*before, *(range(-hidden, 0) if "..." in term else ()), *after]


def _labelled(operand: Tensor, term: str) -> Labelled:
    """Takes the diagonal wherever a label repeats."""
    labels = _labels(term, max(operand.ndim - len(term) + len("..."), 0))
    if len(labels) != operand.ndim:
        raise ShapeError(f"einsum: subscripts {term!r} do not match shape {tuple(operand.shape)}")
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            pair = [axis for axis, other in enumerate(labels) if other == label][:2]
            if operand.shape[pair[0]] != operand.shape[pair[1]]:
                raise ShapeError(f"einsum: subscript {label!r} repeats on axes of different sizes in {term!r}")
            operand = operand.diagonal(0, *pair)
            labels = [*(other for axis, other in enumerate(labels) if axis not in pair), label]
    return operand, labels


def _summed(operand: Labelled, needed: set[Label]) -> Labelled:
    tensor, labels = operand
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    if axes:
        tensor = reshaped(reduced("sum", tensor, axes), without(tensor.shape, axes))
    return tensor, [label for label in labels if label in needed]


def _grouped(operand: Labelled, *groups: list[Label]) -> Tensor:
    """One axis for each group of labels."""
    tensor, labels = operand
    sizes = [math.prod(tensor.shape[labels.index(label)] for label in group) for group in groups]
    return reshaped(permuted(tensor, [labels.index(label) for group in groups for label in group]), sizes)


def _contracted(left: Labelled, right: Labelled, needed: set[Label], sizes: dict[Label, int]) -> Labelled:
    left, right = _summed(left, needed | set(right[1])), _summed(right, needed | set(left[1]))
    batch = [label for label in left[1] if label in right[1] and label in needed]
    inner = [label for label in left[1] if label in right[1] and label not in needed]
    rows = [label for label in left[1] if label not in right[1]]
    columns = [label for label in right[1] if label not in left[1]]
    first, second = _grouped(left, batch, rows, inner), _grouped(right, batch, inner, columns)
    labels = batch + rows + columns
    return reshaped(matmul(first, second) if inner else first * second, [sizes[label] for label in labels]), labels


def einsum(equation: str, *operands: Any) -> Tensor:
    """Contracts the operands from left to right."""
    if not isinstance(equation, str):
        raise NotImplementedError("einsum: the sublist format is not supported; give the equation as a string")
    tensors = tensor_list("einsum", operands[0] if operands and isinstance(operands[0], list | tuple) else operands)
    terms, arrow, wanted = "".join(equation.split()).partition("->")
    if terms.count(",") + 1 != len(tensors):
        raise ShapeError(f"einsum: {equation!r} names {terms.count(',') + 1} operands, got {len(tensors)}")
    given = [_labelled(tensor, term) for tensor, term in zip(tensors, terms.split(","), strict=True)]
    sizes: dict[Label, int] = {}
    for tensor, labels in given:
        for label, size in zip(labels, tensor.shape, strict=True):
            (sizes[label],) = broadcast_shapes(f"einsum subscript {label!r}", (sizes.get(label, 1),), (size,))
    if not arrow:
        wanted = "..." + "".join(letter for letter in sorted(terms) if letter.isalpha() and terms.count(letter) == 1)
    output = _labels(wanted, sum(isinstance(label, int) for label in sizes))
    if len(set(output)) != len(output) or not set(output) <= sizes.keys():
        raise ShapeError(f"einsum: each output subscript must appear once, and in some operand, got {equation!r}")
    result, *rest = [(broadcast(tensor, [sizes[label] for label in labels]), labels) for tensor, labels in given]
    for position, operand in enumerate(rest):
        result = _contracted(result, operand, set(output).union(*[labels for _, labels in rest[position + 1 :]]), sizes)
    tensor, labels = _summed(result, set(output))
    return permuted(tensor, [labels.index(label) for label in output])


@operation
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    if isinstance(dims, int) and not 0 <= dims <= min(a.ndim, b.ndim):
        raise ShapeError(f"tensordot: dims must be in [0, {min(a.ndim, b.ndim)}], got {dims}")
    first, second = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    first, second = axes_of("tensordot", first, a.ndim), axes_of("tensordot", second, b.ndim)
    if len(first) != len(second):
        raise ShapeError(f"tensordot: both lists of dims must have the same length, got {dims}")
    left, right = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for mine, theirs in zip(first, second, strict=True):
        right[theirs] = left[mine]
    kept = [letter for letter in (*left, *right) if not (letter in left and letter in right)]
    return einsum(f"{left},{''.join(right)}->{''.join(kept)}", a, b)


@operation
def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    outer, inner = ((1,) * (rank - tensor.ndim) + tuple(tensor.shape) for tensor in (input, other))
    left = reshaped(input, [part for size in outer for part in (size, 1)])
    right = reshaped(other, [part for size in inner for part in (1, size)])
    return reshaped(left * right, [first * second for first, second in zip(outer, inner, strict=True)])


@operation
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """With no `dim`, along the first axis of size 3."""
    input, other = broadcast_tensors(input, other)
    axis = axis_of("cross", (*input.shape, 3).index(3) % (input.ndim or 1) if dim is None else dim, input.ndim)
    if input.shape[axis : axis + 1] != (3,):
        raise ShapeError(f"cross: needs an axis of size 3, got dim {dim} of shape {tuple(input.shape)}")
    return input.roll(-1, axis) * other.roll(1, axis) - input.roll(1, axis) * other.roll(-1, axis)
