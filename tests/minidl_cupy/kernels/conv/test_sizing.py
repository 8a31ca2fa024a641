import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.kernels.conv.sizing import even_part, warps_that_fit


@given(size=st.integers(1, 5000), multiples=st.integers(1, 40), multiple=st.sampled_from([1, 16]))
def test_even_parts_are_the_fewest_and_no_smaller_ones_would_do(size, multiples, multiple):
    limit = multiples * multiple
    part, fewest = even_part(size, limit, multiple), ceil_div(size, limit)
    assert part % multiple == 0 and part <= limit
    assert (part - multiple) * fewest < size <= part * fewest


@pytest.mark.parametrize(("registers", "warps"), [(96, 20), (97, 16), (128, 16), (129, 12), (168, 12), (169, 8)])
def test_registers_are_allotted_in_eights_from_four_files(registers, warps):
    assert warps_that_fit(registers) == warps
