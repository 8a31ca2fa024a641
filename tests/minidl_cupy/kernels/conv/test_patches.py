"""The input gradient as one matrix product, where windows tile the image."""

import numpy as np
import pytest

import minidl.nn.functional as F
from minidl.core.dtypes import float16
from tests.cards import RTX_4090
from tests.minidl_cupy.kernels.conv.harness import check_family, make_problem, plans_of
from tests.minidl_cupy.kernels.conv.test_missing_rows import fused_and_expected

CASES = [
    pytest.param((3, 32, 48, 3), (40, 16, 16, 3), False, id="folded"),
    pytest.param((5, 14, 18, 24), (72, 2, 2, 24), True, id="with a bias"),
    pytest.param((2, 9, 7, 16), (32, 3, 1, 16), True, id="one column"),
    pytest.param((2, 5, 12, 8), (136, 1, 4, 8), True, id="one row"),
    pytest.param((24, 56, 60, 96), (192, 2, 2, 96), True, id="filling the card", marks=pytest.mark.gpu),
]


def tiling_problem(input_shape, weight_shape, **options):
    return make_problem("input_grad", input_shape, weight_shape, float16, stride=weight_shape[1:3], **options)


@pytest.mark.parametrize(("input_shape", "weight_shape", "bias"), CASES)
def test_geometries(device, input_shape, weight_shape, bias):
    check_family(device, tiling_problem(input_shape, weight_shape), "matmul:", limit=2, bias=bias)


def test_a_fused_epilogue_meets_each_element_at_its_own_pixel(kernel_backend):
    def upsampled(x, weight, bias, other):
        return ((F.conv_transpose2d(x, weight, bias, stride=(2, 3)) + other).relu(),)

    shapes, draw = ((3, 32, 5, 7), (32, 24, 2, 3), (24,), (3, 24, 10, 21)), np.random.default_rng(0).integers
    found, expected = fused_and_expected(upsampled, "matmul", *(draw(-2, 3, s).astype(np.float16) for s in shapes))
    np.testing.assert_array_equal(found, expected)


def test_it_is_chosen_for_a_patch_embedding_and_declines_what_it_cannot_serve():
    assert plans_of(tiling_problem((64, 224, 224, 3), (384, 8, 8, 3)), RTX_4090)[0].family == "matmul"
    assert not plans_of(tiling_problem((2, 8, 8, 16), (32, 2, 2, 16)), RTX_4090, "matmul:", statistics=True)
    assert not plans_of(tiling_problem((2, 9, 8, 16), (32, 2, 2, 16)), RTX_4090, "matmul:")  # a row is left over
    assert not plans_of(tiling_problem((2, 8, 8, 12), (32, 2, 2, 12)), RTX_4090, "matmul:", bias=True)
