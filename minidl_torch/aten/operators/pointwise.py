"""Operators that work element by element."""

from minidl import ops
from minidl_torch.aten.table import same_as

same_as(ops.add, "add.Tensor")
same_as(ops.mul, "mul.Tensor")
same_as(ops.relu, "relu")
same_as(lambda gradient, input, limit: ops.where(input <= limit, 0, gradient), "threshold_backward")
