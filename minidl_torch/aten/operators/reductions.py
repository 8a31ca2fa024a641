"""Sums, extremes and softmax."""

from minidl import ops
from minidl_torch.aten.table import same_as

same_as(ops.sum, "sum sum.dim_IntList")
