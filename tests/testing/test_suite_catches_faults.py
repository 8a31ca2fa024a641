"""The suite must fail on backends with the faults that it exists to find."""

from dataclasses import replace

import numpy as np
import pytest

from minidl.core.dtypes import bfloat16, float16, float32
from minidl.core.primitives import Conv, ConvWeightGrad, MaxPoolGrad, Pointwise, Reduce, Sort
from minidl.numpy_backend import NumpyBackend, movement
from minidl.testing import Expected, assert_matches, suite
from minidl.testing.suite.conv import FAMILIES

SOUND = NumpyBackend()


def faulty(kind, rule):
    class Faulty(NumpyBackend):
        def run(self, primitive, *operands):
            return rule(primitive, *operands) if isinstance(primitive, kind) else super().run(primitive, *operands)

    return Faulty()


def sequential_sum(primitive, source):
    return (np.cumsum(source, axis=0, dtype=source.dtype)[-1:],)


def variance_from_raw_squares(primitive, source):
    mean, squares = (SOUND.run(replace(primitive, op="sum"), terms)[0] / 6400 for terms in (source, source * source))
    return mean, squares - mean * mean


def halves_rounded_apart(primitive, source, gradient):
    halves = [gradient.copy(), gradient.copy()]
    halves[0][1024:] = halves[1][:1024] = 0
    return (np.add(*[SOUND.run(primitive, source, half)[0] for half in halves]),)


def masked_by_multiplying(primitive, *operands):
    (result,) = SOUND.run(primitive, *operands)
    return (result + (0 * np.roll(result, 1, axis=1)).astype(result.dtype),)


def rounded_to_tf32(primitive, *operands):
    return SOUND.run(primitive, *[(operand.view(np.int32) & -(1 << 13)).view(np.float32) for operand in operands])


def reversed_sort(primitive, source):
    return (np.flip(np.argsort(source, primitive.axis, kind="stable"), primitive.axis),)


FAULTS = [
    (Reduce, sequential_sum, suite.test_long_sums_stay_accurate, (float32, (2**17, 2), (0,))),
    (Reduce, sequential_sum, suite.test_large_halves_of_a_sum_cancel_exactly, (float16,)),
    (Reduce, variance_from_raw_squares, suite.test_variance_stays_accurate_far_from_zero, ("contiguous",)),
    (
        ConvWeightGrad,
        halves_rounded_apart,
        suite.test_large_halves_of_a_convolution_cancel_exactly,
        (ConvWeightGrad, bfloat16),
    ),
    (
        Conv,
        masked_by_multiplying,
        suite.test_one_nan_reaches_only_the_results_that_depend_on_it,
        (Conv, FAMILIES["grouped"]),
    ),
    (Conv, rounded_to_tf32, suite.test_conv_matches_a_naive_loop, (Conv, float32, "highest")),
    (MaxPoolGrad, masked_by_multiplying, suite.test_a_nan_gradient_reaches_only_the_cell_that_won, ()),
    (Sort, reversed_sort, suite.test_sort_is_stable_with_nan_largest, ((6, 37), 1, float32, "contiguous", True)),
    (
        Pointwise,
        lambda _, source: (source,),
        suite.test_a_result_that_equals_its_operand_is_still_new_memory,
        (Pointwise("cast", float32),),
    ),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind, rule, test, arguments", FAULTS)
def test_a_faulty_primitive_fails(kind, rule, test, arguments):
    test(SOUND, *arguments)
    with pytest.raises(AssertionError, match="are wrong"):
        test(faulty(kind, rule), *arguments)


def test_a_write_that_ignores_overlap_fails():
    class Forwards(NumpyBackend):
        def write(self, target, source, region=None):
            for at, value in enumerate(source):
                movement.sliced(region, target)[at] = value

    with pytest.raises(AssertionError, match="are wrong"):
        suite.test_write_reads_an_overlapping_source_as_it_was(Forwards(), (0, 1), (1, 1))


@pytest.mark.parametrize("actual, expected", [(np.nan, 1), (1, np.nan), (np.inf, 1), (1, np.inf), (np.inf, -np.inf)])
def test_no_slack_excuses_a_misplaced_nan_or_inf(actual, expected):
    with pytest.raises(AssertionError):
        assert_matches(np.array([actual], np.float32), Expected(np.array([expected], float), np.inf))
