"""Every problem has a plan whose kernels compile well. MINIDL_COMPILE_ALL=1 compiles every variant."""

from itertools import product

import pytest

from minidl.core.dtypes import bfloat16, float16, float32
from minidl_cupy.device.cubins import compile_kernel
from minidl_cupy.device.kernel import Pointer
from minidl_cupy.kernels.attention.dispatch import best_choice, choices, mask_grad_slots
from minidl_cupy.kernels.attention.passes import PASSES
from minidl_cupy.kernels.attention.problem import AttentionProblem, Gradients, Heads
from tests.minidl_cupy.kernels.conv.fused import FULL_HOPPER
from tests.minidl_cupy.kernels.conv.test_nvrtc import EVERY_VARIANT, check_reports

MASKS = (None, "fixed", "own gradient", "summed gradient")


def make_problem(width, mask=None, drops=False, dtype=bfloat16, batch=64, tokens=200, slots=None):
    def dense(name, *shape, dtype=dtype):
        shape = (slots if name == "mask_grad" and slots else batch, 3, *shape)
        return Heads(Pointer(name), dtype, shape, (3 * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1))

    heads = dense("heads", tokens, width)
    of_mask = dense("mask_grad", tokens, tokens, dtype=float32 if mask == "summed gradient" else dtype)
    statistics = dense("statistics", 2 + bool(mask), tokens, dtype=float32)
    grads = Gradients(heads, heads, heads, heads, of_mask if mask in MASKS[2:] else None, statistics)
    operands = heads, heads, heads, mask and dense("mask", tokens, tokens), Pointer("seeds" if drops else None)
    return AttentionProblem(*operands, heads, statistics, 0.1, False, 0, 1.0, grads)


@pytest.mark.parametrize("width", [32, 64, 96, 128])
def test_every_variant_has_a_plan_that_fits(width):
    for mask, drops, kind in product(MASKS, (False, True), PASSES):
        found = list(choices(make_problem(width, mask, drops), FULL_HOPPER, kind))
        assert found and all(FULL_HOPPER.blocks_that_fit(x.launch.shared_bytes) >= x.blocks for x in found)


@pytest.mark.parametrize(("batch", "tokens"), [(4096, 56), (64, 200), (2, 4096)])
def test_each_part_of_a_summed_mask_gradient_stays_with_one_block(batch, tokens):
    slots = mask_grad_slots(make_problem(32, "summed gradient", batch=batch, tokens=tokens), FULL_HOPPER)
    problem = make_problem(32, "summed gradient", batch=batch, tokens=tokens, slots=slots)
    launch = best_choice(problem, FULL_HOPPER, "query_grad").launch
    assert slots == batch or launch.grid == (slots * 3 * launch.params["units"],)


def test_kernels_compile_with_no_spills_and_no_serialized_mmas():
    """The covering set is the best plan of a plain problem, and of one with everything."""
    if EVERY_VARIANT:
        problems = [
            make_problem(*each) for each in product((32, 64, 96, 128), MASKS, (False, True), (bfloat16, float16))
        ]
        found = [
            choice for problem, kind in product(problems, PASSES) for choice in choices(problem, FULL_HOPPER, kind)
        ]
    else:
        problems = [make_problem(128), make_problem(64, "summed gradient", True, float16)]
        found = [best_choice(problem, FULL_HOPPER, kind) for problem, kind in product(problems, PASSES)]
    kernels = list({choice.launch.kernel: None for choice in found})
    check_reports(kernels, 90)
    for kernel in kernels:  # warpgroups that trade registers would wait for ever if the block began with fewer
        assert f"Used {kernel.operation.FIRST_REGISTERS} registers" in compile_kernel(kernel, 90).log
