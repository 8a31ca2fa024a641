"""Drawn problems, under forced algorithms, against float64: 2,000 on a card, and a sample on the emulator."""

from dataclasses import replace

import pytest

from tests.emulator import AMPERE, HOPPER, TURING, emulated_device
from tests.minidl_cupy.kernels.conv.drawn import draw_cases
from tests.minidl_cupy.kernels.conv.harness import check_plan, plans_of


def check_drawn(device, gpu, seed, count, max_flops):
    cases = list(draw_cases(seed, count, max_flops, lambda problem, bias: plans_of(problem, gpu, bias=bias)))
    device.prepare(launch.kernel for _, plan, _ in cases for launch in plan.launches)
    for problem, plan, bias in cases:
        check_plan(device, problem, plan, seed, bias, integers=True)
        check_plan(device, problem, plan, seed, bias, integers=False)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_drawn_problems_agree_with_float64_on_the_card(device, seed):
    check_drawn(device, device.properties, seed, count=50, max_flops=2e8)


@pytest.mark.gpu
@pytest.mark.parametrize("older", [AMPERE, TURING], ids=lambda gpu: f"sm_{gpu.architecture}")
def test_plans_for_older_cards_agree_with_float64_on_the_card(device, older):
    if older.architecture >= device.properties.architecture:
        pytest.skip("this card is no newer")
    check_drawn(
        device, replace(older, sm_count=device.properties.sm_count), older.architecture, count=30, max_flops=2e8
    )


@pytest.mark.parametrize(("gpu", "seed"), [(HOPPER, 0), (HOPPER, 1), (HOPPER, 2), (AMPERE, 3), (TURING, 4)])
def test_drawn_problems_agree_with_float64_on_the_emulator(gpu, seed):
    check_drawn(emulated_device(gpu), gpu, seed, count=12, max_flops=4e6)
