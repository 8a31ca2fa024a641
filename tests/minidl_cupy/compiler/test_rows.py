"""Chains of groups, whose rows stay in registers."""

import os
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl
import minidl.nn.functional as F
from minidl.core.primitives import Pointwise, Reduce
from minidl.core.registry import use_backend
from minidl.fusion import fuse
from minidl.testing.checks import ProgramBuilder, check_program
from minidl_cupy.compiler.codegen import domain, rows
from minidl_cupy.compiler.layout import dense_layout, row_major
from minidl_cupy.compiler.lowering.program import lower
from minidl_cupy.device.cubins import compile_kernel
from minidl_cupy.device.interface import DeviceProperties
from tests.fusion.drawing import draw_inputs, programs
from tests.tracing.twins import program_of

NORMS = {
    "layer": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "rms": lambda x, weight, bias: F.rms_norm(x, weight.shape, weight) + bias,
    "softmax": lambda x, weight, bias: (x * weight + bias).softmax(-1),
}


@settings(max_examples=settings().max_examples // 3)
@given(programs(most_moves=2, convolves=False, rows=True), st.sampled_from([domain.NARROW_LIMIT] * 3 + [0]))
def test_chained_kernels_give_the_bits_of_the_unfused_reference(kernel_backend, monkeypatch, program, limit):
    monkeypatch.setattr(domain, "NARROW_LIMIT", limit)
    buffers = map(kernel_backend.from_host, draw_inputs(program))
    check_program(kernel_backend, program, kernel_backend.compile(program), *buffers)


def forward(name, x, residual, weight, bias):
    """A residual sum, the norm, an activation and a cast."""
    total = x + residual
    return total, F.silu(NORMS[name](total, weight, bias)).to(x.dtype)


def both_passes(name, *tensors):
    *leaves, gradient = tensors
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    total, output = forward(name, *leaves)
    return output.detach(), *minidl.autograd.grad((total, output), leaves, (gradient.to(total.dtype), gradient))


def operands(shape):
    generator = np.random.default_rng(shape[-1])
    x, residual, gradient = generator.standard_normal((3, *shape))
    weight, bias = generator.standard_normal((2, shape[-1]))
    return [array.astype(np.float32) for array in (x, residual, weight, bias, gradient)]


def lowered(function, name, shape, dtype, architecture=90):
    wide = minidl.float64 if dtype is minidl.float64 else minidl.float32
    with use_backend("numpy"):
        pairs = zip(operands(shape), (dtype, wide, wide, wide, dtype), strict=True)
        tensors = [minidl.tensor(array, dtype=each) for array, each in pairs]
        compiled = minidl.compile(lambda *given: function(name, *given))
        compiled(*tensors[: 4 if function is forward else 5])
    return kernels_of(program_of(compiled), architecture)


def kernels_of(program, architecture=90):
    layouts = [dense_layout(value.spec, row_major(len(value.spec.shape))) for value in program.inputs]
    gpu = DeviceProperties("planned", architecture, 132, 64 << 10)
    return [task.work.kernel for task in lower(fuse(program), layouts, gpu).tasks]


def run(name, arrays, dtype=minidl.float32):
    results = minidl.compile(lambda *given: both_passes(name, *given))(*(minidl.tensor(x, dtype=dtype) for x in arrays))
    return [result.cpu().numpy() for result in results]


# Teams within a warp and of several warps, rows that leave threads idle, and blocks that take several turns.
SMALL = [("layer", (700, 12)), ("layer", (3, 17, 388)), ("rms", (1, 1500)), ("softmax", (45, 49))]
LARGE = [
    pytest.param(name, shape, marks=pytest.mark.gpu)
    for name in NORMS
    for shape in ((100_003, 96), (6304, 768), (3001, 2048), (50_000, 197), (300, 8192), (40, 20_000))
]


@pytest.mark.parametrize(("name", "shape"), SMALL + LARGE)
def test_norms_and_their_gradients_are_as_exact_as_float32_sums_allow(kernel_backend, name, shape):
    arrays = operands(shape)
    with use_backend("numpy"):
        expected = run(name, arrays, minidl.float64)
    found = run(name, arrays)
    for got, again, wanted in zip(found, run(name, arrays), expected, strict=True):
        terms = np.prod(shape) // wanted.size + shape[-1]
        bound = 4 * np.finfo(np.float32).eps * np.sqrt(terms) * np.abs(wanted).max()
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound)
        np.testing.assert_array_equal(got, again)


@pytest.mark.parametrize("length", [12, 776])
def test_a_rows_statistics_are_exact_far_from_zero_and_no_other_row_spoils_them(kernel_backend, length):
    x = np.tile(np.float32([1e6 - 1, 1e6 + 1]), (5, length // 2))
    x[1], x[2, 3], x[3, -1] = 12345.678, np.nan, np.inf
    found = F.layer_norm(minidl.tensor(x), (length,), minidl.ones(length), eps=0.0625).cpu().numpy()
    np.testing.assert_allclose(found[[0, 4]], (x[[0, 4]] - 1e6) / 1.0625**0.5, rtol=4 * np.finfo(np.float32).eps)
    assert not found[1].any() and np.isnan(found[2:4]).all()


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_kernel_until_its_rows_outgrow_the_registers(name):
    def names(function, length):
        return [kernel.name for kernel in lowered(function, name, (6, length), minidl.bfloat16)]

    assert names(forward, 8) == names(forward, 197) == names(forward, 8192) == ["fused_rows"]
    assert names(both_passes, 768) == ["fused_rows", "fused_merging"]
    assert "fused_rows" not in names(forward, 20_000) + names(both_passes, 8192)


def test_a_chain_with_the_most_arrays_and_sums_takes_fewer_lanes_to_fit(kernel_backend):
    arrays = np.random.default_rng(0).integers(-3, 4, (5, 37, 264))
    node = ProgramBuilder(arrays[0].astype(minidl.bfloat16.numpy), *arrays[1:].astype(np.float32))
    first, *others = node.inputs
    shifted = node(Pointwise("sub", minidl.float32), first, node(Reduce("max", (1,), minidl.float32), first))
    products = [node(Pointwise("mul", minidl.float32), shifted, other) for other in others]
    program = node.build(*(node(Reduce("sum", (0,), minidl.float32), product) for product in products))
    buffers = [
        kernel_backend.from_host(x.astype(value.spec.dtype.numpy)) for x, value in zip(arrays, node.inputs, strict=True)
    ]
    check_program(kernel_backend, program, kernel_backend.compile(program), *buffers)
    chain, _ = kernels_of(program)
    assert "COUNT = 4" in chain.source


def test_rows_that_lie_across_memory_run_as_separate_groups(kernel_backend):
    x = np.random.default_rng(0).standard_normal((40, 24), np.float32)
    compiled = minidl.compile(lambda x: x.T.softmax(1))
    found, weights = compiled(minidl.tensor(x)).cpu().numpy(), np.exp(x.T.astype(np.float64))
    np.testing.assert_allclose(found, weights / weights.sum(1, keepdims=True), rtol=40 * np.finfo(np.float32).eps)
    assert all(unit.link for unit in fuse(program_of(compiled)).units)
    assert minidl.tracing.describe(compiled).count(" MB") == 3


@given(st.integers(1, 3000), st.integers(1, 8))
def test_a_team_covers_its_row_with_part_of_one_warp_or_with_whole_warps(vectors, most_steps):
    teams = rows.choose_teams(vectors, most_steps)
    assert (teams is None) == (vectors > rows.MOST_THREADS * most_steps)
    if teams:
        assert vectors <= teams.width * teams.steps < 2 * vectors and teams.steps <= most_steps
        assert 32 % teams.width == 0 or (teams.width % 32 == 0 and teams.width <= rows.MOST_THREADS)


EVERY_CASE = [
    (function, name, length, dtype, architecture)
    for function in (forward, both_passes)
    for name in NORMS
    for length in (96, 197, 768, 1026, 2048)
    for dtype in (minidl.bfloat16, minidl.float32, minidl.float64)
    for architecture in (75, 80, 89, 90, 100, 120)
]
SOME_CASES = [(both_passes, "layer", 768, minidl.bfloat16, 90), (forward, "softmax", 197, minidl.float32, 75)]


@pytest.mark.parametrize("case", EVERY_CASE if os.environ.get("MINIDL_COMPILE_ALL") else SOME_CASES)
def test_the_kernels_compile_for_the_card_without_spills(case):
    pytest.importorskip("cuda.bindings.nvrtc")
    function, name, length, dtype, architecture = case
    kernel = lowered(function, name, (6, length), dtype, architecture)[0]
    assert set(re.findall(r"(\d+) bytes spill", compile_kernel(kernel, architecture).log)) == {"0"}
