"""Convolutions and their transposes, in 1 to 3 dimensions."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from minidl.core.errors import ShapeError
from minidl.core.geometry import ConvGeometry, Window, conv_geometry, integer, per_axis
from minidl.core.primitives import Conv, ConvInputGrad, ConvPass, Precision
from minidl.core.spec import Shape
from minidl.core.switches import switches
from minidl.nn.functional.arguments import Sizes, family, frozen, with_batch
from minidl.nn.functional.integer_windows import integer_convolution
from minidl.ops.calling import require_tensor
from minidl.tensor import Tensor, apply
from minidl.tensor.autocast import autocast_operand, lasting_copy
from minidl.tracing import composite


def _require_weight_rank(name: str, weight: Shape, rank: int) -> None:
    if len(weight) != rank + 2:
        raise ShapeError(f"{name}: weight must have {rank + 2} axes, got shape {weight}")


@lru_cache(maxsize=4096, typed=True)
def forward_pass(name: str, input: Shape, weight: Shape, precision: Precision, *settings: Any) -> Conv:
    _require_weight_rank(name, weight, len(input) - 2)
    return Conv(conv_geometry(name, input, weight, *settings), precision)


@lru_cache(maxsize=4096, typed=True)
def transposed_pass(
    name: str, input: Shape, weight: Shape, precision: Precision, groups: int, *settings: Sizes
) -> ConvInputGrad:
    """The input gradient of the convolution that would take our output to our input."""
    rank = len(input) - 2
    _require_weight_rank(name, weight, rank)
    labels = ("stride", "padding", "output_padding", "dilation")
    stride, padding, extra, dilation = (per_axis(name, *pair, rank) for pair in zip(labels, settings, strict=True))
    if integer(name, "groups", groups) < 1 or weight[0] % groups:
        raise ShapeError(f"{name}: groups must be a positive divisor of axis 0 of weight {weight}, got groups={groups}")
    if input[1] != weight[0]:
        raise ShapeError(f"{name}: weight {weight} needs {weight[0]} input channels, got input {input}")
    if any(not 0 <= more < max(step, gap, 1) for more, step, gap in zip(extra, stride, dilation, strict=True)):
        raise ShapeError(
            f"{name}: output_padding must be 0 or more, and below either stride {stride} or dilation {dilation}, "
            f"got {extra}"
        )
    sizes, pairs = [], []
    for size, kernel, step, side, more, gap in zip(
        input[2:], weight[2:], stride, padding, extra, dilation, strict=True
    ):
        sizes.append((size - 1) * step - 2 * side + (kernel - 1) * gap + 1 + more)
        # A whole stride of output padding would make room for one window too many, so it is cropped away.
        pairs.append((side, side if more < step else side - more))
    window = Window(tuple(sizes), weight[2:], stride, tuple(pairs), dilation)
    window.check(name)
    if min(sizes) < 1:
        raise ShapeError(f"{name}: padding {padding} leaves an output of size {tuple(sizes)} for input {input}")
    return ConvInputGrad(ConvGeometry(input[0], weight[1] * groups, weight[0], groups, window), precision)


@composite
def _convolution(
    primitive: ConvPass, input: Tensor, weight: Tensor, weight_copy: Any, bias: Any, bias_copy: Any
) -> Tensor:
    """As one program, backward is one too: both gradients, and the casts that autocast adds to them."""
    if input.dtype.kind == "integer":
        return integer_convolution(primitive, input, weight, bias)
    operands = [autocast_operand(input, None), autocast_operand(weight, weight_copy)]
    return apply(primitive, *operands, *([] if bias is None else [autocast_operand(bias, bias_copy)]))[0]


def _run(
    plan: Callable[..., ConvPass], name: str, rank: int, input: Tensor, weight: Tensor, bias: Any, *settings: Any
) -> Tensor:
    if not isinstance(weight, Tensor) or not (bias is None or isinstance(bias, Tensor)):
        require_tensor(name, "weight", weight)
        require_tensor(name, "bias", bias)
    if not isinstance(input, Tensor) or len(input._spec.shape) != rank + 2:
        return _run(plan, name, rank, with_batch(name, input, rank)[0], weight, bias, *settings).squeeze(0)
    if list in map(type, settings):
        settings = tuple(map(frozen, settings))
    primitive = plan(name, input._spec.shape, weight._spec.shape, switches.conv_precision, *settings)
    return _convolution(primitive, input, weight, lasting_copy(weight), bias, lasting_copy(bias))


def convolution(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """The settings are stride, padding, dilation and groups."""
    return _run(forward_pass, f"conv{rank}d", rank, input, weight, bias, *settings)


def transposed_convolution(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """The settings are groups, stride, padding, output padding and dilation."""
    return _run(transposed_pass, f"conv_transpose{rank}d", rank, input, weight, bias, *settings)


def _conv(rank: int) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: str | Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """Correlates [N, C, *spatial] with a weight of [K, C / groups, *kernel]. N may be absent."""
        return convolution(rank, input, weight, bias, stride, padding, dilation, groups)

    return conv


def _conv_transpose(rank: int) -> Callable[..., Tensor]:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """A convolution's input gradient, on [N, C, *spatial] and a weight of [C, K / groups, *kernel]."""
        return transposed_convolution(rank, input, weight, bias, groups, stride, padding, output_padding, dilation)

    return conv_transpose


conv1d, conv2d, conv3d = family("conv", _conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = family("conv_transpose", _conv_transpose)
