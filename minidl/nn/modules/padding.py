"""Layers that pad the spatial axes. `padding` is one size, or (before, after) pairs from the last axis backwards."""

from minidl.nn import functional as F
from minidl.nn.functional.arguments import Sizes
from minidl.nn.modules.module import Layer
from minidl.nn.modules.utils import _ntuple
from minidl.tensor import Tensor


class _PadNd(Layer):
    rank: int
    mode = "constant"
    value: float | None = None

    def __init__(self, padding: Sizes) -> None:
        super().__init__(padding=_ntuple(2 * self.rank)(padding))

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self.mode, self.value)


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_PadNd):
    rank = 1


class ZeroPad2d(_PadNd):
    rank = 2


class ZeroPad3d(_PadNd):
    rank = 3


class ConstantPad1d(_ConstantPadNd):
    rank = 1


class ConstantPad2d(_ConstantPadNd):
    rank = 2


class ConstantPad3d(_ConstantPadNd):
    rank = 3


class ReflectionPad1d(_PadNd):
    rank, mode = 1, "reflect"


class ReflectionPad2d(_PadNd):
    rank, mode = 2, "reflect"


class ReflectionPad3d(_PadNd):
    rank, mode = 3, "reflect"


class ReplicationPad1d(_PadNd):
    rank, mode = 1, "replicate"


class ReplicationPad2d(_PadNd):
    rank, mode = 2, "replicate"


class ReplicationPad3d(_PadNd):
    rank, mode = 3, "replicate"


class CircularPad1d(_PadNd):
    rank, mode = 1, "circular"


class CircularPad2d(_PadNd):
    rank, mode = 2, "circular"


class CircularPad3d(_PadNd):
    rank, mode = 3, "circular"
