import functools
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl
from minidl import nn
from minidl.core import dtypes
from minidl.core.backend import Interpreter
from minidl.core.geometry import Window
from minidl.core.primitives import (
    POINTWISE_OPS,
    REDUCE_OPS,
    Check,
    Gather,
    MaxPool,
    MaxPoolGrad,
    Nonzero,
    Permute,
    Pointwise,
    RandomBits,
    Reduce,
    Reshape,
    Scatter,
    Slice,
    Sort,
)
from minidl.core.registry import use_backend
from minidl.fusion import fuse
from minidl.numpy_backend import NumpyBackend
from minidl.testing.checks import ProgramBuilder, check_primitive, check_program
from minidl_cupy.compiler.codegen import domain
from minidl_cupy.compiler.layout import default_order, dense_layout
from minidl_cupy.compiler.lowering.program import lower
from minidl_cupy.device.cubins import compile_kernel
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.executor.backend import CupyBackend
from tests.fusion.drawing import draw_inputs, programs
from tests.tracing.twins import program_of


def upload(backend, array, reversed_axes):
    """In memory the axes are in their own order, or the reverse."""
    if not reversed_axes:
        return backend.from_host(array)
    return backend.run(Permute(tuple(range(array.ndim))[::-1]), backend.from_host(array.T.copy()))[0]


@given(programs(), st.lists(st.booleans(), min_size=16, max_size=16))
def test_fused_kernels_give_the_bits_of_the_unfused_reference(kernel_backend, program, turned):
    buffers = [upload(kernel_backend, *pair) for pair in zip(draw_inputs(program), turned, strict=False)]
    executable = kernel_backend.compile(program)
    for _ in range(2):
        check_program(kernel_backend, program, executable, *buffers)


@settings(max_examples=settings().max_examples // 5)
@given(programs())
def test_64_bit_indices_give_the_same_results(kernel_backend, monkeypatch, program):
    monkeypatch.setattr(domain, "NARROW_LIMIT", 0)
    buffers = map(kernel_backend.from_host, draw_inputs(program))
    check_program(kernel_backend, program, kernel_backend.compile(program), *buffers)


def test_fusing_changes_no_bit_of_rounded_arithmetic(kernel_backend):
    x, y = np.random.default_rng(0).standard_normal((2, 4096)).astype(dtypes.bfloat16.numpy)
    node = ProgramBuilder(x, y)
    value, other = node.inputs
    for op, dtype in (
        ("mul", dtypes.float32),
        ("add", dtypes.float32),
        ("mul", dtypes.bfloat16),
        ("sub", dtypes.float32),
    ):
        value = node(Pointwise(op, dtype), value if op == "add" else node(Pointwise("div", dtype), value, 0.3), other)
    program, buffers = node.build(value), [kernel_backend.from_host(array) for array in (x, y)]
    fused = kernel_backend.compile(program)(*buffers)
    separate = Interpreter(kernel_backend, program)(*buffers)
    np.testing.assert_array_equal(kernel_backend.to_host(*fused), kernel_backend.to_host(*separate))


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float16, dtypes.float32], ids=str)
@pytest.mark.parametrize(("side", "stride"), [(2, 2), (3, 2), (3, 1)])
def test_a_pool_picks_the_reference_tap_among_ties_zeros_and_nans(kernel_backend, dtype, side, stride):
    info, generator = ml_dtypes.finfo(dtype.numpy), np.random.default_rng(0)
    sizes = [0, float(info.smallest_subnormal), 1, 1 + float(info.eps), float(info.max), np.inf]
    shape, values = (3, 16, 21, 19), np.array([*sizes, *(-np.array(sizes)), np.nan, -np.nan])
    # Each channel draws from a few of the values, so that every one of them ties, and wins.
    palettes = generator.choice(values, (*shape[:2], 3))
    x = np.take_along_axis(palettes, generator.integers(3, size=(*shape[:2], 21 * 19)), 2).reshape(shape)
    window = Window(shape[2:], (side, side), (stride, stride), ((side // 2,) * 2,) * 2, (1, 1))
    x = x.astype(dtype.numpy)
    found, expected = (
        kernel_backend.run(MaxPool(window), kernel_backend.from_host(x)),
        NumpyBackend().run(MaxPool(window), x),
    )
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(kernel_backend.to_host(result).astype(np.float64), wanted.astype(np.float64))
    gradient = generator.integers(-3, 4, expected[1].shape).astype(dtype.numpy)
    check_primitive(kernel_backend, MaxPoolGrad(window), gradient, expected[1])


def test_new_sizes_and_numbers_compile_nothing(device):
    backend = CupyBackend(device)

    def work(rows, columns, number):
        x = np.random.default_rng(rows).standard_normal((rows, columns), np.float32)
        check_primitive(backend, Pointwise("mul", dtypes.float32), x, number)
        check_primitive(backend, Pointwise("add", dtypes.float32), x, x[:1])
        check_primitive(backend, Reduce("sum", (0,), dtypes.float32), x)

    work(2000, 8, 0.5)
    loaded = len(device.functions)
    work(3001, 24, -7)
    assert len(device.functions) == loaded


def lowered_kernels(program, architecture):
    gpu = DeviceProperties("planned", architecture, 132, 227 << 10 if architecture == 90 else 64 << 10)
    layouts = [dense_layout(value.spec, default_order(len(value.spec.shape))) for value in program.inputs]
    lowered = lower(fuse(program), layouts, gpu)
    return list(dict.fromkeys(task.work.kernel for task in lowered.tasks))


def test_a_kernel_takes_each_tensors_address_once():
    node = ProgramBuilder(*np.zeros((2, 64), np.float32))
    (kernel,) = lowered_kernels(node.build(node(Pointwise("add", dtypes.float32), *node.inputs)), 90)
    assert len(re.findall(r"float\* tensor", kernel.source)) == 3


def step_program():
    """Has every sweep, both pools, and epilogues with both kinds of statistics."""
    with use_backend("numpy"):
        layers = [layer for _ in range(2) for layer in (nn.Conv2d(64, 64, 3, 1, 1), nn.BatchNorm2d(64), nn.ReLU())]
        model = nn.Sequential(*layers, nn.MaxPool2d(3, 2, 1))
        optimizer = minidl.optim.AdamW(model.parameters())

        @minidl.compile
        def step(x):
            with minidl.autocast("cpu", minidl.bfloat16):
                model(x).float().square().mean().backward()
            optimizer.step()

        step(minidl.randn(2, 64, 16, 16))
    return program_of(step)


def library_program(dtype):
    """Has every pointwise operation, reducer and hand-written kernel."""
    node = ProgramBuilder(np.zeros((8, 40), dtype.numpy), np.zeros((8, 40), np.int64), np.zeros(2, np.int64))
    x, index, state = node.inputs
    mask = node(Pointwise("lt", dtype), x, 0)
    outputs = [
        node(Pointwise(op, dtype), *[mask] * (op == "where"), *[x] * min(arity, 2))
        for op, (arity, kinds) in POINTWISE_OPS.items()
        if dtype.kind in kinds
    ]
    outputs += [node(Reduce(op, (1,), dtype), x) for op in REDUCE_OPS if op != "moments" or dtype.is_floating_point]
    outputs += [node(Gather(1), x, index), node(Scatter(0, "set"), x, index, x), node(Scatter(1, "add"), x, index, x)]
    outputs += [node(Gather(0, in_range=True), x, index), node(Scatter(1, "set", in_range=True), x, index, x)]
    node(Check(ValueError, "x must be negative"), x, mask)
    first_row = node(Reshape((40,)), node(Slice((0, 0), (1, 1), (1, 40)), mask))
    return node.build(*outputs, node(Sort(1), x), node(RandomBits((8,)), state), node(Nonzero(1), first_row))


def many_terms_program():
    """As the gradient of a bias whose result has many readers."""
    node = ProgramBuilder(*[np.zeros((4096, 64), ml_dtypes.bfloat16)] * 16)
    total = functools.reduce(functools.partial(node, Pointwise("add", dtypes.bfloat16)), node.inputs)
    return node.build(node(Reduce("sum", (0,), dtypes.float32), total))


@pytest.mark.parametrize(
    ("program", "architecture"), [(step_program, 75), (step_program, 90), (many_terms_program, 90)]
)
def test_a_training_steps_kernels_compile_for_the_card_without_spills(program, architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    for kernel in lowered_kernels(program(), architecture):
        log = compile_kernel(kernel, architecture).log
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, f"{kernel.operation}: {log}"


@pytest.mark.parametrize(("dtype", "architecture"), [(dtypes.float16, 80), (dtypes.float64, 100), (dtypes.int8, 120)])
def test_every_operation_compiles_for_the_card(dtype, architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    for kernel in lowered_kernels(library_program(dtype), architecture):
        assert compile_kernel(kernel, architecture).cubin
