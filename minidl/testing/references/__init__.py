"""What each primitive should give, worked out slowly and plainly in float64. No backend is used."""

from typing import Any

import numpy as np

from minidl.core import dtypes, primitives
from minidl.core.primitives import Primitive
from minidl.core.spec import Spec
from minidl.testing.references import arithmetic, attention, movement, products
from minidl.testing.tolerances import Expected

_RULES: dict[type[Primitive], Any] = {
    primitives.Pointwise: arithmetic.pointwise,
    primitives.Reduce: arithmetic.reduce,
    primitives.Iota: arithmetic.iota,
    primitives.RandomBits: arithmetic.random_bits,
    primitives.Reshape: movement.reshape,
    primitives.Permute: movement.permute,
    primitives.Broadcast: movement.broadcast,
    primitives.Slice: movement.sliced,
    primitives.Pad: movement.pad,
    primitives.Concat: movement.concat,
    primitives.Gather: movement.gather,
    primitives.Scatter: movement.scatter,
    primitives.Resample: movement.resample,
    primitives.Sort: movement.sort,
    primitives.Nonzero: movement.nonzero,
    primitives.Matmul: products.matmul,
    primitives.Conv: products.conv,
    primitives.ConvInputGrad: products.conv_input_grad,
    primitives.ConvWeightGrad: products.conv_weight_grad,
    primitives.Attention: attention.attention,
    primitives.AttentionGrad: attention.attention_grad,
    primitives.MaxPool: products.max_pool,
    primitives.MaxPoolGrad: products.max_pool_grad,
}


def spec_of(array: np.ndarray) -> Spec:
    return Spec(array.shape, dtypes.from_numpy(array.dtype))


@np.errstate(all="ignore")
def reference(primitive: Primitive, *operands: Any) -> list[Expected]:
    """The expected results of `primitive` on host arrays and numbers, each with the error it may have."""
    results = _RULES[type(primitive)](primitive, *operands)
    return results if isinstance(results, list) else [results]
