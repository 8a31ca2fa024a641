"""A matrix product as plain data."""

import math
from typing import NamedTuple

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.primitives import Precision
from minidl.core.spec import Shape
from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import Fields, Pointer, TensorMap
from minidl_cupy.tuning.problem import OUTPUT, Epilogue

WORK = header("kernels/matmul/work.cuh")
_EPILOGUE = header("kernels/kit/epilogue.cuh")


class Matrix(NamedTuple):
    """An operand as it lies. Strides count elements, and are 0 where it is broadcast."""

    pointer: Pointer
    transposed: bool  # whether its rows in memory run along M or N, and not along K
    pitch: int
    batch_strides: Shape = ()
    misalignment: int = 0  # its address, modulo 16
    is_padded: bool = False  # whether zeros fill each row up to whole 16 bytes

    def alignment(self, dtype: DType) -> int:
        """The bytes, up to 16, to which every row is aligned."""
        return math.gcd(16, self.misalignment, dtype.itemsize * math.gcd(self.pitch, *self.batch_strides))

    def suits_tma(self, dtype: DType) -> bool:
        return self.alignment(dtype) == 16 and self.pitch > 0 and min(self.batch_strides, default=0) >= 0

    @property
    def batch_steps(self) -> tuple[bool, ...]:
        return tuple(map(bool, self.batch_strides))

    @property
    def params(self) -> Fields:
        """A `StridedMatrices`."""
        return Fields(data=self.pointer, batch_strides=self.batch_strides, pitch=self.pitch)


class MatmulProblem(NamedTuple):
    """A (m x k) times B (k x n), for each of a batch. The result is dense and row-major, and aligned to 16 bytes."""

    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    dtype: DType
    precision: Precision = "highest"
    batch: Shape = ()  # up to BATCH_AXES sizes, the innermost first
    result: Pointer = OUTPUT

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @property
    def size(self) -> int:
        """Of the result."""
        return self.matrices * self.m * self.n

    @property
    def is_empty(self) -> bool:
        return not (self.size and self.k)

    @property
    def plain_epilogue(self) -> Epilogue:
        params = Fields(output=self.result, bias_values=Pointer(None), columns=self.n)
        return Epilogue(_EPILOGUE.StoreEpilogue(self.dtype), params)

    @property
    def moved_bytes(self) -> int:
        def distinct(matrix: Matrix) -> int:
            return math.prod(size for size, stride in zip(self.batch, matrix.batch_strides, strict=True) if stride)

        return (self.size + (distinct(self.a) * self.m + distinct(self.b) * self.n) * self.k) * self.dtype.itemsize

    def tensor_map(self, matrix: Matrix, size: int, length: int, k: int, swizzle: int) -> TensorMap:
        """Of an operand with `size` of M or N, for boxes of `length` of those by `k`."""
        strides = (*matrix.batch_strides, 0, 0, 0)[: WORK.BATCH_AXES]
        batch = [count if stride else 1 for count, stride in zip((*self.batch, 1, 1, 1), strides, strict=False)]
        sizes, box = ((size, self.k), (length, k)) if matrix.transposed else ((self.k, size), (k, length))
        byte_strides = tuple(self.dtype.itemsize * (stride or matrix.pitch) for stride in (0, *strides))
        options = (1,) * 5, swizzle, None, self.dtype is dtypes.float32
        return TensorMap(matrix.pointer, self.dtype, (*sizes, *batch), byte_strides, (*box, 1, 1, 1), *options)

    @property
    def allows_tensor_cores(self) -> bool:
        return self.dtype.itemsize == 2 or (self.dtype is dtypes.float32 and self.precision == "high")


def vector_length(dtype: DType, length: int, alignment: int = 16) -> int:
    """The alignment class of rows of `length`: how many elements make 16 or 4 aligned bytes, or else one."""
    common = math.gcd(length * dtype.itemsize, alignment)
    return max((16 if common == 16 else min(common, 4)) // dtype.itemsize, 1)
