"""minidl's GPU backend, and its convolution kernels on plain CuPy arrays. CuPy is imported at the first call."""

from minidl.core.switches import set_float32_conv_precision
from minidl_cupy.kernels.conv.api import conv_algorithms, conv_forward, conv_input_grad, conv_weight_grad, explain_conv
from minidl_cupy.kernels.conv.autotune import set_autotune

__all__ = [
    "conv_algorithms",
    "conv_forward",
    "conv_input_grad",
    "conv_weight_grad",
    "explain_conv",
    "set_autotune",
    "set_float32_conv_precision",
]
