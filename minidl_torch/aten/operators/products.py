"""Matrix products and convolutions."""

from minidl.core.primitives import Matmul
from minidl.tensor import Tensor, apply
from minidl_torch.aten.table import Call, translates


@translates("mm bmm")
def _product(call: Call, left: Tensor, right: Tensor) -> Tensor:
    return apply(Matmul(call.precisions.matmul), left, right)[0]
