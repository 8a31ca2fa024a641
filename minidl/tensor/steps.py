"""The steps that a view is made of, and how values are read through them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core.dtypes import int64
from minidl.core.primitives import Gather, Iota, Pointwise, Reshape, View
from minidl.core.primitives.base import with_size
from minidl.core.spec import Shape

Run = Callable[..., tuple[Any, ...]]  # a backend's `run` on buffers, a tracer's on values, or `apply` on tensors


@dataclass(frozen=True)
class Strided:
    """Puts axes of `sizes` in the place of one. Their index i reads `start + sum(i * strides)`, so reads may repeat.

    No backend sees it: it is read by a gather.
    """

    axis: int
    start: int
    sizes: Shape
    strides: tuple[int, ...]

    name = "Strided"

    def result(self, source: Shape) -> Shape:
        return (*source[: self.axis], *self.sizes, *source[self.axis + 1 :])

    def index(self, run: Run, rank: int) -> Any:
        index = self.start
        for at, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
            (counts,) = run(Reshape(with_size((1,) * len(self.sizes), at, size)), *run(Iota(size)))
            (index,) = run(Pointwise("add", int64), *run(Pointwise("mul", int64), counts, stride), index)
        return run(Reshape(with_size((1,) * rank, self.axis, math.prod(self.sizes))), index)[0]


Step = tuple[View | Strided, Shape]  # a view, and the shape that it is taken of
Steps = tuple[Step, ...]


def read(run: Run, steps: Sequence[Step], base: Any) -> Any:
    for view, source in steps:
        if type(view) is Strided:
            (base,) = run(Gather(view.axis), base, view.index(run, len(source)))
            view = Reshape(view.result(source))
        (base,) = run(view, base)
    return base
