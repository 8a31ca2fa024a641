"""The backend's methods, and the table from each primitive to the function that runs it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core import dtypes, primitives
from minidl.core.backend import Backend
from minidl.core.primitives import Primitive, Slice
from minidl.core.spec import Spec
from minidl.numpy_backend import (
    collectives,
    dlpack,
    indexing,
    movement,
    pointwise,
    pooling,
    products,
    reductions,
    sequences,
)


def _run(primitive: Primitive, *operands: Any) -> tuple[np.ndarray, ...]:
    results = RULES[type(primitive)](primitive, *operands)
    return results if isinstance(results, tuple) else (results,)


def _composed(primitive: Any, *operands: Any) -> tuple[np.ndarray, ...]:
    specs = [Spec(operand.shape, dtypes.from_numpy(operand.dtype)) for operand in operands]
    return tuple(primitive.compose(_run, specs, operands))


RULES: dict[type[Primitive], Callable[..., Any]] = {
    primitives.Pointwise: pointwise.pointwise,
    primitives.Reduce: reductions.reduce,
    primitives.Iota: sequences.iota,
    primitives.RandomBits: sequences.random_bits,
    primitives.Reshape: movement.reshape,
    primitives.Permute: movement.permute,
    primitives.Broadcast: movement.broadcast,
    primitives.Slice: movement.sliced,
    primitives.Pad: movement.pad,
    primitives.Concat: movement.concat,
    primitives.PackBits: movement.pack_bits,
    primitives.UnpackBits: movement.unpack_bits,
    primitives.Gather: indexing.gather,
    primitives.Scatter: indexing.scatter,
    primitives.Sort: indexing.sort,
    primitives.Nonzero: indexing.nonzero,
    primitives.Matmul: products.matmul,
    primitives.Conv: products.conv,
    primitives.ConvInputGrad: products.conv_input_grad,
    primitives.ConvWeightGrad: products.conv_weight_grad,
    primitives.Attention: _composed,
    primitives.AttentionGrad: _composed,
    primitives.Resample: _composed,
    primitives.MaxPool: pooling.max_pool,
    primitives.MaxPoolGrad: pooling.max_pool_grad,
    primitives.Collective: collectives.collective,
}


class NumpyBackend(Backend):
    """Convolutions and pools leave their results channels-last in memory, and other primitives keep that order."""

    name = "numpy"
    runs_attention = runs_resampling = True

    def __init__(self) -> None:
        # Freeing one large block teaches glibc's malloc to keep smaller ones, so steps reuse their pages.
        np.empty(31 << 20, np.uint8)

    def from_host(self, array: np.ndarray) -> np.ndarray:
        return array if array.flags.writeable else array.copy()

    def to_host(self, buffer: np.ndarray) -> np.ndarray:
        return buffer

    @np.errstate(all="ignore")  # inf and NaN are results, not accidents
    def run(self, primitive: Primitive, *operands: Any) -> tuple[np.ndarray, ...]:
        return _run(primitive, *operands)

    def write(self, target: np.ndarray, source: np.ndarray, region: Slice | None = None) -> None:
        if region is not None:
            target = movement.sliced(region, target)
        np.copyto(target, source.copy() if np.may_share_memory(target, source) else source)

    def connect(self, ranks: primitives.collectives.Ranks, transport: str | None) -> str:
        return "mpi"

    def dlpack_device(self) -> tuple[int, int]:
        return dlpack.HOST

    def to_dlpack(self, buffer: np.ndarray, **options: Any) -> Any:
        return dlpack.export(buffer, **options)

    def from_dlpack(self, source: Any) -> tuple[np.ndarray, Spec]:
        array = dlpack.adopt(source)
        return array, Spec(array.shape, dtypes.from_numpy(array.dtype))
