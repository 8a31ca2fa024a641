import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl
from tests.ops.oracle import compare

VALUES = np.arange(48.0).reshape(2, 2, 3, 4)
INPUTS = [
    lambda library, x: x,
    lambda library, x: x[1],
    lambda library, x: x[:, 1, ::2].mT,
    lambda library, x: x.contiguous(memory_format=library.channels_last),
    lambda library, x: x[0, 1].detach(),
]
axes = st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 1, 2, 3, 4, 12])), max_size=3)


@settings(max_examples=3 * settings().max_examples)
@given(st.sampled_from(INPUTS), axes, st.none() | st.integers(0, 47))
def test_values_gradients_and_errors_are_pytorchs(make, axes, offset):
    def view(library, x):
        source = make(library, x)
        sizes, strides = [size for size, _ in axes], [stride for _, stride in axes]
        if library is torch and source._base is x:  # it drops the gradient of elements outside the source itself
            result = x.as_strided(sizes, strides, source.storage_offset() if offset is None else offset)
        else:
            result = source.as_strided(sizes, strides, offset)
        return result, result.stride(), source.storage_offset()

    compare(view, [VALUES])


def test_a_write_through_the_view_reaches_its_base(backend):
    def written(library, x):
        library.as_strided(x[1], (2, 3), (5, 2), 1).mul_(x[1, 1, :2, :3].clone())
        return x

    assert compare(written, [VALUES])


def test_windows_of_a_convolutions_output_follow_pytorchs_memory(backend):
    def windows(library, x, weight):
        y = library.nn.functional.conv2d(x, weight, padding=1)
        return y.as_strided((2, 2, 2, 3, 2, 2), (*y.stride(), *y.stride()[2:]))

    assert compare(windows, [VALUES, np.arange(36.0).reshape(2, 2, 3, 3)])


@pytest.mark.parametrize("library", [minidl, torch])
@pytest.mark.parametrize("arguments", [((2,), (-1,), 3), ((2, 2), (1,)), ((5,), (1,))])
def test_a_view_outside_the_memory_is_refused(library, arguments):
    with pytest.raises(RuntimeError):
        library.ones(4).as_strided(*arguments)
