"""Makers store straight into concatenations, pads and reshapes. Wrong aliasing would show as wrong values."""

import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minidl.core import dtypes
from minidl.core.geometry import Window, conv_geometry
from minidl.core.primitives import (
    Broadcast,
    Concat,
    Conv,
    Iota,
    MaxPool,
    MaxPoolGrad,
    Pad,
    Permute,
    Pointwise,
    Reduce,
    Resample,
    Reshape,
    Slice,
)
from minidl.core.primitives.base import with_size
from minidl.core.program import Program, Value, Write, make_node
from minidl.core.spec import Spec
from minidl.fusion import fuse
from minidl.numpy_backend import NumpyBackend
from minidl.testing.checks import check_program
from minidl_cupy.compiler.layout import default_order, dense_layout
from minidl_cupy.compiler.lowering import placement
from minidl_cupy.compiler.lowering.program import lower
from minidl_cupy.device.cubins import compile_kernel
from tests.emulator.device import HOPPER
from tests.fusion.drawing import draw_inputs
from tests.fusion.evaluation import evaluate
from tests.minidl_cupy.compiler.test_generated_kernels import lowered_kernels, upload

DTYPE = dtypes.bfloat16
ONES = (1, 1, 1, 1)


class Images:
    """Writes a program on batches of images, whose values stay small whole numbers."""

    def __init__(self):
        self.inputs, self.nodes = [], []

    def input(self, *shape, dtype=DTYPE):
        self.inputs.append(Value(Spec(shape, dtype)))
        return self.inputs[-1]

    def add(self, primitive, *operands):
        self.nodes.append(make_node(primitive, *operands))
        return self.nodes[-1].results[0]

    def build(self, *outputs, writes=()):
        return Program(tuple(self.inputs), tuple(self.nodes), outputs, tuple(writes))

    def flipped_sign(self, x):
        return self.add(Pointwise("sub", DTYPE), 1, x)

    def clamped(self, x):
        return self.add(Pointwise("minimum", DTYPE), self.add(Pointwise("maximum", DTYPE), x, -4), 4)

    def conv(self, x, channels=8):
        weight = self.input(channels, x.spec.shape[1], 1, 1)
        return self.add(Conv(conv_geometry("test", x.spec.shape, weight.spec.shape)), x, weight)

    def cat(self, *parts, axis=1):
        return self.add(Concat(axis), *parts)

    def region(self, x, axis, start, count):
        return Slice(with_size((0,) * 4, axis, start), ONES, with_size(x.spec.shape, axis, count))

    def centred(self, x):
        return self.clamped(self.add(Pointwise("sub", DTYPE), x, self.add(Reduce("max", (0, 2, 3), DTYPE), x)))

    def doubled(self, x):
        n, c, h, w = x.spec.shape
        spread = self.add(Broadcast((n, c, h, 2, w, 2)), self.add(Reshape((n, c, h, 1, w, 1)), x))
        return self.add(Reshape((n, c, 2 * h, 2 * w)), spread)

    def shuffled(self, x):
        n, c, h, w = x.spec.shape
        moved = self.add(Permute((0, 1, 4, 2, 5, 3)), self.add(Reshape((n, c // 4, 2, 2, h, w)), x))
        return self.add(Reshape((n, c // 4, 2 * h, 2 * w)), moved)

    def unshuffled(self, x):
        n, c, h, w = x.spec.shape
        moved = self.add(Permute((0, 1, 3, 5, 2, 4)), self.add(Reshape((n, c, h // 2, 2, w // 2, 2)), x))
        return self.add(Reshape((n, 4 * c, h // 2, w // 2)), moved)

    def interleaved(self, x):
        n, c, h, w = x.spec.shape
        return self.add(
            Reshape(x.spec.shape), self.add(Permute((0, 2, 1, 3, 4)), self.add(Reshape((n, 2, c // 2, h, w)), x))
        )

    def cast(self, x, dtype=DTYPE):
        return self.add(Pointwise("cast", dtype), x)

    def resampled(self, x):
        """To twice the size, with two taps on each axis."""
        tables = []
        for size in x.spec.shape[2:]:
            index = self.add(
                Reshape((2, 2 * size)), self.add(Pointwise("mod", dtypes.int64), self.add(Iota(4 * size)), size)
            )
            tables += [index, self.input(2, 2 * size, dtype=dtypes.float32)]
        return self.add(Resample((2, 3)), x, *tables)

    def unpooled(self, x):
        self.add(MaxPool(window := Window(x.spec.shape[2:], (2, 2), (2, 2), ((0, 0),) * 2, (1, 1))), x)
        return self.add(MaxPoolGrad(window), *self.nodes[-1].results)

    def padded(self, x, axis=2):
        shape = with_size(x.spec.shape, axis, x.spec.shape[axis] + 3)
        return self.add(Pad(self.region(x, axis, 1, x.spec.shape[axis]), shape, 2), x)


@st.composite
def joining_programs(draw, most_moves=7):
    """Parts are used twice, are inputs or outputs too, lie at odd offsets, and are overwritten in place."""
    images = Images()
    values = [images.input(2, channels, 2, 4) for channels in (8, 8, draw(st.sampled_from([0, 1, 3, 4])))]
    lists = []

    def pick(choices):
        return draw(st.sampled_from(list(choices)))

    def joined(x):
        axis = pick([1, 1, 1, 0, 2, 3])
        fitting = [y for y in values if with_size(y.spec.shape, axis, 0) == with_size(x.spec.shape, axis, 0)]
        start = pick([[], *(parts for at, parts in lists if at == axis and parts[0] in fitting)][::-1])
        others = draw(st.lists(st.sampled_from(fitting[::-1]), min_size=not start, max_size=2))
        lists.append((axis, [*start, *draw(st.permutations([x, *others]))]))
        return images.cat(*lists[-1][1], axis=axis)

    def split(x):
        axis = pick([1, 3])
        size = x.spec.shape[axis]
        regions = [images.region(x, axis, a, b - a) for a, b in pairwise([0, size // 4, size // 2, size]) if a < b]
        parts = [images.add(region, x) for region in regions]
        values.extend(parts)
        if draw(st.booleans()):
            return images.cat(*parts[pick([0, 1]) % len(parts) :], images.flipped_sign(parts[0]), axis=axis)
        pads = [images.add(Pad(at, x.spec.shape), images.flipped_sign(y)) for at, y in zip(regions, parts, strict=True)]
        total, *others = draw(st.permutations(pads))
        for pad in others:
            total = images.add(Pointwise("add", DTYPE), total, pad)
        return total

    def shuffled(x):
        _, c, h, w = x.spec.shape
        ways = {images.shuffled: c % 4, images.unshuffled: h % 2 + w % 2, images.interleaved: c % 2}
        return pick([way for way, remainder in ways.items() if not remainder] or [images.flipped_sign])(x)

    def convolved(x):
        values.append(y := images.conv(images.clamped(x)))
        return y if draw(st.booleans()) and x.spec.shape[1] <= 8 else images.clamped(values.pop())

    def resampled(x):
        return images.clamped(images.resampled(images.clamped(x)))

    def widened(x):
        """As under autocast. The wide value may have another use."""
        wide = images.cast(images.clamped(x), dtypes.float32)
        ways = [images.doubled, images.padded, lambda y: images.add(images.region(y, 2, 0, 1), y)]
        ways += [lambda y: images.cat(y, pick([y, images.add(Pointwise("neg", dtypes.float32), y)]))]
        for way in [images.resampled] * draw(st.booleans()) + draw(st.lists(st.sampled_from(ways), max_size=2)):
            wide = way(wide)
            if draw(st.integers(0, 3)) == 3:
                values.append(images.clamped(wide))
        return images.clamped(images.add(Permute((0, 1, 3, 2)), images.cast(wide)))

    moves = (
        [joined] * 5
        + [widened, resampled]
        + [images.flipped_sign, images.centred] * 2
        + [images.doubled, shuffled, split, convolved]
    )
    moves += [lambda x: images.padded(x, pick([1, 2, 3])), lambda x: images.add(Permute((0, 1, 3, 2)), x)]
    values += [images.flipped_sign(x) for x in values[1:]]
    for _ in range(draw(st.integers(3, most_moves))):
        values.append(pick(moves)(pick([x for x in values if 0 < x.spec.size < 2000][:-4:-1])))
    outputs = [values[-1], *draw(st.lists(st.sampled_from(values[::-1]), max_size=3))]
    if draw(st.booleans()):
        outputs.append(images.add(Reshape((values[-2].spec.size,)), values[-2]))
    writes = [
        Write(target, images.flipped_sign(pick([x for x in values if x.spec == target.spec])))
        for target in values[:2]
        if draw(st.booleans())
    ]
    return images.build(*outputs, writes=writes)


@settings(max_examples=settings().max_examples // 3)
@given(joining_programs(), st.lists(st.booleans(), min_size=32, max_size=32), st.sampled_from([0, 1 << 14]))
def test_drawn_joins_give_the_bits_of_the_reference(kernel_backend, monkeypatch, program, turned, small_bytes):
    monkeypatch.setattr(placement, "_SMALL_BYTES", small_bytes)
    buffers = [upload(kernel_backend, *pair) for pair in zip(draw_inputs(program), turned, strict=False)]
    check_program(kernel_backend, program, kernel_backend.compile(program), *buffers)


@settings(max_examples=2 * settings().max_examples)
@given(joining_programs(12))
def test_rewritten_joins_keep_their_values(program):
    inputs = draw_inputs(program)
    found = evaluate(fuse(program), inputs)
    expected = [*NumpyBackend().compile(program)(*inputs), *inputs]
    for pair in zip(found, expected, strict=True):
        np.testing.assert_array_equal(*pair)


def u_net(images, x):
    skip = images.clamped(images.conv(x, x.spec.shape[1]))
    coarse = images.add(Slice((0,) * 4, (1, 1, 2, 2), (*x.spec.shape[:2], *[n // 2 for n in x.spec.shape[2:]])), x)
    return images.cat(images.doubled(images.flipped_sign(coarse)), skip), images.conv(skip)


def dense_block(images, x):
    features = [images.flipped_sign(x)]
    for _ in range(6):
        features.append(images.conv(images.clamped(images.cat(*features))))
    return (images.cat(*features),)


def split_and_joined(images, x):
    y, half = images.clamped(images.conv(x, x.spec.shape[1])), x.spec.shape[1] // 2
    first, second = (images.add(images.region(y, 1, start, half), y) for start in (0, half))
    return (images.cat(first, second, images.flipped_sign(second)),)


def split_gradient(images, x):
    whole = with_size(x.spec.shape, 1, 2 * x.spec.shape[1])
    regions = [images.region(x, 1, start, x.spec.shape[1]) for start in (0, x.spec.shape[1])]
    pads = [
        images.add(Pad(at, whole), y)
        for at, y in zip(regions, (images.clamped(x), images.flipped_sign(x)), strict=True)
    ]
    return (images.add(Pointwise("add", DTYPE), *pads),)


def shuffled_and_activated(images, x):
    return (images.conv(images.clamped(images.shuffled(images.conv(x, 32)))),)


def widened_and_joined(images, x):
    wide = images.cast(x, dtypes.float32)
    return (
        images.cast(
            images.cat(images.resampled(wide), images.doubled(images.add(Pointwise("neg", dtypes.float32), wide)))
        ),
    )


BLOCKS = {
    shuffled_and_activated: 3,
    u_net: 3,
    dense_block: 12,
    split_and_joined: 2,
    split_gradient: 1,
}  # with the kernels that compute


def block_program(block, shape):
    images = Images()
    return images.build(*block(images, images.input(*shape)))


def lowered(program):
    layouts = [dense_layout(value.spec, default_order(len(value.spec.shape))) for value in program.inputs]
    return lower(fuse(program), layouts, HOPPER)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_launches_no_copy(block):
    assert len(lowered(block_program(block, (2, 16, 4, 4))).tasks) == BLOCKS[block]


@pytest.mark.parametrize("shape", [(2, 16, 4, 4), pytest.param((32, 16, 56, 56), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("block", [u_net, shuffled_and_activated, widened_and_joined])
def test_an_image_is_enlarged_with_no_pass_of_its_own(kernel_backend, block, shape):
    program = block_program(block, shape)
    buffers = map(kernel_backend.from_host, draw_inputs(program))
    check_program(kernel_backend, program, kernel_backend.compile(program), *buffers)


@pytest.mark.parametrize("architecture", [75, 90])
def test_resampling_and_shuffling_compile_for_the_card_without_spills(architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    images = Images()
    x = images.input(2, 32, 4, 4)
    for kernel in lowered_kernels(images.build(images.centred(images.resampled(images.shuffled(x)))), architecture):
        assert set(re.findall(r"(\d+) bytes spill", compile_kernel(kernel, architecture).log)) == {"0"}


@pytest.mark.parametrize("move", [Images.resampled, Images.shuffled, Images.unpooled])
def test_a_moved_image_can_be_added_to_the_result_of_a_reduction(kernel_backend, move):
    images = Images()
    moved = move(images, images.input(2, 4, 2, 2))
    total = images.add(Reduce("sum", (0,), DTYPE), images.input(3, *moved.spec.shape))
    program = images.build(images.add(Pointwise("add", DTYPE), total, moved))
    buffers = map(kernel_backend.from_host, draw_inputs(program))
    check_program(kernel_backend, program, kernel_backend.compile(program), *buffers)


def test_what_is_widened_only_to_be_moved_stays_narrow():
    stored = [value for unit in fuse(block_program(widened_and_joined, (2, 16, 4, 4))).units for value in unit.stores]
    assert DTYPE in (found := {value.spec.dtype for value in stored}) and dtypes.float32 not in found


@pytest.mark.parametrize("small_bytes", [0, 1 << 14])
def test_parts_that_are_returned_or_overwritten_keep_their_values(kernel_backend, monkeypatch, small_bytes):
    monkeypatch.setattr(placement, "_SMALL_BYTES", small_bytes)
    images = Images()
    x, y = (images.input(2, 8, 2, 2) for _ in range(2))
    returned, flattened = images.flipped_sign(y), images.clamped(y)
    inner = images.cat(returned, flattened, returned)
    whole = images.cat(images.cat(x, y), images.cat(images.cat(images.cat(y, inner), y), y))
    flat = images.add(Reshape((2, 8, 4)), flattened)
    program = images.build(whole, returned, inner, flat, writes=[Write(x, images.flipped_sign(x))])
    buffers = map(kernel_backend.from_host, draw_inputs(program))
    check_program(kernel_backend, program, kernel_backend.compile(program), *buffers)


def test_a_part_at_an_odd_offset_is_copied_and_slows_no_convolution():
    images = Images()
    program = images.build(images.cat(images.input(2, 3, 4, 4), images.conv(images.input(2, 8, 4, 4))))
    assert [task.work.kernel.name.startswith("fused") for task in lowered(program).tasks] == [False, True, True]


def test_a_dense_block_reduces_each_part_once():
    images = Images()
    features = [images.input(2, 8, 4, 4)]
    for _ in range(4):
        features.append(images.conv(images.centred(images.cat(*features))))
    groups = [unit for unit in fuse(images.build(features[-1])).units if getattr(unit, "reductions", ())]
    assert [group.shape[1] for group in groups] == [8] * 4


def test_a_long_chain_of_concatenations_is_planned():
    images = Images()
    x = total = images.input(1, 8, 1, 1)
    for number in range(400):
        total = images.cat(total, images.add(Pointwise("add", DTYPE), x, number))
    assert lowered(images.build(total)).outputs[0].shape == (1, 8 * 401, 1, 1)


def test_filters_in_another_layout_are_repacked_by_one_launch(kernel_backend):
    images = Images()
    x = images.input(1, 8, 5, 5)
    for _ in range(4):
        weight = images.input(8, 8, 2, 2)
        x = images.clamped(images.add(Conv(conv_geometry("test", x.spec.shape, weight.spec.shape)), x, weight))
    program = images.build(x)
    buffers = [upload(kernel_backend, array, at > 0) for at, array in enumerate(draw_inputs(program))]
    assert len(lower(fuse(program), [buffer.layout for buffer in buffers], HOPPER).tasks) == 1 + 4
    check_program(kernel_backend, program, kernel_backend.compile(program), *buffers)
