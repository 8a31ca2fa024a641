import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl.core.dtypes import bfloat16, int64
from minidl.core.primitives import Sort
from minidl.testing.checks import check_primitive
from minidl_cupy.device.cubins import compile_kernel
from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import Kernel

ORDERING = header("compiler/codegen/ordering.cuh")
# Lengths at which a row takes a larger team, another tile or another merge.
EDGES = [ORDERING.SORT_ITEMS << level for level in range(9)] + [ORDERING.SORT_TILE * tiles for tiles in range(2, 6)]


def keys_of(shape, kinds, seed=0):
    return np.random.default_rng(seed).integers(kinds, size=shape)


@given(
    edge=st.sampled_from(EDGES),
    past=st.integers(-10, 2),
    kinds=st.sampled_from([1, 3, 1 << 62]),
    arrange=st.sampled_from([np.copy, np.sort, lambda keys: -np.sort(keys)]),
    descending=st.booleans(),
    data=st.data(),
)
def test_rows_of_any_length_are_sorted_stably(kernel_backend, edge, past, kinds, arrange, descending, data):
    rows = data.draw(st.integers(1, 2 + 3000 // edge))
    check_primitive(kernel_backend, Sort(1, descending), arrange(keys_of((rows, edge + past), kinds, rows)))


@pytest.mark.parametrize("name", ["SortTiles", "MergeRuns"])
@pytest.mark.parametrize(("dtype", "architecture"), [(int64, 75), (bfloat16, 90)])
def test_the_kernels_compile_without_spills(name, dtype, architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    log = compile_kernel(Kernel("sort", getattr(ORDERING, name)(dtype)), architecture).log
    assert " 0 bytes spill stores" in log, log


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 5_000_000), (64, 40_000), (5000, 1000), (500_000, 7)])
def test_so_are_rows_that_fill_the_card(kernel_backend, shape):
    check_primitive(kernel_backend, Sort(1), keys_of(shape, 5000))
