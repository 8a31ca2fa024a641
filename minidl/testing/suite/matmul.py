"""Matmul."""

import numpy as np

from minidl.core.backend import Backend
from minidl.core.dtypes import DType, bfloat16, float16, float32, float64
from minidl.core.primitives import Matmul, Precision
from minidl.core.spec import Shape
from minidl.testing.checks import check_primitive
from minidl.testing.operands import LAYOUTS, random_array, small_integers
from minidl.testing.suite.cases import each

PRECISIONS = {
    "float64": (float64, "highest"),
    "float32": (float32, "highest"),
    "tf32": (float32, "high"),
    "float16": (float16, "highest"),
    "bfloat16": (bfloat16, "highest"),
}


def _operands(batch: Shape, rows: int, length: int, columns: int, dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    return random_array((*batch, rows, length), dtype), random_array((*batch, length, columns), dtype, 1)


@each("dtype, precision", PRECISIONS)
@each("rows, length, columns", [(128, 64, 72), (37, 131, 19)])
def test_matmul_is_right_in_every_precision(
    backend: Backend, dtype: DType, precision: Precision, rows: int, length: int, columns: int
) -> None:
    check_primitive(backend, Matmul(precision), *_operands((), rows, length, columns, dtype))


@each(
    "batch, rows, length, columns",
    [
        ((), 1, 1, 1),
        ((), 1, 5000, 1),
        ((), 9, 1, 7),
        ((2, 3), 5, 7, 9),
        ((70_001,), 1, 2, 2),
        ((), 0, 4, 3),
        ((), 4, 0, 3),
        ((0,), 2, 2, 2),
    ],
)
def test_matmul_takes_any_shape(backend: Backend, batch: Shape, rows: int, length: int, columns: int) -> None:
    check_primitive(backend, Matmul(), *_operands(batch, rows, length, columns, float32))


@each("layout", LAYOUTS)
def test_matmul_reads_any_layout(backend: Backend, layout: str) -> None:
    for layouts in ((layout, "contiguous"), ("contiguous", layout)):
        check_primitive(backend, Matmul(), *_operands((3,), 24, 40, 16, bfloat16), layout=layouts)


@each("dtype, precision", {name: PRECISIONS[name] for name in ("tf32", "bfloat16")})
def test_matmul_takes_long_sums_of_transposed_operands(backend: Backend, dtype: DType, precision: Precision) -> None:
    left, right = small_integers((24, 3000), dtype), small_integers((3000, 40), dtype, 1)
    check_primitive(backend, Matmul(precision), left, right, layout=("transposed", "contiguous"), exact=True)


@each("dtype", (float16, bfloat16))
def test_large_halves_of_a_product_cancel_exactly(backend: Backend, dtype: DType) -> None:
    right = np.repeat([10, -10, 1], [1024, 1024, 1]).astype(dtype.numpy)
    left = np.full((3, right.size), 10, dtype.numpy)
    check_primitive(backend, Matmul(), left, np.tile(right[:, None], 5), exact=True)


@each("dtype", (float32, bfloat16))
def test_nan_reaches_only_its_row_and_column(backend: Backend, dtype: DType) -> None:
    left, right = _operands((), 37, 131, 19, dtype)
    left[5, 0] = right[130, 3] = np.nan
    check_primitive(backend, Matmul(), left, right)
