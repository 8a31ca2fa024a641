"""MaxPool and MaxPoolGrad."""

import numpy as np
from hypothesis import given, settings

from minidl.core.backend import Backend
from minidl.core.dtypes import FLOATS, DType, float32
from minidl.core.geometry import Window
from minidl.core.primitives import MaxPool, MaxPoolGrad
from minidl.testing.checks import check_primitive
from minidl.testing.operands import LAYOUTS, random_array, small_integers
from minidl.testing.strategies import seeded, windows
from minidl.testing.suite.cases import each

OVERLAPPING = Window((9, 10), (3, 3), (2, 2), ((1, 1), (1, 1)), (1, 1))


def _check_both_passes(backend: Backend, window: Window, source: np.ndarray, layout: str = "channels_last") -> None:
    maxima, taps = check_primitive(backend, MaxPool(window), source, layout=layout)
    gradient = random_array(maxima.shape, float32, 1).astype(source.dtype)
    check_primitive(backend, MaxPoolGrad(window), gradient, taps, layout=(layout, "channels_last"))


@settings(seeded, max_examples=10)
@given(window=windows(pooling=True))
def test_max_pool_is_right_on_drawn_windows(backend: Backend, window: Window) -> None:
    _check_both_passes(backend, window, small_integers((2, 3, *window.input_size), float32))


@each("dtype", FLOATS)
def test_max_pool_takes_the_first_of_a_tie_and_the_last_nan(backend: Backend, dtype: DType) -> None:
    source = small_integers((2, 8, *OVERLAPPING.input_size), dtype)
    source[0, 0], source[0, 1, 2:4, 3:5], source[1, 2] = -np.inf, np.nan, -1
    _check_both_passes(backend, OVERLAPPING, source)


@each("layout", LAYOUTS)
def test_max_pool_reads_any_layout(backend: Backend, layout: str) -> None:
    _check_both_passes(backend, OVERLAPPING, random_array((2, 8, *OVERLAPPING.input_size), float32), layout)


@each(
    "batch, window",
    {
        "empty_batch": (0, OVERLAPPING),
        "unread_last_rows": (2, Window((7, 5), (2, 2), (2, 2), ((0, 0), (0, 0)), (1, 1))),
        "last_window_hangs_over": (2, Window((7, 5), (2, 2), (2, 2), ((0, 1), (0, 1)), (1, 1))),
        "more_than_256_taps": (1, Window((18, 17), (17, 17), (1, 1), ((0, 0), (0, 0)), (1, 1))),
    },
)
def test_max_pool_is_right_at_the_edges(backend: Backend, batch: int, window: Window) -> None:
    _check_both_passes(backend, window, random_array((batch, 19, *window.input_size), float32))


def test_a_nan_gradient_reaches_only_the_cell_that_won(backend: Backend) -> None:
    maxima, taps = check_primitive(backend, MaxPool(OVERLAPPING), random_array((2, 8, 9, 10), float32))
    maxima[1, 3, 2, 2] = np.nan
    check_primitive(backend, MaxPoolGrad(OVERLAPPING), maxima, taps, layout="channels_last")
