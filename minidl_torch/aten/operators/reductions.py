"""Sums, extremes, variances and norms."""

from collections.abc import Sequence

from minidl import ops
from minidl.core.dtypes import DType
from minidl.tensor import Tensor
from minidl_torch.aten.table import Call, same_as, translates

same_as(ops.sum, "sum sum.dim_IntList")
same_as(ops.mean, "mean mean.dim")
same_as(ops.prod, "prod prod.dim_int")
same_as(ops.amax, "amax")
same_as(ops.amin, "amin")
same_as(ops.max, "max max.dim")
same_as(ops.min, "min min.dim")
same_as(ops.argmax, "argmax")
same_as(ops.argmin, "argmin")
same_as(ops.any, "any any.dim")
same_as(ops.all, "all all.dim")
same_as(ops.logsumexp, "logsumexp")

for _name in ("var", "std", "var_mean", "std_mean"):
    same_as(getattr(ops, _name), f"{_name}.correction")


@translates("linalg_vector_norm")
def _vector_norm(
    call: Call,
    input: Tensor,
    ord: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    return ops.norm(input, ord, dim, keepdim, dtype)
