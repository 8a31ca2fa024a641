"""Masks that pass between programs at one bit an element, and the casts of weights that share a launch."""

import numpy as np
import pytest

from minidl.core.dtypes import bfloat16, float32, uint8
from minidl.core.primitives import Matmul, PackBits, Permute, Pointwise, UnpackBits
from minidl.core.program import Program, Value, make_node
from minidl.core.spec import Spec
from minidl.fusion import fuse
from minidl_cupy.compiler.layout import dense_layout, row_major
from minidl_cupy.compiler.lowering.program import lower
from tests.emulator.device import HOPPER

SHAPE = (3, 8, 24)


def chain(first, *steps):
    """Nodes that each take the result of the one before, and then their other operands."""
    nodes = []
    for primitive, *others in steps:
        nodes.append(make_node(primitive, nodes[-1].results[0] if nodes else first, *others))
    return tuple(nodes)


def packing(order):
    x = Value(Spec(SHAPE, float32))
    nodes = chain(x, (Pointwise("le", float32), 0), (Permute(order),), (PackBits(),))
    return Program((x,), nodes, nodes[-1].results)


def unpacking(returns_mask):
    bits, x = Value(Spec((*SHAPE[:-1], SHAPE[-1] // 8), uint8)), Value(Spec(SHAPE, float32))
    nodes = chain(bits, (UnpackBits(),), (Pointwise("where", float32), 0, x))
    return Program((bits, x), nodes, nodes[1].results + nodes[0].results * returns_mask)


def results(backend, program, *arrays):
    return [backend.to_host(buffer) for buffer in backend.compile(program)(*map(backend.from_host, arrays))]


def launches(program):
    layouts = [dense_layout(value.spec, row_major(len(value.spec.shape))) for value in program.inputs]
    return len(lower(fuse(program), layouts, HOPPER).tasks)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)])
def test_a_mask_is_packed_along_its_last_axis_however_it_lies(kernel_backend, order):
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    (found,) = results(kernel_backend, packing(order), x)
    np.testing.assert_array_equal(found, np.packbits((x <= 0).transpose(order), -1, "little"))


@pytest.mark.parametrize("returns_mask", [False, True])
def test_a_packed_mask_selects_as_its_bools_would(kernel_backend, returns_mask):
    x, mask = np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32)
    found = results(kernel_backend, unpacking(returns_mask), np.packbits(mask < 0, -1, "little"), x)
    for array, expected in zip(found, [np.where(mask < 0, 0, x), mask < 0][: 1 + returns_mask], strict=True):
        np.testing.assert_array_equal(array, expected)


def test_packing_and_unpacking_take_no_launch_of_their_own():
    assert launches(packing((0, 1, 2))) == launches(unpacking(False)) == 1


@pytest.mark.parametrize(("size", "otherwise"), [(512, 8), (64, 5)])
def test_the_casts_of_resident_weights_and_of_small_inputs_share_the_first_launch(size, otherwise):
    x, weights = Value(Spec((64, size), bfloat16)), [Value(Spec((size, size), float32)) for _ in range(4)]
    casts = [make_node(Pointwise("cast", bfloat16), weight) for weight in weights]
    products = chain(x, *[(Matmul(), *cast.results) for cast in casts])
    nodes = tuple(node for pair in zip(casts, products, strict=True) for node in pair)
    assert launches(Program((x, *weights), nodes, products[-1].results)) == otherwise
    assert launches(Program((x, *weights), nodes, products[-1].results, resident=frozenset(weights))) == 5
