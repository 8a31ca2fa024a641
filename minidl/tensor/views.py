"""The chain of views that leads from a storage to a tensor, and how to read and write through it.

Backends keep their real layout to themselves. The layouts here decide when a reshape is an alias, find the region that
a write lands in, and let a long chain be replaced by a short one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from minidl.core.dtypes import bool_
from minidl.core.primitives import Broadcast, Iota, Pad, Permute, Pointwise, Reshape, Scatter, Slice, View
from minidl.core.spec import Shape, Spec
from minidl.tensor.layouts import Layout, as_region, layout_after, new_layout, shape_after, steps_of, steps_to
from minidl.tensor.steps import Run, Steps, Strided, read
from minidl.tensor.strides import Strides, unless_row_major
from minidl.tensor.view_rules import Plan, diagonal, windows

_LONGEST_CHAIN = 16  # in views. Below it the steps stay as they were written, which suits the backend's layout best.


class ViewChain:
    """The views from a storage to a tensor. It never changes, and serves every storage of that shape and strides.

    `layout` is PyTorch's. `logical` is the one that the same views would have on a row-major storage. A reshape that
    only `logical` can express is a true alias all the same, and from there on the two are one.
    """

    __slots__ = (
        "added", "broadcasts", "depth", "layout", "logical", "may_copy", "overlaps", "rearranges", "steps", "strays",
        "strides",
    )  # fmt: skip

    def __init__(self, steps: Steps, layout: Layout, logical: Layout, may_copy: bool = False, depth: int = 0) -> None:
        self.steps, self.layout, self.logical, self.depth = steps, layout, logical, depth
        self.may_copy = may_copy  # a backend may have to copy even if its memory lies as PyTorch's would
        self.added: Steps = ()  # the steps of the last view
        self.strays = False  # the last view is a reshape for which PyTorch has to copy
        self.strides = unless_row_major(layout.shape, layout.strides)
        self.overlaps = 0 in layout.strides and layout.overlaps
        kinds = {type(view) for view, _ in steps}
        self.broadcasts = Broadcast in kinds
        self.rearranges = kinds <= {Reshape, Permute}  # it shows each element of the storage exactly once

    def read(self, run: Run, base: Any) -> Any:
        return read(run, self.steps, base)

    def restrided(self, strides: Strides | None) -> ViewChain:
        """The same elements, taken as memory of their own. For a result that nothing else is a view of."""
        return ViewChain(self.steps, new_layout(self.steps, self.layout.shape, strides), self.logical, True, self.depth)


@lru_cache(maxsize=1024)
def empty_chain(shape: Shape, strides: Strides | None) -> ViewChain:
    return ViewChain((), new_layout((), shape, strides), new_layout((), shape))


@lru_cache(maxsize=4096)
def extended(chain: ViewChain, rule: Callable[..., Plan], *arguments: Any) -> ViewChain | None:
    """The chain with one more view. None for a reshape that neither of its layouts can express."""
    views, layout = rule(chain.layout, *arguments)
    steps, logical, may_copy, depth = chain.steps, chain.logical, chain.may_copy, chain.depth + 1
    # These two are read through steps that PyTorch's layout may not be able to take.
    computed = rule is diagonal or rule is windows
    alike = layout is not None and not computed and logical == chain.layout
    shape, may_copy = logical.shape, may_copy or computed or layout is None
    for view in views:
        steps += steps_of(shape, view)
        shape = shape_after(shape, view)
        following = layout if alike else layout_after(logical, view)
        if following is None and layout is None:
            return None
        logical, may_copy = following or new_layout(steps, shape), may_copy or following is None
    added = steps[len(chain.steps) :]
    if depth > _LONGEST_CHAIN:
        steps, depth = steps_to(layout if layout is not None and layout.origin is not None else logical), 0
        may_copy = may_copy or any(type(view) in (Reshape, Strided) for view, _ in steps)
    result = ViewChain(steps, layout or logical, logical, may_copy, depth)
    result.added, result.strays = added, layout is None
    return result


def steps_between(base: ViewChain | None, chain: ViewChain) -> tuple[Steps, Steps]:
    """The way from one view of a storage to another: the steps to take, and those to take back first."""
    back = () if base is None else base.steps
    return (chain.steps[len(back) :], ()) if chain.steps[: len(back)] == back else (chain.steps, back)


def _inverse(order: tuple[int, ...]) -> Permute:
    return Permute(tuple(map(order.index, range(len(order)))))


def _into_region(layout: Layout | None) -> tuple[list[View], Slice] | None:
    """The box of the storage that holds just the layout's elements, after the views that give a value its shape."""
    if layout is None or layout.origin is None:
        return None
    steps, shape = layout.origin
    found = as_region(layout, shape) if [type(view) for view, _ in steps] in ([], [Permute]) else None
    if found is None:
        return None
    region, axes = found
    views = [Reshape(tuple(region.shape[axis] for axis in axes)), Permute(tuple(map(axes.index, sorted(axes))))]
    views.append(Reshape(region.shape))
    if steps:
        assert isinstance(steps[0][0], Permute)
        views.append(back := _inverse(steps[0][0].order))
        region = Slice(*[tuple(part[at] for at in back.order) for part in (region.start, region.step, region.shape)])
    return views, region


@lru_cache(maxsize=1024)
def _plan_write(chain: ViewChain) -> tuple[list[View], Slice | None] | None:
    """The views that give a value the shape of a region, and that region. None if no box holds just these elements."""
    steps, shape = list(chain.steps), chain.layout.shape
    undo: list[View] = []
    while steps and type(steps[-1][0]) not in (Slice, Strided) and math.prod(steps[-1][1]) == math.prod(shape):
        view, shape = steps.pop()
        undo.append(_inverse(view.order) if isinstance(view, Permute) else Reshape(shape))
    if not steps:
        return undo, None
    if len(steps) == 1 and isinstance(steps[0][0], Slice):
        return undo, steps[0][0]
    layout: Layout | None = new_layout((), steps[0][1])
    for view, _ in steps:
        layout = layout and layout_after(layout, view)
    found = _into_region(layout)
    return _into_region(chain.layout) if found is None else (undo + found[0], found[1])


def locate_write(run: Run, base: Any, spec: Spec, chain: ViewChain | None, value: Any) -> tuple[Any, Slice | None]:
    """Turns a write of `value` through `chain` into a write to a region of `base`, or to all of it."""
    if chain is None:
        return value, None
    plan = _plan_write(chain)
    if plan is not None:
        for view in plan[0]:
            (value,) = run(view, value)
        return value, plan[1]
    # Send the elements' positions through the chain, and scatter.
    flat = Reshape((math.prod(chain.layout.shape),))
    positions = chain.read(run, *run(Reshape(spec.shape), *run(Iota(spec.size))))
    scattered = run(
        Scatter(0, "set", in_range=True), *run(Reshape((spec.size,)), base), *run(flat, positions), *run(flat, value)
    )
    return run(Reshape(spec.shape), *scattered)[0], None


def with_region(run: Run, base: Any, spec: Spec, region: Slice, value: Any) -> Any:
    """A new array: `base`, with `value` in `region`."""
    inside = run(Broadcast(region.shape), *run(Pointwise("cast", bool_), True))
    mask, padded = run(Pad(region, spec.shape, False), *inside), run(Pad(region, spec.shape), value)
    return run(Pointwise("where", spec.dtype), *mask, *padded, base)[0]
