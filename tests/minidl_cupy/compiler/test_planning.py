"""Layouts, tilings and the arena are pure functions, and are checked here with no kernel."""

import math
from functools import partial
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minidl.core import dtypes
from minidl.core.primitives import Reshape
from minidl.core.spec import Spec
from minidl.fusion import fuse
from minidl_cupy.compiler.codegen import tiling
from minidl_cupy.compiler.codegen.domain import Dim, Domain
from minidl_cupy.compiler.layout import default_order, dense_layout, make_layout, view_layout
from minidl_cupy.compiler.lowering.program import lower
from minidl_cupy.executor.arena import find_branches, plan_arena
from minidl_cupy.executor.buffer import Buffer, any_overlaps
from tests.cards import A100, H200
from tests.emulator.device import HOPPER
from tests.minidl_cupy.compiler.test_generated_kernels import step_program

many = settings(max_examples=8 * settings().max_examples)
TILERS = {
    "map": partial(tiling.tile_map, pipelined=False),
    "pipelined map": partial(tiling.tile_map, pipelined=True),
    "rows": tiling.tile_reduction,
    "columns": tiling.tile_reduction,
}


@many
@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4), st.data())
def test_a_reshape_is_a_view_exactly_when_numpy_can_make_one(shape, data):
    base = np.arange(math.prod(shape) * 2, dtype=np.int32).reshape(*shape[:-1], -1)
    array = data.draw(st.sampled_from([base, base[..., ::2], base[..., : shape[-1]], base[::-1]]))
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    factor = data.draw(st.sampled_from([size for size in range(1, array.size + 1) if not array.size % size]))
    wanted = data.draw(st.sampled_from([(factor, array.size // factor), (1, array.size), array.shape[::-1]]))
    layout = make_layout(Spec(array.shape, dtypes.int32), [stride // 4 for stride in array.strides])
    found, expected = view_layout(Reshape(wanted), layout), array.reshape(wanted)
    assert (found is not None) == np.shares_memory(expected, base)
    if found:
        strides = [4 * stride for stride in found[0].strides]
        np.testing.assert_array_equal(np.lib.stride_tricks.as_strided(array, wanted, strides), expected)


@many
@given(st.integers(1, 5000), st.integers(0, 10**7), st.sampled_from([1, 4, 8]), st.sampled_from(list(TILERS)))
def test_a_tiling_covers_its_domain_with_no_idle_block(columns, rows, count, kind):
    along_sweep = kind == "rows"
    sizes = (columns, rows * count) if along_sweep else (columns * count, rows)
    domain = Domain(2, [Dim(0, sizes[0])], [Dim(1, sizes[1])], along_sweep, count, False)
    tiles = TILERS[kind](domain, 132, 2)
    assert 1 <= tiles.columns * tiles.sharers <= tiling.THREADS
    assert (tiles.tiles - 1) * tiles.columns < columns <= tiles.tiles * tiles.columns
    share = tiles.steps * tiles.sharers
    assert (tiles.splits - 1) * share < max(rows, 1) <= tiles.splits * share


@pytest.mark.parametrize("channels", [64, 1280, 140 * 256, 300 * 256])
def test_a_large_reduction_fills_its_waves(channels):
    domain, wave = Domain(2, [Dim(0, channels)], [Dim(1, 10**5)], False, 8, False), 132 * tiling.RESIDENT_BLOCKS
    blocks = tiling.tile_reduction(domain, 132, 2).blocks
    waves = math.ceil(blocks / wave)
    assert blocks >= 0.75 * waves * wave and (waves == 1 or channels > 1280)


@pytest.mark.parametrize("gpu", [H200, A100], ids=lambda gpu: gpu.name)
def test_merges_that_start_early_take_an_sm_for_each_block(gpu):
    program = step_program()
    layouts = [dense_layout(value.spec, default_order(len(value.spec.shape))) for value in program.inputs]
    merges = [
        task.work for task in lower(fuse(program), layouts, gpu).tasks if task.work.kernel.name == "fused_merging"
    ]
    assert {gpu.blocks_that_fit(launch.shared_bytes) == 1 for launch in merges} == {gpu.has.dependent_launch}


def test_slots_share_the_arena_only_when_they_never_live_together():
    program = step_program()
    layouts = [dense_layout(value.spec, default_order(len(value.spec.shape))) for value in program.inputs]
    lowered = lower(fuse(program), layouts, HOPPER)
    branches = find_branches(lowered)
    offsets, nbytes = plan_arena(lowered.tasks, lowered.sizes, branches=branches)
    assert branches and nbytes < sum(lowered.sizes.values())
    times = {slot: set() for slot, size in lowered.sizes.items() if size}
    for at, task in enumerate(lowered.tasks):
        # A task on a branch may run at any moment until the branch is joined.
        latest = [branch.join - 1 for branch in branches if branch.first <= at < branch.end]
        for slot in task.slots & times.keys():
            times[slot].update([at, *latest])
    for first, second in combinations([slot for slot in times if times[slot]], 2):
        if min(times[first]) <= max(times[second]) and min(times[second]) <= max(times[first]):
            low, high = sorted((first, second), key=offsets.get)
            assert offsets[low] + lowered.sizes[low] <= offsets[high] <= nbytes - lowered.sizes[high]


@many
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 6), st.booleans()), max_size=5))
def test_overlap_is_found_exactly_when_a_written_buffer_shares_a_byte(spans):
    buffers = [Buffer(None, start, dense_layout(Spec((size,), dtypes.uint8), (0,))) for start, size, _ in spans]
    cells = [(set(range(start, start + size)), written) for start, size, written in spans]
    expected = any(a & b and (a_written or b_written) for (a, a_written), (b, b_written) in combinations(cells, 2))
    assert any_overlaps(buffers, {at for at, span in enumerate(spans) if span[2]}) == expected
