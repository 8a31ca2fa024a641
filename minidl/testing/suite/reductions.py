"""Reduce."""

import numpy as np

from minidl.core.backend import Backend
from minidl.core.dtypes import DType, bfloat16, bool_, float16, float32, float64, int8, int32, int64, uint8
from minidl.core.primitives import REDUCE_OPS, Reduce
from minidl.core.spec import Shape
from minidl.testing.checks import check_primitive, read
from minidl.testing.operands import LAYOUTS, place, random_array, small_integers
from minidl.testing.suite.cases import each


@each("op", REDUCE_OPS)
@each("dtype, axis", [(float32, 0), (float32, 1), (bfloat16, 1), (float64, 0)])
def test_reduce_op_is_right_along_rows_and_columns(backend: Backend, op: str, dtype: DType, axis: int) -> None:
    check_primitive(backend, Reduce(op, (axis,), dtype), random_array((37, 45), dtype))


@each(
    "op, source, dtype",
    [
        ("sum", bool_, int64),
        ("sum", int8, int64),
        ("sum", float16, float32),
        ("prod", int32, int64),
        ("max", bool_, bool_),
        ("min", uint8, uint8),
        ("max", int64, int64),
        ("argmin", int32, int32),
        ("moments", bfloat16, float32),
    ],
)
def test_reduce_works_in_the_dtype_it_is_given(backend: Backend, op: str, source: DType, dtype: DType) -> None:
    check_primitive(backend, Reduce(op, (0,), dtype), random_array((5 if source is bool_ else 70, 33), source))


@each("axes", [(), (1,), (2, 3), (0, 2), (1, 3), (0, 1, 2, 3)])
def test_reduce_takes_any_set_of_axes(backend: Backend, axes: Shape) -> None:
    check_primitive(backend, Reduce("sum", axes, float32), random_array((3, 7, 5, 9), float32), layout="channels_last")


@each("layout", LAYOUTS)
def test_channel_moments_read_any_layout(backend: Backend, layout: str) -> None:
    check_primitive(
        backend, Reduce("moments", (0, 2, 3), float32), random_array((5, 8, 11, 13), float32), layout=layout
    )


@each(
    "op, shape, axes",
    [
        ("sum", (0, 3), (0,)),
        ("prod", (3, 0), (1,)),
        ("max", (0, 3), (1,)),
        ("moments", (0, 3), (0,)),
        ("sum", (), ()),
        ("moments", (), ()),
    ],
)
def test_reduce_takes_empty_and_scalar_operands(backend: Backend, op: str, shape: Shape, axes: Shape) -> None:
    check_primitive(backend, Reduce(op, axes, float32), random_array(shape, float32))


@each("op", ("max", "min", "argmax", "argmin"))
@each("axis", (0, 1))
def test_extremes_take_nan_and_else_the_first_of_a_tie(backend: Backend, op: str, axis: int) -> None:
    lines = small_integers((5, 3000), float32)
    lines[0, [1700, 2900]], lines[1], lines[2] = np.nan, -np.inf, np.inf
    check_primitive(backend, Reduce(op, (axis,), float32), lines if axis else lines.T)


@each("dtype", (float32, float16, bfloat16))
@each("shape, axes", [((2**18,), (0,)), ((2**17, 2), (0,))])
def test_long_sums_stay_accurate(backend: Backend, dtype: DType, shape: Shape, axes: Shape) -> None:
    """A sequential float32 loop is off by 0.1% here, and a 16-bit one stalls."""
    check_primitive(backend, Reduce("sum", axes, dtype), np.full(shape, 0.1).astype(dtype.numpy))


@each("dtype", (float16, bfloat16))
def test_large_halves_of_a_sum_cancel_exactly(backend: Backend, dtype: DType) -> None:
    values = np.repeat([100, -100, 1], [1024, 1024, 1]).astype(dtype.numpy)
    check_primitive(backend, Reduce("sum", (0,), dtype), values, exact=True)


@each("layout", ("contiguous", "channels_last"))
def test_variance_stays_accurate_far_from_zero(backend: Backend, layout: str) -> None:
    values = 1000 + 0.1 * random_array((16, 8, 20, 20), float32)
    check_primitive(backend, Reduce("moments", (0, 2, 3), float32), values, layout=layout)


@each("op", ("sum", "moments"))
def test_nan_stays_in_its_own_channel(backend: Backend, op: str) -> None:
    values = random_array((5, 8, 11, 13), float32)
    values[3, 2, 5, 7] = np.nan
    check_primitive(backend, Reduce(op, (0, 2, 3), float32), values, layout="channels_last")


def test_reduce_takes_more_than_65535_lines(backend: Backend) -> None:
    check_primitive(backend, Reduce("sum", (1,), int64), random_array((70_001, 3), int32))


def test_a_sum_gives_the_same_bits_every_time(backend: Backend) -> None:
    buffer, _ = place(backend, random_array((2**17, 2), float32))
    results = {read(backend, *backend.run(Reduce("sum", (0,), float32), buffer)).tobytes() for _ in range(4)}
    assert len(results) == 1, f"4 runs gave {len(results)} different results"
