"""Plans are pure functions, so their promises are checked with no kernel run."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from minidl.core.dtypes import bfloat16, float32, float64
from minidl.core.errors import ShapeError
from minidl.core.geometry import Axis
from minidl_cupy.benchmark.table import table_layers
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.conv.dispatch import candidate_plans, plan_conv
from minidl_cupy.kernels.conv.im2col import im2col_axis
from minidl_cupy.kernels.conv.walk import forward_walk, input_grad_walk
from minidl_cupy.tuning.plan import WORKSPACE_LIMIT
from minidl_cupy.tuning.problem import PASSES, Problem
from tests.emulator import AMPERE, TURING
from tests.minidl_cupy.kernels.conv.drawn import draw_problem
from tests.minidl_cupy.kernels.conv.harness import make_problem

H100 = DeviceProperties("H100", 90, 132, 227 << 10)

axes = st.builds(Axis, *(st.integers(*span) for span in ((1, 20), (1, 6), (1, 7), (0, 7), (-3, 7), (1, 5))))


def true_reads(axis):
    """Every (output, tap, input) that the convolution joins."""
    every = itertools.product(range(axis.output), range(axis.kernel))
    triples = ((p, r, p * axis.stride - axis.before + r * axis.dilation) for p, r in every)
    return sorted(triple for triple in triples if 0 <= triple[2] < axis.input)


@settings(max_examples=400)
@given(axes)
def test_phases_write_each_cell_once_with_exactly_its_taps(axis):
    assume(axis.output >= 1)
    walk, written, reads, left_the_source = input_grad_walk(axis), [], [], False
    for phase, point in itertools.product(map(walk.phase, range(walk.phases)), range(walk.points)):
        position = phase.first_position + point * walk.result_step
        assert len(phase.taps) in (0, walk.most_taps, walk.fewer_taps)
        inside = [(start + point, tap, position) for tap, start in phase.taps if 0 <= start + point < axis.output]
        left_the_source |= len(inside) < len(phase.taps)
        if position < axis.input:
            written.append(position)
            reads += inside
    assert sorted(written) == list(range(axis.input))
    assert sorted(reads) == true_reads(axis)
    assert not (walk.in_bounds and left_the_source)


@settings(max_examples=400)
@given(axes, st.sampled_from([forward_walk, input_grad_walk]))
def test_a_tap_finds_its_own_pixel_in_a_shared_box_or_padding_where_it_wraps(axis, make_walk):
    assume(axis.output >= 1)
    walk = make_walk(axis)
    box = im2col_axis(walk, shared=True)
    for phase, point in itertools.product(box.phases, range(walk.points)):
        for _, position in phase.taps:
            shift, offset = box.place(position)
            wanted = position + point * walk.source_step
            found = box.first + offset + (point + shift) % box.points * box.step
            if point + shift < box.points:
                assert found == wanted
            else:
                assert not 0 <= wanted < walk.source_size and not 0 <= found < walk.source_size


@pytest.mark.parametrize("gpu", [H100, AMPERE, TURING], ids=lambda gpu: gpu.name)
def test_every_plan_is_a_legal_launch_within_the_workspace_limit(gpu):
    generator = np.random.default_rng(0)
    problems = [draw_problem(generator, 1e10) for _ in range(100)]
    problems += [
        Problem(p, layer.geometry, dtype) for layer in table_layers() for p in PASSES for dtype in (bfloat16, float32)
    ]
    for problem in problems:
        plans = candidate_plans(problem, gpu)
        assert len({plan.algorithm for plan in plans}) == len(plans) > 0
        for plan in plans:
            assert problem.splits or plan.workspace_bytes <= WORKSPACE_LIMIT
            for launch in plan.launches:
                assert 0 < launch.grid[0] < 2**31 and all(0 < size <= 65535 for size in launch.grid[1:])
                assert launch.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize("stride", [2, 3, (2, 3)])
@pytest.mark.parametrize("channels", [64, 256, 512, 640])
def test_each_hopper_block_meets_every_phase_about_equally_often(stride, channels):
    """At 1x1 one phase has all the work, so a block that met only some phases would do a multiple of its share."""
    problem = make_problem("input_grad", (512, 60, 60, channels), (128, 1, 1, channels), stride=stride)
    for plan in (plan for plan in candidate_plans(problem, H100) if plan.family == "wgmma"):
        params = plan.launches[0].params
        phases, tiles_in_a_wave = params["rotation"]["count"], params["rotation"]["tiles_in_a_wave"]
        work_tiles, blocks = params["scheduler"].work_tiles, params["scheduler"].blocks
        tile, phase = np.divmod(np.arange(work_tiles), phases)
        is_live = (phase + tile // tiles_in_a_wave) % phases == 0
        assert np.ptp(np.bincount(np.arange(work_tiles) % blocks, is_live)) <= 1, plan.algorithm


def test_tensor_cores_are_used_only_where_the_card_and_the_precision_allow():
    def families(gpu, dtype, precision="high"):
        problem = make_problem("forward", (8, 28, 28, 64), (64, 3, 3, 64), dtype, precision=precision)
        return {plan.family for plan in candidate_plans(problem, gpu)}

    assert families(TURING, bfloat16) == families(H100, float64) == families(H100, float32, "highest") == {"fma"}
    assert "mma" in families(AMPERE, float32) and "wgmma" in families(H100, float32) - families(AMPERE, float32)


def test_an_algorithm_that_cannot_serve_is_refused_with_those_that_can():
    with pytest.raises(
        ValueError, match=r"algorithm 'wgmma' cannot serve this forward problem; use one of .*fma:64x64"
    ):
        plan_conv(make_problem("forward", (1, 5, 3), (7, 3, 3)), H100, algorithm="wgmma")


def test_too_many_pixels_are_refused():
    with pytest.raises(ShapeError, match=r"at most \d+ pixels in the input, got 4294967296"):
        plan_conv(make_problem("forward", (2**16, 2**16, 1), (1, 1, 1)), H100)
