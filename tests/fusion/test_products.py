import numpy as np
import pytest

from minidl.core.dtypes import float32
from minidl.core.primitives import Matmul, Pointwise, Reshape
from minidl.fusion import Group, fuse
from minidl.testing.checks import ProgramBuilder
from minidl.testing.operands import small_integers
from tests.fusion.evaluation import evaluate


@pytest.mark.parametrize("saves", [False, True])
def test_a_flat_linear_layer_takes_the_residual_after_its_reshape(saves):
    inputs = [small_integers(shape, float32, seed) for seed, shape in enumerate([(6, 4), (4, 5), (5,), (2, 3, 5)])]
    node, add = ProgramBuilder(*inputs), Pointwise("add", float32)
    x, weight, bias, residual = node.inputs
    flat = node(add, node(Matmul("highest"), x, weight), bias)
    fused = fuse(node.build(node(add, node(Reshape((2, 3, 5)), flat), residual), *[flat] * saves))
    assert sum(isinstance(unit, Group) for unit in fused.units) == 1
    expected, results = inputs[0] @ inputs[1] + inputs[2], evaluate(fused, inputs)
    np.testing.assert_array_equal(results[0], expected.reshape(2, 3, 5) + inputs[3])
    np.testing.assert_array_equal(results[1], expected if saves else inputs[0])
