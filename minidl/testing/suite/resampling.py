"""Resample, for a backend that runs it."""

from collections.abc import Mapping

import numpy as np
import pytest

from minidl.core.backend import Backend
from minidl.core.dtypes import FLOATS, DType, bfloat16, compute_dtype, float32
from minidl.core.primitives import Resample
from minidl.core.spec import Shape
from minidl.testing.checks import check_primitive
from minidl.testing.operands import LAYOUTS, random_array
from minidl.testing.suite.cases import each

Tables = Mapping[int, tuple[int, int]]  # the taps and the outputs of each axis


def check_resample(backend: Backend, shape: Shape, dtype: DType, sizes: Tables, layout: str = "channels_last") -> None:
    """A third of the weights are 0, and one cell is NaN."""
    if not backend.runs_resampling:
        pytest.skip("the core stands in for Resample")
    source, generator, tables = random_array(shape, dtype), np.random.default_rng(1), []
    source.flat[: min(source.size, 1)] = np.nan
    for axis, size in sizes.items():
        weight = generator.standard_normal(size) * (generator.integers(0, 3, size) > 0)
        tables += [generator.integers(0, shape[axis], size), weight.astype(compute_dtype(dtype).numpy)]
    check_primitive(backend, Resample(tuple(sizes)), source, *tables, layout=layout)


@each("dtype", FLOATS)
def test_resample_is_right_in_each_dtype(backend: Backend, dtype: DType) -> None:
    check_resample(backend, (2, 16, 5, 6), dtype, {2: (2, 9), 3: (2, 13)})


@each("layout", LAYOUTS)
def test_resample_reads_any_layout(backend: Backend, layout: str) -> None:
    check_resample(backend, (2, 8, 5, 6), float32, {2: (2, 4), 3: (3, 8)}, layout)


@each(
    "shape, sizes",
    {
        "empty_batch": ((0, 8, 4, 4), {2: (2, 8)}),
        "many_taps": ((2, 8, 20, 20), {2: (9, 3), 3: (18, 2)}),
        "three_axes": ((2, 8, 3, 4, 5), {2: (2, 4), 3: (4, 2), 4: (4, 7)}),
        "one_cell_and_one_output": ((3, 1, 5, 7), {1: (2, 6), 3: (1, 1)}),
    },
)
def test_resample_is_right_at_the_edges(backend: Backend, shape: Shape, sizes: Tables) -> None:
    check_resample(backend, shape, bfloat16, sizes)
