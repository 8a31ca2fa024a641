"""Each schedule, cluster, store and pair of majors gives exact results, and compiles as it was written."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

import minidl
from minidl.core.dtypes import DType, bfloat16, float16, float32, float64
from minidl_cupy.device.cubins import compile_kernel
from minidl_cupy.kernels.matmul import work
from minidl_cupy.kernels.matmul.dispatch import matmul_plans
from tests.emulator import AMPERE, HOPPER, TURING, EmulatedDevice
from tests.minidl_cupy.kernels.conv import harness as conv
from tests.minidl_cupy.kernels.matmul.harness import check_plans, make_problem, plans_of


class Case(NamedTuple):
    """Runs the best plan whose name matches. With two SMs, persistent blocks loop."""

    pattern: str
    sizes: tuple[int, int, int]
    majors: str
    dtype: DType = bfloat16
    kind: str = "plain"
    sm_count: int = 2
    options: tuple = ()

    def __str__(self):
        return f"{self.pattern}-{self.majors}-{self.dtype.name}-{self.kind}"

    @property
    def problem(self):
        return make_problem(*self.sizes, self.majors, self.dtype, **dict(self.options))

    def plan(self, gpu):
        """None if the card has no such kernel."""
        plans = plans_of(self.problem, replace(gpu, sm_count=self.sm_count), self.kind)
        found = [plan for plan in plans if re.search(self.pattern, plan.algorithm)]
        assert found or not gpu.has.wgmma, [plan.algorithm for plan in plans]
        return found[0] if found else None


BATCHED = (("batch", (2, 2, 2)), ("broadcast", ("1", "02")))
HIGHEST, UNALIGNED = (("precision", "highest"),), (("align", 1), ("batch", (3,)))
ODD_A = (("align", (1, 8)), ("batch", (3,)))
CASES = [
    Case(r"128x256-shareb-tma\d$", (300, 264, 328), "kt", kind="bias"),
    Case(r"pingpong-sharea$", (270, 392, 136), "tk", float16, "sums"),
    Case(r"192x192-cluster2", (200, 200, 328), "tt", sm_count=132),
    Case(r"lone-cluster4$", (70, 131, 600), "kk", kind="sums", sm_count=132),
    Case(r"wgmma.*split", (70, 72, 1100), "tt", kind="bias", sm_count=16),
    Case(r"64x64-pingpong-tma", (70, 72, 24), "kt", options=BATCHED),
    Case(r"128x128-pingpong-share.-tma", (260, 136, 72), "kk", float32),
    Case(r"128x128-pingpong$", (270, 136, 168), "kt", float32, "sums"),
    Case(r"256x128-tma\d$", (136, 264, 168), "tt", float32, "bias"),
    Case(r"fma8:64x64$", (136, 132, 72), "kt", float32, "sums", options=HIGHEST),
    Case(r"fma8:128x64-split", (70, 67, 600), "tk", float32, "bias", 16, HIGHEST),
    Case(r"^mma:64x64$", (67, 70, 131), "kt", options=UNALIGNED),
    Case(r"128x160-exchanged-sharea-tma", (330, 136, 136), "kt", kind="bias"),
    Case(r"192x96-exchanged$", (203, 264, 72), "kt", float16, "sums"),
    Case(r"128x64-realigned-pingpong$", (270, 136, 331), "kt", kind="sums", options=ODD_A),
    Case(r"128x128-realigned-tma\d-split", (255, 72, 1100), "tt", float16, sm_count=8, options=ODD_A[:1]),
    Case(r"128x128-realigned-tma\d$", (700, 120, 301), "kt", options=ODD_A[:1]),  # it keeps all that it can of B
    Case(r"64x128-realigned-pingpong$", (330, 70, 75), "kk", float16, "bias", options=ODD_A[:1]),
    Case(r"64x64-realigned", (67, 70, 9), "tk", kind="bias", options=ODD_A),
    Case(r"fma:64x64$", (67, 9, 35), "tk", float64, "bias", options=BATCHED),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_kind_of_kernel_is_exact(device, case):
    if not (plan := case.plan(device.properties)):
        pytest.skip("this card has no such kernel")
    check_plans(device, case.problem, [plan], case.kind)


def test_what_lies_beside_an_unaligned_view_stays_out(kernel_backend):
    draw = np.random.default_rng(0).integers
    left, right = draw(-2, 3, (300, 203)).astype(np.float16), draw(-2, 3, (192, 64)).astype(np.float16)
    left[:, :3] = left[:, 195:] = np.nan
    found = minidl.tensor(left)[:, 3:195] @ minidl.tensor(right)
    np.testing.assert_array_equal(found.cpu().numpy(), left[:, 3:195] @ right)


def test_bands_of_unequal_width_cover_every_tile(device, monkeypatch):
    monkeypatch.setattr(work, "BAND_COLUMNS", 128)
    monkeypatch.setattr(work, "_BAND_BYTES", 0)
    problem = make_problem(131, 7 * 64, 8, "kt", batch=(2,))
    plan = next(plan for plan in plans_of(problem, device.properties) if plan.algorithm == "fma:64x64")
    grid = plan.launches[0].params["work"]["grid"]
    assert (grid["band_width"], grid["last_band_width"], grid["last_band"]) == (2, 1, 3)
    check_plans(device, problem, [plan])


@pytest.mark.parametrize("conv_pass", ["forward", "input_grad", "weight_grad"])
def test_a_1x1_convolution_is_a_matrix_product(device, conv_pass):
    if not device.properties.has.wgmma:
        pytest.skip("these kernels need wgmma")
    problem = conv.make_problem(conv_pass, (3, 7, 5, 72), (40, 1, 1, 72))
    conv.check_family(device, problem, "matmul:", limit=1, bias=conv_pass == "forward")
    for other in ({"stride": 2}, {"padding": 1}, {"stride": 3, "padding": 7}):
        assert not conv.plans_of(conv.make_problem(conv_pass, (3, 7, 7, 72), (40, 1, 1, 72), **other), HOPPER, "matmul")


def test_kernels_compile_with_no_spills_and_no_serialized_mmas():
    pytest.importorskip("cuda.bindings.nvrtc")
    cases = CASES if os.environ.get("MINIDL_COMPILE_ALL") else [CASES[at] for at in (0, 2, 8)]
    for kernel in (launch.kernel for case in cases for launch in case.plan(HOPPER).launches):
        log, threads = compile_kernel(kernel, 90).log, kernel.operation.THREADS
        assert " 0 bytes stack frame" in log and not re.search(r"C75\d\d", log), f"{kernel.operation}: {log}"
        if threads > 256:  # warpgroups that trade registers would wait for ever if the block began with other counts
            assert f"Used {65536 // threads // 8 * 8} registers" in log


@pytest.mark.parametrize("gpu", [AMPERE, TURING], ids=lambda gpu: gpu.name)
def test_older_cards_have_a_plan_for_every_case(gpu):
    for problem in (case.problem for case in CASES):
        plans = matmul_plans(problem, gpu, problem.plain_epilogue)
        assert plans and all(plan.launches[0].shared_bytes <= gpu.shared_bytes for plan in plans)
        has_mma = problem.allows_tensor_cores and (gpu is AMPERE or problem.dtype is float16)
        assert {plan.family for plan in plans} - {"fma8"} == ({"fma", "mma"} if has_mma else {"fma"})


FILLING = [
    ((4100, 2312, 840), "kk", bfloat16, "high", "bias"),
    ((4100, 2312, 840), "kt", float16, "high", "sums"),
    ((776, 1544, 20001), "tt", bfloat16, "high", "plain"),
    ((3136, 768, 3072), "kt", bfloat16, "high", "bias"),
    ((130, 1000, 4104), "kk", bfloat16, "high", "bias"),
    ((4100, 2312, 420), "kt", float32, "high", "sums"),
    ((776, 1544, 10001), "tt", float32, "high", "plain"),
    ((2100, 2312, 420), "kt", float32, "highest", "bias"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("sizes", "majors", "dtype", "precision", "kind"), FILLING, ids=str)
def test_the_best_plans_are_exact_at_sizes_that_fill_the_card(device, sizes, majors, dtype, precision, kind):
    assert not isinstance(device, EmulatedDevice)
    problem = make_problem(*sizes, majors, dtype, precision)
    check_plans(device, problem, plans_of(problem, device.properties, kind)[:4], kind)


@pytest.mark.gpu
@pytest.mark.parametrize(("sizes", "majors"), [((60003, 136, 255), "kt"), ((251, 136, 60003), "tt")], ids=str)
def test_an_unaligned_operand_is_exact_at_sizes_that_fill_the_card(device, sizes, majors):
    problem = make_problem(*sizes, majors, align=(1, 8))
    check_plans(device, problem, plans_of(problem, device.properties, "bias")[:4], "bias")
