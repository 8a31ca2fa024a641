"""Kernels compile for every architecture, with no spills. MINIDL_COMPILE_ALL=1 compiles every variant."""

import os
import re
from contextlib import closing

import pytest

import minidl.nn.functional as F
from minidl.core import dtypes
from minidl_cupy.benchmark.table import table_layers
from minidl_cupy.device.batch import Batch
from minidl_cupy.device.cubins import compile_kernel
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from minidl_cupy.tuning.problem import PASSES, Problem
from tests.cards import BY_ARCHITECTURE
from tests.minidl_cupy.kernels.conv.fused import fused_plans
from tests.minidl_cupy.kernels.conv.harness import make_problem, plans_of

pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")

EVERY_VARIANT = bool(os.environ.get("MINIDL_COMPILE_ALL"))
SOME_TARGETS = {dtypes.bfloat16: (75, 90), dtypes.float16: (80, 120), dtypes.float32: (89, 90, 100)}
TARGETS = [
    (architecture, dtype)
    for dtype in dtypes.FLOATS
    for architecture in (BY_ARCHITECTURE if EVERY_VARIANT else SOME_TARGETS.get(dtype, ()))
]


def kernels_for(architecture, dtype):
    """A covering set has one variant of each kernel template for each pass, with and without a cluster."""
    gpu = BY_ARCHITECTURE[architecture]
    kernels = {}
    for problem in (Problem(conv_pass, layer.geometry, dtype) for layer in table_layers() for conv_pass in PASSES):
        plans = candidate_plans(problem, gpu)
        for kernel in (launch.kernel for plan in (plans if EVERY_VARIANT else plans[:1]) for launch in plan.launches):
            kind = (kernel.name, kernel.operation.name.partition("<")[0], kernel.cluster > 1)
            kernels.setdefault(kernel if EVERY_VARIANT else kind, kernel)
    return list(kernels.values())


def check_reports(kernels, architecture):
    """ptxas's C75xx notes say that it serialized wgmmas or injected a wait, and such code has given wrong values."""
    with closing(Batch(lambda kernel: compile_kernel(kernel, architecture))) as batch:
        batch.add(kernels)
        compiled = [result for _, result in batch.results()]
    faults = {
        kernel.operation: found
        for kernel, result in zip(kernels, compiled, strict=True)
        if (found := re.findall(r"\b[1-9]\d* bytes spill stores|C75\d\d|out of range", result.log))
    }
    assert all(
        "0 bytes spill stores" in result.log
        for kernel, result in zip(kernels, compiled, strict=True)
        if kernel.operation not in faults
    )
    assert not faults
    # Warpgroups that trade registers would wait for ever if the block began with any other count.
    traders = ("conv::hopper::FpropDgrad<", "conv::hopper::WgradTf32<", "matmul::TmaLoop<")
    assert all(
        "Used 168 registers" in result.log
        for kernel, result in zip(kernels, compiled, strict=True)
        if kernel.operation.name.startswith(traders)
    )


@pytest.mark.parametrize(("architecture", "dtype"), TARGETS, ids=str)
def test_kernels_compile_with_no_spills_and_no_serialized_mmas(architecture, dtype):
    kernels = kernels_for(architecture, dtype)
    assert len(kernels) >= 4
    check_reports(kernels, architecture)


@pytest.mark.parametrize(
    ("architecture", "name", "conv_pass", "dtype"),
    [
        (80, "resnet20-16", "forward", dtypes.bfloat16),
        (80, "airbench-256", "input_grad", dtypes.bfloat16),
        (80, "unet3d-128", "input_grad", dtypes.bfloat16),
        (80, "airbench-64-256", "forward", dtypes.float32),
        (89, "3x3-128", "input_grad", dtypes.bfloat16),
        (86, "mnist-first", "input_grad", dtypes.bfloat16),
        (100, "mnist-first", "forward", dtypes.bfloat16),
        (100, "1x1-64-256", "weight_grad", dtypes.bfloat16),
        (100, "convnext-96", "weight_grad", dtypes.bfloat16),
        (120, "cifar-first", "forward", dtypes.float32),
    ],
    ids=str,
)
def test_kernels_that_fill_a_hopper_sm_fit_those_of_other_cards(architecture, name, conv_pass, dtype):
    (layer,) = (layer for layer in table_layers() if layer.name == name)
    plan = candidate_plans(Problem(conv_pass, layer.geometry, dtype), BY_ARCHITECTURE[architecture])[0]
    check_reports([plan.launches[0].kernel], architecture)


@pytest.mark.parametrize(("architecture", "inputs", "outputs"), [(75, 192, 64), (90, 24, 192)])
def test_the_thin_tiles_that_have_fewest_registers_to_spare_fit(architecture, inputs, outputs):
    dtype = dtypes.bfloat16 if architecture > 75 else dtypes.float16
    problem = make_problem("forward", (64, 56, 56, inputs), (outputs, 1, 1, inputs), dtype)
    plans = plans_of(problem, BY_ARCHITECTURE[architecture], "thin")
    check_reports([plan.launches[0].kernel for plan in plans if plan.algorithm.startswith("thin:64")], architecture)


@pytest.mark.parametrize("tail", ["residual", "norm"])
@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float16, dtypes.float32], ids=str)
def test_accumulators_that_start_from_a_fused_bias_are_left_alone_while_in_flight(dtype, tail):
    """The covering set has each count of blocks in a warpgroup, in the dtype whose bias is widened by a shift."""
    if dtype is not dtypes.bfloat16 and not EVERY_VARIANT:
        pytest.skip("needs MINIDL_COMPILE_ALL=1")

    def block(x, weight, bias):
        y = F.conv2d(x, weight, bias, padding=1)
        return (y + x).relu() if tail == "residual" else F.batch_norm(y, None, None, training=True)

    shapes = [((batch, size, 8, 8), (size, size, 3, 3), (size,)) for batch, size in ((64, 256), (1, 512), (64, 144))]
    plans = [plan for each in shapes[: None if EVERY_VARIANT else 1] for plan in fused_plans(block, each, dtype)]
    wanted = "wgmma:" if EVERY_VARIANT else {"residual": "wgmma:128x128-turns", "norm": "wgmma:256x128"}[tail]
    wanted = (wanted, "wgmma:64x128-turns")
    kernels = {plan.launches[0].kernel for plan in plans if plan.algorithm.startswith(wanted)}
    assert len(kernels) >= 2
    check_reports(list(kernels), 90)
