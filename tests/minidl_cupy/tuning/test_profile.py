import json
import shutil
from dataclasses import asdict, replace

import pytest

from minidl_cupy.kernels.conv.dispatch import plan_conv
from minidl_cupy.tuning import profile
from minidl_cupy.tuning.profile import profile_of, read_profile
from tests.cards import A100, CARDS, H100, H200, L4, RTX_3090, RTX_4090, RTX_5090, T4, card
from tests.minidl_cupy.kernels.conv.harness import make_problem

FITTED = read_profile(profile.H200)


@pytest.mark.parametrize(
    ("gpu", "gb_per_s", "tflops"),
    [
        (T4, 320, 65),
        (A100, 2039, 312),
        (RTX_3090, 936, 71),
        (RTX_4090, 1008, 165),
        (L4, 300, 121),
        (RTX_5090, 1792, 209),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_rates_give_the_data_sheets_figures(gpu, gb_per_s, tflops):
    assert gpu.rates.bytes_per_us_per_sm * gpu.sm_count / 1e3 == pytest.approx(gb_per_s, rel=0.01)
    assert 2 * gpu.rates.mma * gpu.rates.cycles_per_us * gpu.sm_count / 1e6 == pytest.approx(tflops, rel=0.01)


@pytest.mark.parametrize("mhz", [0, 1590, 1785, 1980])
@pytest.mark.parametrize(("memory_mhz", "bus_bits"), [(3201, 6016), (3201, 6144), (3201, 5120), (2619, 6144), (0, 0)])
def test_an_h200_has_its_profile_unchanged_whatever_its_exact_clocks(mhz, memory_mhz, bus_bits):
    assert vars(profile_of(card(H200.name, 90, 132, mhz, memory_mhz, bus_bits, 60))) == vars(FITTED)


def test_another_card_scales_what_its_rates_bound_and_nothing_else():
    def gain(gpu, model, feature):
        return FITTED.weights[model][feature] / profile_of(gpu).weights[model][feature]

    assert profile_of(H100).weights == FITTED.weights
    assert profile_of(H100).bytes_per_us_per_sm / FITTED.bytes_per_us_per_sm == pytest.approx(3.35 / 4.8, rel=0.01)
    assert profile_of(A100).cycles_per_us / FITTED.cycles_per_us == pytest.approx(1410 / 1980)
    assert gain(L4, "narrow", "mma") == pytest.approx(2 * gain(RTX_4090, "narrow", "mma"))
    assert [gain(T4, "matmul_general", name) for name in ("fma_8x8", "fma64", "launch")] == [1 / 2, 1 / 32, 1]


@pytest.mark.parametrize("gpu", CARDS, ids=lambda gpu: gpu.name)
def test_a_layer_that_memory_bounds_is_estimated_by_the_cards_own_bandwidth(gpu):
    problem = make_problem("forward", (128, 112, 112, 64), (64, 3, 3, 1), padding=1, groups=64)
    floor_us = problem.nbytes / gpu.rates.bytes_per_us_per_sm / gpu.sm_count
    assert floor_us < plan_conv(problem, gpu).estimate_us < 2 * floor_us


def test_the_nearest_fitted_profile_is_the_one_that_is_scaled(tmp_path, monkeypatch):
    (tmp_path / "l4.json").write_text(json.dumps(asdict(replace(FITTED, weights={"toy": {"mma": 3}}, rates=L4.rates))))
    shutil.copy(profile.H200, tmp_path)
    monkeypatch.setattr(profile, "H200", tmp_path / "h200.json")
    monkeypatch.setattr(profile, "_scaled_profile", profile._scaled_profile.__wrapped__)
    assert [profile_of(gpu).weights.get("toy") for gpu in (L4, RTX_4090, H100)] == [{"mma": 3}, {"mma": 6}, None]
