"""Max pooling on [N, C, *spatial]. `ceil_mode` is a window with more padding after."""

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.geometry import Window
from minidl.core.primitives.base import Primitive, require_shape, with_fields
from minidl.core.spec import Spec


def tap_dtype(window: Window) -> DType:
    return dtypes.uint8 if window.taps <= 256 else dtypes.int32


@with_fields
class MaxPool(Primitive):
    """Gives each window's maximum, and the row-major number of the tap that held it.

    Padding never wins. Of equal values the first wins, and of NaNs the last, as in PyTorch.
    """

    window: Window

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        (source,) = operands
        require_shape("max_pool", "the input", source, (*source.shape[:2], *self.window.input_size))
        shape = (*source.shape[:2], *self.window.output_size)
        return Spec(shape, source.dtype), Spec(shape, tap_dtype(self.window))


@with_fields
class MaxPoolGrad(Primitive):
    """(output gradient, taps) -> input gradient: each value is added to the cell that its tap names."""

    window: Window

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        gradient, taps = operands
        require_shape("max_pool", "the gradient", gradient, (*gradient.shape[:2], *self.window.output_size))
        require_shape("max_pool", "the taps", taps, gradient.shape)
        return (Spec((*gradient.shape[:2], *self.window.input_size), gradient.dtype),)
