"""Matrix products, and the choice of a routine for each convolution pass."""

from types import ModuleType

import numpy as np

from minidl.core.geometry import ConvGeometry, Window
from minidl.core.primitives import Conv, ConvInputGrad, ConvWeightGrad, Matmul
from minidl.core.spec import Shape
from minidl.numpy_backend import dense_conv, depthwise_conv
from minidl.numpy_backend.layout import channels_first, channels_last, widened
from minidl.numpy_backend.pointwise import with_long_rows


def _for_blas(matrix: np.ndarray) -> np.ndarray:
    """NumPy would multiply anything else in a plain loop, with one sequential sum."""
    matrix = widened(matrix)
    return matrix if min(matrix.strides[-2:]) == matrix.itemsize and matrix.flags.aligned else matrix.copy()


def matmul(primitive: Matmul, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (_for_blas(left) @ _for_blas(right)).astype(left.dtype, copy=False)


def _routines(groups: int, group_in_channels: int) -> ModuleType:
    return depthwise_conv if groups > 1 and group_in_channels == 1 else dense_conv


def _is_empty(geometry: ConvGeometry) -> bool:
    return 0 in geometry.input_shape or 0 in geometry.output_shape


def _zeros(shape: Shape, like: np.ndarray) -> np.ndarray:
    return channels_last(np.zeros(shape, like.dtype))


def _finish(result: np.ndarray, bias: np.ndarray | None, like: np.ndarray) -> np.ndarray:
    if bias is not None:
        result += with_long_rows(widened(bias).reshape((1,) * (result.ndim - 1) + bias.shape), result.shape)
    return channels_first(result, like.dtype)


def _forward(source: np.ndarray, weight: np.ndarray, window: Window, groups: int) -> np.ndarray:
    return _routines(groups, weight.shape[-1]).forward(source, weight, window, groups)


def conv(primitive: Conv, source: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    geometry = primitive.geometry
    if _is_empty(geometry):
        return _finish(_zeros(geometry.output_shape, source), bias, source)
    result = _forward(channels_last(source), channels_last(weight), geometry.window, geometry.groups)
    return _finish(result, bias, source)


def conv_weight_grad(primitive: ConvWeightGrad, source: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    geometry = primitive.geometry
    if _is_empty(geometry):
        return np.zeros(geometry.weight_shape, source.dtype)
    routines = _routines(geometry.groups, geometry.group_in_channels)
    result = routines.weight_grad(channels_last(source), channels_last(gradient), geometry.window, geometry.groups)
    return channels_first(result, source.dtype)


def conv_input_grad(
    primitive: ConvInputGrad, gradient: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None
) -> np.ndarray:
    geometry = primitive.geometry
    window, groups = geometry.window, geometry.groups
    if _is_empty(geometry):
        return _finish(_zeros(geometry.input_shape, gradient), bias, gradient)
    source, filters = channels_last(gradient), channels_last(weight)
    if _mirroring_pays(geometry) and np.isfinite(filters).all():  # it pads with zeros, and 0 * inf would spread
        result = _forward(source, _mirrored_filter(filters, groups), _mirrored_window(window), groups)
    else:
        result = _routines(groups, geometry.group_in_channels).input_grad(source, filters, window, groups)
    return _finish(result, bias, gradient)


def _mirroring_pays(geometry: ConvGeometry) -> bool:
    """With stride 1 the input gradient is a forward convolution. That copies output channels, not input ones."""
    return (
        max(geometry.window.stride) == 1
        and geometry.out_channels <= 2 * geometry.in_channels
        and (geometry.group_in_channels > 1 or geometry.group_out_channels == 1)
    )


def _mirrored_filter(weight: np.ndarray, groups: int) -> np.ndarray:
    """[K, *kernel, C / groups] as [C, *kernel, K / groups], with the taps reversed."""
    swapped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, -1)
    return np.flip(swapped, tuple(range(2, weight.ndim))).reshape(-1, *swapped.shape[2:])


def _mirrored_window(window: Window) -> Window:
    padding = tuple((axis.span - 1 - axis.before, axis.span - 1 - axis.after) for axis in window.axes)
    return Window(window.output_size, window.kernel, window.stride, padding, window.dilation)
