"""The conformance suite's problems fit in one chunk. These force many."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minidl.core.dtypes import float32, float64
from minidl.core.geometry import conv_geometry
from minidl.core.primitives import Conv, ConvInputGrad, ConvWeightGrad, MaxPool, MaxPoolGrad, Reduce
from minidl.numpy_backend import NumpyBackend, dense_conv, depthwise_conv, pooling
from minidl.numpy_backend.windows import chunks
from minidl.testing import check_primitive, conv_operands, random_array, small_integers
from minidl.testing.strategies import conv_geometries, layouts, windows

BACKEND = NumpyBackend()
PASSES = (Conv, ConvInputGrad, ConvWeightGrad)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple), st.integers(1, 50))
def test_chunks_cover_every_position_once_and_in_order(shape, limit):
    numbers = np.arange(np.prod(shape)).reshape(shape)
    parts = [numbers[chunk].ravel() for chunk in chunks(shape, limit)]
    assert np.array_equal(np.concatenate(parts), numbers.ravel())
    assert all(0 < part.size <= limit for part in parts)


@pytest.mark.parametrize("conv_pass", PASSES)
@settings(max_examples=150)
@given(conv_geometries(), st.sampled_from((1, 5, 23, 100)), layouts)
def test_convolution_is_right_across_chunks(conv_pass, geometry, rows, layout):
    primitive = conv_pass(geometry, "highest")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense_conv, "MAX_ROWS", rows)
        patch.setattr(depthwise_conv, "MAX_ROWS", rows)
        check_primitive(BACKEND, primitive, *conv_operands(primitive, float64, bias=True), layout=layout)


@settings(max_examples=60)
@given(windows(pooling=True), st.sampled_from((1, 20, 100)))
def test_pooling_is_right_across_chunks(window, elements):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pooling, "CACHED_ELEMENTS", elements)
        maxima, taps = check_primitive(BACKEND, MaxPool(window), small_integers((2, 3, *window.input_size), float32))
        check_primitive(BACKEND, MaxPoolGrad(window), maxima, taps)


@given(st.lists(st.sampled_from((1, 2, 33, 50)), min_size=1, max_size=3), st.data(), layouts)
def test_tree_sums_take_lengths_that_do_not_divide(shape, data, layout):
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1)))))
    check_primitive(BACKEND, Reduce("sum", axes, float32), random_array(tuple(shape), float32), layout=layout)


@pytest.mark.parametrize("conv_pass", PASSES)
def test_one_large_image_needs_no_whole_patch_matrix(conv_pass):
    primitive = conv_pass(conv_geometry("conv", (1, 8, 256, 256), (8, 8, 7, 7), padding=3))
    operands = conv_operands(primitive, float32)
    tracemalloc.start()
    BACKEND.run(primitive, *operands)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * operands[0].nbytes  # the whole matrix would be 49 times


def test_an_infinite_weight_reaches_only_the_inputs_that_it_met():
    primitive = ConvInputGrad(conv_geometry("conv", (1, 4, 6, 6), (4, 4, 3, 3)))
    gradient, weight = conv_operands(primitive, float32)
    weight[1, 2, 0, 0] = np.inf
    check_primitive(BACKEND, primitive, gradient, weight)
