"""Operators of our own, which let a forward graph save less. They have no kernels: each is put only where it is run
by minidl, and its result's description is taken from the node that it replaces.
"""

from typing import Any

import torch

_library = torch.library.Library("minidl_graph", "DEF")


def define(schema: str) -> Any:
    return getattr(torch.ops.minidl_graph, _library.define(schema)).default


_WINDOW = "int rank, int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode"

# The second result is each window's winning tap, in a byte, where ATen has an int64 position.
max_pool = define(f"max_pool(Tensor input, {_WINDOW}) -> (Tensor, Tensor)")
max_pool_backward = define(f"max_pool_backward(Tensor gradient, Tensor taps, SymInt[] size, {_WINDOW}) -> Tensor")

# ReLU, up to `limit` if there is one. The second result has a bit for each element whose gradient is 0, channels last.
relu = define("relu(Tensor input, int? limit) -> (Tensor, Tensor)")
relu_backward = define("relu_backward(Tensor gradient, Tensor stopped) -> Tensor")

batch_norm_output = define(
    "batch_norm_output(Tensor input, Tensor? weight, Tensor? bias, Tensor mean, Tensor inverse) -> Tensor"
)
group_norm_output = define(
    "group_norm_output(Tensor input, Tensor? weight, Tensor? bias, Tensor mean, Tensor inverse) -> Tensor"
)
