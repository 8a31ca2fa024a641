"""`compile`. Most programs run on whole numbers, so that any fusion or order of summing must be exact."""

from functools import partial

import numpy as np
import pytest

from minidl.core.backend import Backend
from minidl.core.dtypes import DType, bfloat16, float32, int64
from minidl.core.geometry import Window, conv_geometry
from minidl.core.primitives import (
    Broadcast,
    Concat,
    Conv,
    ConvInputGrad,
    ConvWeightGrad,
    Gather,
    Iota,
    Matmul,
    MaxPool,
    MaxPoolGrad,
    Pad,
    Permute,
    Pointwise,
    RandomBits,
    Reduce,
    Reshape,
    Scatter,
    Slice,
)
from minidl.core.program import Program
from minidl.testing.checks import ProgramBuilder, assert_holds, check_program, read
from minidl.testing.operands import LAYOUTS, conv_operands, place, random_array, small_integers
from minidl.testing.suite.cases import each
from minidl.testing.tolerances import sum_error

both_modes = each("replayed", {"eager": False, "replayed": True})
ADD, SUB, MUL, MAXIMUM = (Pointwise(op, float32) for op in ("add", "sub", "mul", "maximum"))
LAYER = conv_geometry("conv", (4, 16, 8, 8), (16, 16, 3, 3), padding=1)


def _whole_numbers(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [small_integers(shape, float32, seed) for seed, shape in enumerate(shapes)]


def _check(backend: Backend, program: Program, *arrays: np.ndarray, error: float | None = None) -> None:
    """Three calls on the same buffers: a backend may warm up in one, record in the next, and replay after that."""
    buffers = [place(backend, array, "channels_last" if array.ndim > 2 else "contiguous")[0] for array in arrays]
    executable = backend.compile(program)
    for _ in range(3):
        check_program(backend, program, executable, *buffers, error=error)


@both_modes
def test_a_program_gives_results_of_different_shapes(backend: Backend, replayed: bool) -> None:
    arrays = _whole_numbers((33, 20), (20,), ())
    node = ProgramBuilder(*arrays)
    matrix, row, scalar = node.inputs
    scaled = node(MUL, row, scalar)
    shifted = node(MAXIMUM, node(ADD, matrix, scaled), 0)
    sums = [node(Reduce("sum", axes, float32), shifted) for axes in ((0,), (1,), (0, 1))]
    node(SUB, matrix, 1)  # nothing uses this
    _check(backend, node.build(scaled, shifted, *sums, node(SUB, shifted, sums[1]), replayed=replayed), *arrays)


@both_modes
def test_outputs_are_memory_of_their_own(backend: Backend, replayed: bool) -> None:
    (array,) = _whole_numbers((4, 4))
    node = ProgramBuilder(array)
    (source,) = node.inputs
    doubled, transpose = node(ADD, source, source), Permute((1, 0))
    repeated = node(Broadcast((4, 4)), node(Reduce("sum", (0,), float32), source))
    results = source, node(transpose, source), doubled, doubled, node(transpose, doubled), repeated
    program = node.build(*results, replayed=replayed)
    buffer, _ = place(backend, array)
    buffers = [buffer, *check_program(backend, program, backend.compile(program), buffer)]
    markers = [random_array((4, 4), float32, seed) for seed in range(len(buffers))]
    for written, marker in zip(buffers, markers, strict=True):
        backend.write(written, backend.from_host(marker))
    for written, marker in zip(buffers, markers, strict=True):
        assert_holds(backend, written, marker)


@both_modes
def test_later_calls_leave_earlier_outputs_alone(backend: Backend, replayed: bool) -> None:
    arrays = _whole_numbers(*[(50,)] * 4)
    node = ProgramBuilder(arrays[0])
    executable = backend.compile(node.build(node(MUL, *node.inputs, 3), replayed=replayed))
    outputs = [executable(backend.from_host(array))[0] for array in arrays]
    for output, array in zip(outputs, arrays, strict=True):
        assert_holds(backend, output, 3 * array)


@both_modes
def test_nodes_read_inputs_as_they_were_on_entry(backend: Backend, replayed: bool) -> None:
    arrays = _whole_numbers(*[(70, 70)] * 4)
    node = ProgramBuilder(*arrays)
    first, second, third, fourth = node.inputs
    turned, stepped = node(ADD, node(Permute((1, 0)), third), 1), node(ADD, fourth, 1)
    writes = {first: second, second: first, third: turned, fourth: stepped}
    late_reader = node(Reduce("sum", (0,), float32), node(MUL, fourth, turned))
    _check(backend, node.build(first, stepped, late_reader, writes=writes, replayed=replayed), *arrays)


@both_modes
def test_a_resident_input_may_be_rewritten_or_replaced(backend: Backend, replayed: bool) -> None:
    arrays = _whole_numbers(*[(9, 8)] * 3)
    node = ProgramBuilder(*arrays[:2])
    weight, gradient = node.inputs
    program = node.build(writes={weight: node(SUB, weight, gradient)}, replayed=replayed)
    executable = backend.compile(program)
    first, step, second = (place(backend, array)[0] for array in arrays)
    for buffer in (first, first, first, second, first):
        check_program(backend, program, executable, buffer, step)
        backend.write(first, step)


@both_modes
def test_one_executable_takes_inputs_in_any_layout(backend: Backend, replayed: bool) -> None:
    (array,) = _whole_numbers((2, 8, 3, 5))
    node = ProgramBuilder(array, array)
    program = node.build(node(Reshape((2, 120)), node(MUL, *node.inputs)), replayed=replayed)
    executable = backend.compile(program)
    for layout in LAYOUTS:
        buffer, _ = place(backend, array, layout)
        check_program(backend, program, executable, buffer, buffer)


@both_modes
def test_every_call_draws_new_random_bits(backend: Backend, replayed: bool) -> None:
    arrays = np.array([7, 0]), np.array([0, 60])
    node = ProgramBuilder(*arrays)
    state, advance = node.inputs
    bits = node(Pointwise("shift_right", int64), node(RandomBits((3, 4, 5)), state), 40)
    writes = {state: node(Pointwise("add", int64), state, advance)}
    _check(backend, node.build(bits, writes=writes, replayed=replayed), *arrays)


@both_modes
def test_a_program_moves_and_indexes(backend: Backend, replayed: bool) -> None:
    arrays = *_whole_numbers((6, 10)), np.array([[5], [0], [5]])
    node = ProgramBuilder(*arrays)
    table, index = node.inputs
    region = Slice((5, 1), (-2, 2), (3, 4))
    padded = node(Pad(region, (6, 10), 9), node(ADD, node(region, node(MUL, table, 2)), node(Iota(4))))
    scattered = node(Scatter(0, "add"), padded, index, node(MUL, node(Gather(0), padded, index), 3))
    joined = node(Concat(1), scattered, node(Reshape((6, 10)), node(Permute((1, 0)), table)))
    _check(backend, node.build(joined, node(Reduce("argmax", (1,), float32), joined), replayed=replayed), *arrays)


@both_modes
def test_a_program_reports_an_index_out_of_range(backend: Backend, replayed: bool) -> None:
    arrays = *_whole_numbers((6,)), np.array([1, 6])
    node = ProgramBuilder(*arrays)
    executable = backend.compile(node.build(node(ADD, node(Gather(0), *node.inputs), 1), replayed=replayed))
    with pytest.raises(IndexError):
        read(backend, *executable(*map(backend.from_host, arrays)))


def test_a_program_takes_empty_arrays(backend: Backend) -> None:
    (array,) = _whole_numbers((0, 3))
    node = ProgramBuilder(array)
    doubled = node(MUL, *node.inputs, 2)
    _check(backend, node.build(doubled, node(Reduce("sum", (0,), float32), doubled), replayed=True), array)


@both_modes
def test_a_linear_layer_and_softmax(backend: Backend, replayed: bool) -> None:
    arrays = _whole_numbers((37, 24), (10, 24), (10,))
    node = ProgramBuilder(*arrays)
    source, weight, bias = node.inputs
    logits = node(ADD, node(Matmul(), source, node(Permute((1, 0)), weight)), bias)
    powers = node(Pointwise("exp", float32), node(SUB, logits, node(Reduce("max", (1,), float32), logits)))
    shares = node(Pointwise("div", float32), powers, node(Reduce("sum", (1,), float32), powers))
    _check(backend, node.build(shares, replayed=replayed), *arrays, error=3 * sum_error(float32, 10))


@both_modes
def test_convolution_and_batch_norm(backend: Backend, replayed: bool) -> None:
    arrays = conv_operands(Conv(LAYER), bfloat16, bias=True, fill=small_integers)
    node = ProgramBuilder(*arrays)
    features = node(Conv(LAYER), *node.inputs)
    node(Reduce("moments", (0, 2, 3), float32), features)
    mean, variance = node.nodes[-1].results
    normal = node(MUL, node(SUB, features, mean), node(Pointwise("rsqrt", float32), variance))
    _check(backend, node.build(normal, variance, replayed=replayed), *arrays, error=3 * sum_error(float32, 4 * 8 * 8))


@both_modes
@each("dtype", (float32, bfloat16))
def test_a_training_step_of_convolution_residual_relu_and_pool(backend: Backend, dtype: DType, replayed: bool) -> None:
    arrays = conv_operands(Conv(LAYER), dtype, fill=small_integers)
    node = ProgramBuilder(*arrays)
    source, weight = node.inputs
    op, pool = partial(Pointwise, dtype=dtype), Window((8, 8), (2, 2), (2, 2), ((0, 0), (0, 0)), (1, 1))
    active = node(op("maximum"), node(op("add"), node(Conv(LAYER), source, weight), source), 0)
    node(MaxPool(pool), active)
    pooled, taps = node.nodes[-1].results
    upstream = node(MaxPoolGrad(pool), node(op("mod"), pooled, 2), taps)
    gradient = node(op("where"), node(op("lt"), 0, active), upstream, 0)
    input_gradient = node(op("add"), node(ConvInputGrad(LAYER), gradient, weight), gradient)
    stepped = node(op("mod"), node(op("sub"), weight, node(ConvWeightGrad(LAYER), source, gradient)), 2)
    channel_sums = node(Reduce("sum", (0, 2, 3), float32), input_gradient)
    program = node.build(pooled, input_gradient, channel_sums, writes={weight: stepped}, replayed=replayed)
    _check(backend, program, *arrays)
