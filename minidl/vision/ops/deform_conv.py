"""Deformable convolution: columns read at learned offsets, and then a matrix product."""

from minidl import nn
from minidl.amp import autocast
from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.geometry import ConvGeometry, conv_geometry, per_axis
from minidl.nn import init
from minidl.nn.functional.arguments import Sizes, require_float
from minidl.ops.calling import checks_tensors
from minidl.tensor import Tensor
from minidl.tensor.autocast import autocast_dtype
from minidl.tracing import composite
from minidl.vision.ops.deform_columns import DeformColumns

NAME = "deform_conv2d"


def _geometry(input: Tensor, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes) -> ConvGeometry:
    if (
        input.ndim != 4
        or weight.ndim != 4
        or 0 in (input.shape[1], weight.shape[1])
        or input.shape[1] % weight.shape[1]
    ):
        raise ShapeError(
            f"{NAME}: takes an input [N, C, H, W] and a weight [K, C / groups, height, width], "
            f"got input {tuple(input.shape)} and weight {tuple(weight.shape)}"
        )
    padding, groups = per_axis(NAME, "padding", padding, 2), input.shape[1] // weight.shape[1]
    return conv_geometry(NAME, tuple(input.shape), tuple(weight.shape), stride, padding, dilation, groups)


def _check_shapes(geometry: ConvGeometry, offset: Tensor, mask: Tensor | None, bias: Tensor | None) -> None:
    batch, taps, (height, width) = geometry.batch, geometry.window.taps, geometry.window.output_size
    groups = offset.shape[1] // (2 * taps) if offset.ndim == 4 else 0
    if not groups or geometry.in_channels % groups or offset.shape != (batch, 2 * taps * groups, height, width):
        raise ShapeError(
            f"{NAME}: offset must be ({batch}, {2 * taps} * offset groups, {height}, {width}), with groups that divide "
            f"the {geometry.in_channels} input channels, got {tuple(offset.shape)}"
        )
    shapes = ("mask", mask, (batch, taps * groups, height, width)), ("bias", bias, (geometry.out_channels,))
    for label, tensor, shape in shapes:
        if tensor is not None and tensor.shape != shape:
            raise ShapeError(f"{NAME}: {label} must be {shape}, got {tuple(tensor.shape)}")


@composite
def _product(columns: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry) -> Tensor:
    groups, window, (filters, channels) = geometry.groups, geometry.window, weight.shape[:2]
    pixels, depth = geometry.batch * window.output_size[0] * window.output_size[1], window.taps * channels
    rows = columns.reshape(pixels, window.taps, groups, channels).permute(2, 0, 1, 3).reshape(groups, pixels, depth)
    product = rows @ weight.permute(0, 2, 3, 1).reshape(groups, filters // groups, depth).mT
    if bias is not None:
        product = product + bias.reshape(groups, 1, filters // groups)
    return product.transpose(0, 1).reshape(geometry.batch, *window.output_size, filters).permute(0, 3, 1, 2)


def _full_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (dtypes.float16, dtypes.bfloat16) else tensor


@checks_tensors
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0),
    dilation: Sizes = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution whose taps are moved by `offset` and, in version 2, weighted by `mask`.

    `offset` is [N, offset groups * taps * 2, H', W'], as pairs of (down, right) in pixels, and `mask` is
    [N, offset groups * taps, H', W']. Under autocast it computes in float32, and returns the input's dtype.
    """
    require_float(NAME, input)
    if autocast_dtype(input) is not None:
        wide = [None if tensor is None else _full_precision(tensor) for tensor in (input, offset, weight, bias, mask)]
        with autocast(input.device.type, enabled=False):
            return deform_conv2d(*wide[:4], stride, padding, dilation, wide[4]).to(input.dtype)  # type: ignore
    for label, tensor in (("offset", offset), ("weight", weight), ("bias", bias), ("mask", mask)):
        if tensor is not None and tensor.dtype is not input.dtype:
            raise DTypeError(f"{NAME}: {label} must be {input.dtype.name} like the input, got {tensor.dtype.name}")
    geometry = _geometry(input, weight, stride, padding, dilation)
    _check_shapes(geometry, offset, mask, bias)
    return _product(DeformColumns.apply(input, offset, mask, geometry.window), weight, bias, geometry).contiguous()


class DeformConv2d(nn.Module):
    """`deform_conv2d` with its weight and bias. The offsets and the mask come from layers of your own."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        plain = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = plain.kernel_size, plain.stride, plain.dilation
        self.padding = per_axis("DeformConv2d", "padding", padding, 2)
        self.weight, self.bias = plain.weight, plain.bias

    def reset_parameters(self) -> None:
        init.default_uniform_(self.weight, self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        settings = (f"{key}={getattr(self, key)}" for key in ("kernel_size", "stride", "padding", "dilation", "groups"))
        return f"{self.in_channels}, {self.out_channels}, {', '.join(settings)}, bias={self.bias is not None}"
