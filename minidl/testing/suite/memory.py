"""Transfers, views, copies and `write`."""

import math

import numpy as np

from minidl.core import dtypes
from minidl.core.backend import Backend
from minidl.core.dtypes import DType, bfloat16, bool_, float32, int64
from minidl.core.primitives import Broadcast, Concat, Pad, Permute, Pointwise, Primitive, Reduce, Reshape, Slice
from minidl.core.spec import Shape
from minidl.testing.checks import assert_holds, check_primitive
from minidl.testing.operands import LAYOUTS, place, random_array
from minidl.testing.references.movement import positions
from minidl.testing.suite.cases import each

SHAPE = (3, 4, 5, 6)
REGION = Slice((2, 0, 1, 5), (-1, 1, 2, -2), (2, 4, 2, 3))


@each("dtype", dtypes.ALL)
def test_values_survive_the_trip_to_the_backend_and_back(backend: Backend, dtype: DType) -> None:
    for shape in ((), (0, 3), (3, 5), SHAPE):
        values = random_array(shape, dtype)
        assert_holds(backend, backend.from_host(values.copy()), values)


def test_from_host_takes_strided_and_read_only_arrays(backend: Backend) -> None:
    values = random_array(SHAPE, float32)
    for view in (values.T, values[::-1, :, ::2], np.broadcast_to(values[:1], SHAPE)):
        assert_holds(backend, backend.from_host(view), view)
    backend.synchronize()


@each("layout", LAYOUTS)
@each(
    "primitive",
    {
        "flatten": Reshape((3, 120)),
        "split": Reshape((3, 2, 2, 1, 30)),
        "permute": Permute((2, 0, 3, 1)),
        "broadcast": Broadcast((2, *SHAPE)),
        "slice": REGION,
    },
)
def test_views_read_any_layout(backend: Backend, primitive: Primitive, layout: str) -> None:
    check_primitive(backend, primitive, random_array(SHAPE, float32), layout=layout)


@each(
    "primitive, shape",
    {
        "reshape_to_scalar": (Reshape(()), (1, 1)),
        "reshape_scalar": (Reshape((1, 1)), ()),
        "reshape_empty": (Reshape((2, 0)), (0, 5)),
        "permute_scalar": (Permute(()), ()),
        "broadcast_scalar": (Broadcast((2, 3)), ()),
        "broadcast_to_empty": (Broadcast((0, 3)), (1, 3)),
        "slice_scalar": (Slice((), (), ()), ()),
        "slice_nothing": (Slice((4, 0), (1, 1), (0, 3)), (4, 3)),
        "slice_back_to_the_start": (Slice((4,), (-2,), (3,)), (5,)),
        "pad_empty": (Pad(Slice((0,), (1,), (0,)), (3,), 2.0), (0,)),
    },
)
def test_movement_takes_empty_and_scalar_operands(backend: Backend, primitive: Primitive, shape: Shape) -> None:
    check_primitive(backend, primitive, random_array(shape, float32))


@each(
    "dtype, value, layout",
    [
        (float32, 0, "channels_last"),
        (bfloat16, -math.inf, "sliced"),
        (int64, 2**60 + 1, "reversed"),
        (bool_, True, "broadcast"),
    ],
)
def test_pad_fills_what_the_region_misses(backend: Backend, dtype: DType, value: float, layout: str) -> None:
    check_primitive(backend, Pad(REGION, SHAPE, value), random_array(REGION.shape, dtype), layout=layout)


@each("axis, dtype", [(0, float32), (1, bfloat16), (3, int64)])
def test_concat_joins_mixed_layouts_and_empty_parts(backend: Backend, axis: int, dtype: DType) -> None:
    parts = [random_array((*SHAPE[:axis], size, *SHAPE[axis + 1 :]), dtype, size) for size in (3, 0, 1, 8)]
    check_primitive(backend, Concat(axis), *parts, layout=("channels_last", "contiguous", "sliced", "reversed"))


def test_concat_joins_many_parts(backend: Backend) -> None:
    check_primitive(backend, Concat(0), *[random_array((1, 3), float32, seed) for seed in range(150)])


@each(
    "primitive",
    {
        "cast": Pointwise("cast", float32),
        "concat": Concat(0),
        "pad": Pad(Slice((0, 0), (1, 1), (1, 5)), (1, 5)),
        "sum_of_one": Reduce("sum", (0,), float32),
        "sum_of_no_axes": Reduce("sum", (), float32),
    },
)
def test_a_result_that_equals_its_operand_is_still_new_memory(backend: Backend, primitive: Primitive) -> None:
    buffer, values = place(backend, random_array((1, 5), float32))
    (result,) = backend.run(primitive, buffer)
    backend.write(buffer, backend.from_host(np.zeros_like(values)))
    assert_holds(backend, result, values)


@each("layout", LAYOUTS)
def test_write_copies_from_any_layout(backend: Backend, layout: str) -> None:
    target, _ = place(backend, random_array(SHAPE, float32), "channels_last")
    source, values = place(backend, random_array(SHAPE, float32, 1), layout)
    backend.write(target, source)
    assert_holds(backend, target, values)


@each(
    "dtype, layout",
    [(float32, "contiguous"), (bfloat16, "channels_last"), (int64, "transposed"), (bool_, "contiguous")],
)
def test_write_to_a_region_leaves_the_rest(backend: Backend, dtype: DType, layout: str) -> None:
    target, expected = place(backend, random_array(SHAPE, dtype), layout)
    source, values = place(backend, random_array(REGION.shape, dtype, 1))
    backend.write(target, source, REGION)
    expected[positions(REGION)] = values
    assert_holds(backend, target, expected)


@each("shape", [(), (0, 3)])
def test_write_takes_empty_and_scalar_buffers(backend: Backend, shape: Shape) -> None:
    target, _ = place(backend, random_array(shape, float32))
    source, values = place(backend, random_array(shape, float32, 1))
    backend.write(target, source)
    assert_holds(backend, target, values)


@each("read, written", [((0, 1), (1, 1)), ((1, 1), (0, 1)), ((0, 1), (0, 2)), ((49_999, -1), (0, 1))])
def test_write_reads_an_overlapping_source_as_it_was(backend: Backend, read: Shape, written: Shape) -> None:
    source_region, region = (Slice((start,), (step,), (50_000,)) for start, step in (read, written))
    target, expected = place(backend, np.arange(100_000, dtype=np.float32))
    backend.write(target, backend.run(source_region, target)[0], region)
    expected[positions(region)] = expected[positions(source_region)]
    assert_holds(backend, target, expected)


def test_write_transposes_a_matrix_onto_itself(backend: Backend) -> None:
    target, values = place(backend, random_array((300, 300), float32))
    backend.write(target, *backend.run(Permute((1, 0)), target))
    assert_holds(backend, target, values.T)
