"""A tensor as text, in PyTorch's style."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.autograd.modes import modes
from minidl.core import dtypes
from minidl.tensor.declaration import Tensor

_PREFIX = "tensor("
_IMPLIED_DTYPES = (dtypes.float32, dtypes.int64, dtypes.bool_)
_options: dict[str, Any] = {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80, "sci_mode": None}


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    *,
    sci_mode: bool | None = None,
) -> None:
    """Sets the digits shown, the size above which the middle is left out, what is kept then, and the line width."""
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth}
    _options.update({name: value for name, value in given.items() if value is not None}, sci_mode=sci_mode)


def _shown(array: np.ndarray) -> np.ndarray:
    edge = _options["edgeitems"]
    if array.size > _options["threshold"]:
        for axis, size in enumerate(array.shape):
            if size > 2 * edge:
                array = array.take([*range(edge), *range(size - edge, size)], axis)
    return array.ravel()


def _float_style(values: np.ndarray) -> Callable[[Any], str]:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)]).astype(np.float64)
    whole, scientific = bool((sizes == np.ceil(sizes)).all()), _options["sci_mode"]
    if scientific is None:
        scientific = sizes.size and (sizes.max() > 1000 * sizes.min() or sizes.max() > 1e8 or sizes.min() < 1e-4)
    style = f".{_options['precision']}e" if scientific else "#.0f" if whole else f".{_options['precision']}f"
    return lambda value: format(float(value), style)


def _format_values(array: np.ndarray) -> str:
    shown = _shown(array)
    style = _float_style(shown) if array.dtype.kind == "f" else str
    width = max((len(style(value)) for value in shown if np.isfinite(value)), default=0)
    return np.array2string(
        array,
        max_line_width=_options["linewidth"],
        threshold=_options["threshold"],
        edgeitems=_options["edgeitems"],
        separator=", ",
        prefix=_PREFIX,
        formatter={"all": lambda value: style(value).rjust(width)},
    )


def format_tensor(tensor: Tensor) -> str:
    traced = modes.tracer is not None and not modes.tracer.has_values
    parts = ["<traced>" if traced else _format_values(tensor._values("repr()"))]
    if not tensor.is_cpu:
        parts.append(f"device='{tensor.device}'")
    if traced or (tensor.numel() == 0 and tensor.ndim != 1):
        parts.append(f"size={tensor.shape}")
    if tensor.dtype not in _IMPLIED_DTYPES or (tensor.numel() == 0 and tensor.dtype is not dtypes.float32):
        parts.append(f"dtype={tensor.dtype}")
    if tensor.requires_grad:
        parts.append("requires_grad=True" if tensor.is_leaf else f"grad_fn={tensor.grad_fn}")
    return f"{_PREFIX}{', '.join(parts)})"
