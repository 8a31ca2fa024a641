"""Attention on cards without wgmma. A card runs these tests as itself, or as what MINIDL_ACT_AS names.

MINIDL_COMPILE_ALL=1 draws many more problems, and compiles every variant for every card.
"""

import random
from dataclasses import replace
from itertools import product

import pytest

from minidl.core.dtypes import bfloat16, float16
from minidl.core.registry import use_backend
from minidl.fusion import fuse
from minidl.testing.checks import ProgramBuilder
from minidl_cupy.compiler.layout import dense_layout, row_major
from minidl_cupy.compiler.lowering import attention as lowering
from minidl_cupy.compiler.lowering.program import lower
from minidl_cupy.executor.backend import CupyBackend
from minidl_cupy.kernels.attention.dispatch import best_choice, choices, widest_head
from minidl_cupy.kernels.attention.passes import PASSES
from tests.cards import A100, BY_ARCHITECTURE, RTX_4090, T4
from tests.emulator import AMPERE, TURING, EmulatedDevice, emulated_device
from tests.minidl_cupy.kernels.attention.test_kernels import Case, check_case, operands_of
from tests.minidl_cupy.kernels.attention.test_plans import MASKS, make_problem
from tests.minidl_cupy.kernels.conv.test_nvrtc import EVERY_VARIANT, check_reports

CARDS = [gpu for gpu in BY_ARCHITECTURE.values() if not gpu.has.wgmma]
ROOMY = replace(A100, sm_count=4)


def check_schedule(device, gpu, case, monkeypatch, pick):
    """`pick(choices)` gives each pass's schedule."""
    device = emulated_device(gpu) if isinstance(device, EmulatedDevice) else device
    if device.properties.has.wgmma or max(case.query[3], case.value_width or 0) > widest_head(
        device.properties, case.dtype
    ):
        pytest.skip("this card runs other kernels")
    names = []

    def chosen(*given):
        names.append((choice := pick(list(choices(*given)))).name)
        return choice

    monkeypatch.setattr(lowering, "best_choice", chosen)
    with use_backend(CupyBackend(device)) as backend:
        check_case(backend, case)
    assert len(names) == 3 and all(name.startswith("mma:") for name in names)


# The first schedule of each pass has the largest tiles.
CASES = {
    "causal, grouped, 32 rows a warp": (AMPERE, Case((1, 4, 270, 20), 140, True, group=2)),
    "wide, with a bias and dropout": (
        AMPERE,
        Case((5, 1, 70, 72), 49, mask=(1, 1, 70, 49), dropout=0.2, value_width=80),
    ),
    "no cp.async": (TURING, Case((1, 2, 70, 36), 150, True, (1, 1, 1, 150), dtype=float16)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_kernel_is_right(device, name, monkeypatch):
    check_schedule(device, *CASES[name], monkeypatch, lambda found: found[0])


@pytest.mark.parametrize(("keys", "is_copied"), [(330, True), (328, False)])
def test_no_vector_of_a_mask_overhangs_its_memory(keys, is_copied):
    primitive, operands = operands_of(Case((1, 2, 70, 64), keys, mask=(1, 1, 1, keys)))
    node = ProgramBuilder(*operands)
    program = node.build(node(primitive, *node.inputs))
    lowered = lower(fuse(program), [dense_layout(value.spec, row_major(4)) for value in program.inputs], A100)
    slot = lowered.tasks[-1].work.params["operands"]["mask"]["data"].buffer
    assert lowered.sizes[slot] >= 2 * 336 if is_copied else slot == 3


@pytest.mark.skipif(not EVERY_VARIANT, reason="needs MINIDL_COMPILE_ALL=1")
@pytest.mark.parametrize("seed", range(60))
def test_drawn_problems_are_right_on_drawn_schedules(device, seed, monkeypatch):
    pick = random.Random(seed).choice
    gpu, group, batch = pick((AMPERE, AMPERE, ROOMY, ROOMY, TURING)), pick((1, 1, 2, 3)), pick((1, 2, 7))
    widths = (1, 8, 20, 32, 40, 64) + (72, 96, 100, 128, 128) * (gpu is not TURING)
    heads, (queries, keys) = group * pick((1, 2)), (pick((1, 15, 33, 64, 97, 128, 161, 300)) for _ in range(2))
    mask = pick((None, None, None, (batch, heads, queries, keys), (1, heads, queries, keys), (batch, 1, 1, keys)))
    options = pick((False, True)), mask, pick((0, 0, 0.3)), group, pick((None, None, None, pick(widths)))
    case = Case((batch, heads, queries, pick(widths)), keys, *options, float16 if gpu is TURING else bfloat16)
    check_schedule(device, gpu, case, monkeypatch, pick)


@pytest.mark.parametrize("gpu", [A100, RTX_4090, T4], ids=lambda gpu: gpu.name)
def test_every_variant_that_is_taken_has_a_plan_that_fits(gpu):
    assert (widest_head(gpu, float16), widest_head(gpu, bfloat16)) == ((64, 0) if gpu is T4 else (128, 128))
    for width, mask, drops, kind in product(range(32, widest_head(gpu, float16) + 1, 32), MASKS, (False, True), PASSES):
        choice = best_choice(make_problem(width, mask, drops, float16), gpu, kind)
        assert gpu.blocks_that_fit(choice.launch.shared_bytes) >= choice.blocks >= 1


@pytest.mark.parametrize("gpu", CARDS if EVERY_VARIANT else [RTX_4090], ids=lambda gpu: gpu.name)
def test_kernels_compile_with_no_spills(gpu):
    """The covering set has the largest tile of each pass, where it leaves the fewest registers."""
    if EVERY_VARIANT:
        variants = product(range(32, widest_head(gpu, float16) + 1, 32), MASKS, (False, True), [float16])
        found = [x for each, kind in product(variants, PASSES) for x in choices(make_problem(*each), gpu, kind)]
    else:
        found = [next(choices(make_problem(width), gpu, kind)) for width, kind in ((128, "forward"), (64, "key_grad"))]
    check_reports(list({choice.launch.kernel: None for choice in found}), gpu.architecture)
