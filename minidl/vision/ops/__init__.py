"""Operators and small layers that vision models use."""

from minidl.namespaces import missing_names
from minidl.vision.ops.deform_conv import DeformConv2d, deform_conv2d
from minidl.vision.ops.layers import (
    Conv2dNormActivation,
    Permute,
    SqueezeExcitation,
    StochasticDepth,
    stochastic_depth,
)

__all__ = [
    "Conv2dNormActivation", "DeformConv2d", "Permute", "SqueezeExcitation", "StochasticDepth", "deform_conv2d",
    "stochastic_depth",
]  # fmt: skip

__getattr__ = missing_names(globals())
