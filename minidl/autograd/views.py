"""How tensors go forward, and their gradients back, through the steps of a view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from minidl.autograd.rules import filled, reshape, transpose_view
from minidl.core.primitives import Scatter
from minidl.core.primitives.base import with_size
from minidl.tensor import dispatch
from minidl.tensor.declaration import Tensor
from minidl.tensor.steps import Run, Step, Strided, read


def _run_beside(tensor: Tensor) -> Run:
    return partial(dispatch.apply, backend=tensor._backend)


def read_tensor(steps: Sequence[Step], base: Tensor) -> Tensor:
    return read(_run_beside(base), steps, base)


def transpose(steps: Sequence[Step], grad: Tensor) -> Tensor:
    """The gradient of what `steps` were taken of."""
    for view, source in reversed(steps):
        if isinstance(view, Strided):
            run, values = _run_beside(grad), reshape(grad, with_size(source, view.axis, math.prod(view.sizes)))
            (grad,) = run(Scatter(view.axis, "add"), filled(grad, source, 0), view.index(run, len(source)), values)
        else:
            grad = transpose_view(view, source, grad)
    return grad
