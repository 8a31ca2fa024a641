"""Pooling layers."""

from collections.abc import Sequence

from minidl.nn import functional as F
from minidl.nn.functional.arguments import OutputSize, Sizes
from minidl.nn.modules.module import FunctionLayer
from minidl.tensor import Tensor


class _MaxPoolNd(FunctionLayer):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=kernel_size if stride is None else stride,
            padding=padding,
            dilation=dilation,
            return_indices=return_indices,
            ceil_mode=ceil_mode,
        )


class _AvgPoolNd(FunctionLayer):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            stride=kernel_size if stride is None else stride,
            padding=padding,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            divisor_override=divisor_override,
        )


class _MaxUnpoolNd(FunctionLayer):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__(kernel_size=kernel_size, stride=kernel_size if stride is None else stride, padding=padding)

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return super().forward(input, indices, output_size=output_size)


class _AdaptiveAvgPoolNd(FunctionLayer):
    def __init__(self, output_size: OutputSize) -> None:
        super().__init__(output_size=output_size)


class _AdaptiveMaxPoolNd(FunctionLayer):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size=output_size, return_indices=return_indices)


class MaxPool1d(_MaxPoolNd, function=F.max_pool1d):
    pass


class MaxPool2d(_MaxPoolNd, function=F.max_pool2d):
    pass


class MaxPool3d(_MaxPoolNd, function=F.max_pool3d):
    pass


class MaxUnpool1d(_MaxUnpoolNd, function=F.max_unpool1d):
    pass


class MaxUnpool2d(_MaxUnpoolNd, function=F.max_unpool2d):
    pass


class MaxUnpool3d(_MaxUnpoolNd, function=F.max_unpool3d):
    pass


class AvgPool1d(_AvgPoolNd, function=F.avg_pool1d):
    pass


class AvgPool2d(_AvgPoolNd, function=F.avg_pool2d):
    pass


class AvgPool3d(_AvgPoolNd, function=F.avg_pool3d):
    pass


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd, function=F.adaptive_avg_pool1d):
    pass


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd, function=F.adaptive_avg_pool2d):
    pass


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd, function=F.adaptive_avg_pool3d):
    pass


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd, function=F.adaptive_max_pool1d):
    pass


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd, function=F.adaptive_max_pool2d):
    pass


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd, function=F.adaptive_max_pool3d):
    pass
