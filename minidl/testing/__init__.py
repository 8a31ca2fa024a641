"""Tools for testing a backend: references, error bounds and operands in awkward layouts.

The conformance suite is `minidl.testing.suite` and the Hypothesis strategies are `minidl.testing.strategies`.
Those two need pytest and Hypothesis. The names here need neither.
"""

from minidl.namespaces import missing_names
from minidl.testing.checks import check_primitive, check_program
from minidl.testing.operands import LAYOUTS, conv_operands, place, random_array, small_integers
from minidl.testing.references import reference
from minidl.testing.tolerances import Expected, assert_matches, epsilon, sum_error

__all__ = [
    "LAYOUTS",
    "Expected",
    "assert_matches",
    "check_primitive",
    "check_program",
    "conv_operands",
    "epsilon",
    "place",
    "random_array",
    "reference",
    "small_integers",
    "sum_error",
]

__getattr__ = missing_names(globals())
