"""Gather, Scatter, Sort and Nonzero."""

from typing import Literal

import numpy as np
import pytest

from minidl.core.backend import Backend
from minidl.core.dtypes import DType, bfloat16, bool_, float16, float32, float64, int32, int64, uint8
from minidl.core.primitives import Gather, Nonzero, Scatter, Sort
from minidl.core.primitives.base import with_size
from minidl.core.spec import Shape
from minidl.testing.checks import check_primitive, read
from minidl.testing.operands import random_array, small_integers
from minidl.testing.suite.cases import each

SOURCE = (4, 5, 6)
INDEXED = {
    "whole_rows": (0, (9, 1, 1), uint8, "contiguous"),
    "own_index_per_cell": (1, (4, 7, 6), float32, "channels_last"),
    "index_shared_on_one_axis": (2, (4, 1, 3), bfloat16, "sliced"),
    "one_list_on_an_inner_axis": (1, (1, 8, 1), int64, "transposed"),
    "broadcast_operands": (0, (3, 1, 1), float64, "broadcast"),
    "reversed_operands": (2, (4, 5, 9), float32, "reversed"),
    "no_indices": (1, (1, 0, 1), float32, "contiguous"),
}


def _index(shape: Shape, size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, size, shape)


@each("axis, index_shape, dtype, layout", INDEXED)
def test_gather_reads_where_the_index_says(
    backend: Backend, axis: int, index_shape: Shape, dtype: DType, layout: str
) -> None:
    check_primitive(
        backend, Gather(axis), random_array(SOURCE, dtype), _index(index_shape, SOURCE[axis]), layout=layout
    )


@each("mode", ("set", "add"))
@each("axis, index_shape, dtype, layout", INDEXED)
def test_scatter_keeps_the_last_of_a_repeat_or_adds_them(
    backend: Backend, mode: Literal["set", "add"], axis: int, index_shape: Shape, dtype: DType, layout: str
) -> None:
    base, values = random_array(SOURCE, dtype), random_array(with_size(SOURCE, axis, index_shape[axis]), dtype, 1)
    check_primitive(backend, Scatter(axis, mode), base, _index(index_shape, SOURCE[axis]), values, layout=layout)


@each("dtype, layout", [(float32, "contiguous"), (bfloat16, "sliced"), (int32, "transposed")])
def test_scatter_adds_whole_rows_by_one_long_index(backend: Backend, dtype: DType, layout: str) -> None:
    base, values = random_array((2, 30, 16), dtype), random_array((2, 40, 16), dtype, 1)
    check_primitive(backend, Scatter(1, "add"), base, _index((2, 40, 1), 30), values, layout=layout)


@each("dtype, layout", [(float32, "contiguous"), (bfloat16, "sliced"), (int32, "transposed")])
def test_gather_takes_whole_rows_by_one_index(backend: Backend, dtype: DType, layout: str) -> None:
    check_primitive(backend, Gather(1), random_array((2, 30, 16), dtype), _index((2, 40, 1), 30), layout=layout)


@each("mode", ("set", "add"))
def test_scatter_takes_any_count_of_repeats(backend: Backend, mode: Literal["set", "add"]) -> None:
    index = np.random.default_rng(0).permutation(np.repeat(np.arange(70), np.arange(70)))
    check_primitive(backend, Scatter(0, mode), random_array((72,), int32), index, random_array(index.shape, int32, 1))


@each("dtype", (float16, bfloat16))
def test_scatter_add_rounds_once(backend: Backend, dtype: DType) -> None:
    values = np.repeat([100, 1, -100], [1024, 1, 1024]).astype(dtype.numpy)
    operands = np.ones(3, dtype.numpy), np.ones(values.shape, np.int64), values
    check_primitive(backend, Scatter(0, "add"), *operands, exact=True)


def test_scatter_add_gives_the_same_bits_every_time(backend: Backend) -> None:
    operands = np.zeros(7, np.float32), _index((20_000,), 7), random_array((20_000,), float32)
    buffers = [backend.from_host(operand) for operand in operands]
    results = {read(backend, *backend.run(Scatter(0, "add"), *buffers)).tobytes() for _ in range(4)}
    assert len(results) == 1, f"4 runs gave {len(results)} different results"


@each("bad", (-1, 5, 2**32 + 1))
@each("primitive", {"gather": Gather(0), "set": Scatter(0, "set"), "add": Scatter(0, "add")})
def test_an_index_out_of_range_raises_and_the_backend_carries_on(
    backend: Backend, primitive: Gather | Scatter, bad: int
) -> None:
    source, values = random_array((5,), float32), [random_array((3,), float32)] * isinstance(primitive, Scatter)
    with pytest.raises(IndexError):
        read(backend, *backend.run(primitive, *map(backend.from_host, [source, np.array([0, bad, 2]), *values])))
    check_primitive(backend, primitive, source, np.array([0, 4, 2]), *values)


@each("descending", (False, True))
@each(
    "shape, axis, dtype, layout",
    [
        ((6, 37), 1, float32, "contiguous"),
        ((37, 3, 2), 0, bfloat16, "sliced"),
        ((5000,), 0, float64, "reversed"),
        ((2, 14_100), 1, int32, "contiguous"),
        ((3, 300), 1, int32, "transposed"),
        ((9,), 0, bool_, "contiguous"),
        ((3, 0), 1, float32, "contiguous"),
    ],
)
def test_sort_is_stable_with_nan_largest(
    backend: Backend, shape: Shape, axis: int, dtype: DType, layout: str, descending: bool
) -> None:
    values = small_integers(shape, dtype)
    if dtype.is_floating_point:
        for start, special in enumerate((np.nan, -np.nan, np.inf, -np.inf, -0.0)):
            values.reshape(-1)[start::11] = special
    check_primitive(backend, Sort(axis, descending), values, layout=layout)


def test_sort_tells_apart_integers_that_share_a_float(backend: Backend) -> None:
    check_primitive(backend, Sort(0), 2**62 + random_array((50,), int64))


@each("size, share", [(0, 0.5), (9, 0), (9, 1), (70_001, 0.3)])
def test_nonzero_lists_positions_in_order(backend: Backend, size: int, share: float) -> None:
    mask = np.random.default_rng(0).random(size) < share
    check_primitive(backend, Nonzero(int(mask.sum())), mask, layout="sliced")
