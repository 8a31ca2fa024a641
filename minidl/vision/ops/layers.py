"""Small layers that the models share."""

from collections.abc import Callable, Sequence

from minidl import nn, ops
from minidl.core import dtypes
from minidl.core.geometry import per_axis
from minidl.nn.functional.arguments import Sizes, require_choice
from minidl.tensor import Tensor
from minidl.tracing import composite

MakeLayer = Callable[..., nn.Module]


class Conv2dNormActivation(nn.Sequential):
    """By default it pads to keep the size, and has a bias only if it has no norm."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes | str | None = None,
        groups: int = 1,
        norm_layer: MakeLayer | None = nn.BatchNorm2d,
        activation_layer: MakeLayer | None = nn.ReLU,
        dilation: Sizes = 1,
        inplace: bool | None = True,
        bias: bool | None = None,
    ) -> None:
        if padding is None:
            name = "Conv2dNormActivation"
            axes = zip(
                per_axis(name, "kernel_size", kernel_size, 2), per_axis(name, "dilation", dilation, 2), strict=True
            )
            padding = tuple((size - 1) // 2 * gap for size, gap in axes)
        bias = norm_layer is None if bias is None else bias
        super().__init__(nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias))
        if norm_layer is not None:
            self.append(norm_layer(out_channels))
        if activation_layer is not None:
            self.append(activation_layer() if inplace is None else activation_layer(inplace=inplace))
        self.out_channels = out_channels


class SqueezeExcitation(nn.Module):
    """Scales each channel by a gate that is computed from the means of all channels."""

    def __init__(
        self,
        input_channels: int,
        squeeze_channels: int,
        activation: MakeLayer = nn.ReLU,
        scale_activation: MakeLayer = nn.Sigmoid,
    ) -> None:
        super().__init__()
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc1 = nn.Conv2d(input_channels, squeeze_channels, 1)
        self.fc2 = nn.Conv2d(squeeze_channels, input_channels, 1)
        self.activation, self.scale_activation = activation(), scale_activation()

    def forward(self, input: Tensor) -> Tensor:
        return input * self.scale_activation(self.fc2(self.activation(self.fc1(self.avgpool(input)))))


class Permute(nn.Module):
    def __init__(self, dims: Sequence[int]) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)


@composite
def _dropped(input: Tensor, p: float, draws: int) -> Tensor:
    kept = ops.rand((draws, *(1,) * (input.ndim - 1)), dtype=dtypes.float32, device=input.device) >= p
    return input * kept * (1 / (1 - p) if p < 1 else 0.0)


def stochastic_depth(input: Tensor, p: float, mode: str, training: bool = True) -> Tensor:
    """Zeroes each sample ("row") or the whole "batch" with probability p, and divides the rest by 1 - p."""
    require_choice("stochastic_depth", "mode", mode, ("batch", "row"))
    if not 0 <= p <= 1:
        raise ValueError(f"stochastic_depth: the probability p must be between 0 and 1, got {p}")
    return _dropped(input, p, len(input) if mode == "row" else 1) if training and p else input


class StochasticDepth(nn.Module):
    def __init__(self, p: float, mode: str) -> None:
        super().__init__()
        self.p, self.mode = p, mode

    def forward(self, input: Tensor) -> Tensor:
        return stochastic_depth(input, self.p, self.mode, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}, mode={self.mode}"
