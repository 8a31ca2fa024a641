"""The three convolution passes."""

from typing import Any

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from minidl.core.backend import Backend
from minidl.core.dtypes import DType, bfloat16, float16, float32, float64
from minidl.core.geometry import ConvGeometry, Window, conv_geometry
from minidl.core.primitives import Conv, ConvInputGrad, ConvPass, ConvWeightGrad, Precision
from minidl.core.spec import Shape
from minidl.testing.checks import check_primitive, read
from minidl.testing.operands import LAYOUTS, conv_operands, random_array, small_integers
from minidl.testing.strategies import conv_geometries, seeded
from minidl.testing.suite.cases import each
from minidl.testing.suite.matmul import PRECISIONS
from minidl.testing.tolerances import Expected, assert_matches, sum_error

every_pass = each("conv_pass", (Conv, ConvInputGrad, ConvWeightGrad))


def _geometry(input_shape: Shape, weight_shape: Shape, **arguments: Any) -> ConvGeometry:
    return conv_geometry("conv", input_shape, weight_shape, **arguments)


EDGES = {
    "stride_leaves_rows_unread": _geometry((2, 8, 10, 12), (8, 8, 3, 3), stride=(2, 4)),
    "stride_exceeds_filter": _geometry((2, 16, 28, 28), (16, 16, 3, 3), stride=6, padding=1),
    "stride_shares_a_factor_with_dilation": _geometry((2, 8, 13, 14), (8, 8, 3, 3), stride=(2, 4), dilation=2),
    "padding_exceeds_filter": _geometry((2, 8, 4, 5), (8, 8, 2, 3), padding=(4, 5)),
    "filter_fills_padded_input": _geometry((3, 8, 3, 5), (8, 8, 5, 7), padding=1),
    "axis_of_size_one": _geometry((1, 8, 1, 9), (8, 8, 3, 1), padding=(1, 0)),
    "all_differ_per_axis": _geometry(
        (2, 3, 7, 9, 8), (7, 3, 2, 3, 1), stride=(1, 2, 3), padding=(0, 2, 1), dilation=(3, 1, 2)
    ),
    "same_with_even_filter": _geometry((2, 8, 7, 6), (8, 8, 2, 4), padding="same"),
    "output_padding_crops": ConvGeometry(2, 8, 8, 2, Window((9, 12), (3, 3), (1, 2), ((0, -2), (1, -1)), (3, 3))),
    "one_channel": _geometry((2, 1, 9, 9), (1, 1, 3, 3), padding=1),
    "three_channel_stem": _geometry((2, 3, 20, 20), (64, 3, 7, 7), stride=2, padding=3),
    "narrow_and_several_patches": _geometry((3, 24, 21, 35), (40, 24, 3, 3), padding=1),
    "channels_19_and_20": _geometry((2, 19, 7, 7), (20, 19, 3, 3), padding=1),
    "pointwise_filter": _geometry((3, 72, 7, 7), (136, 72, 1, 1)),
    "strided_pointwise_filter": _geometry((3, 64, 7, 7), (128, 64, 1, 1), stride=2),
    "wide_layer": _geometry((2, 64, 12, 12), (128, 64, 3, 3), padding=1),
    "three_groups": _geometry((2, 21, 8, 8), (9, 7, 3, 3), groups=3, padding=1),
    "narrow_groups": _geometry((2, 96, 8, 8), (96, 4, 3, 3), groups=24, padding=1),
    "depthwise": _geometry((2, 24, 9, 9), (24, 1, 3, 3), groups=24, padding=1),
    "depthwise_with_multiplier": _geometry((2, 7, 9, 9), (21, 1, 5, 5), groups=7, stride=2, padding=2),
    "length_1031": _geometry((2, 3, 1031), (7, 3, 3), stride=2, dilation=2),
    "more_than_65535_samples": _geometry((70_001, 1, 2), (2, 1, 2)),
    "empty_batch": _geometry((0, 8, 5, 5), (8, 8, 3, 3)),
}
FAMILIES = {
    "dense": _geometry((2, 16, 10, 10), (16, 16, 3, 3), padding=1),
    "strided": _geometry((2, 16, 10, 10), (16, 16, 3, 3), stride=2),
    "few_channels": _geometry((2, 3, 10, 10), (16, 3, 3, 3), padding=1),
    "grouped": _geometry((2, 16, 10, 10), (16, 4, 3, 3), groups=4, padding=1),
    "depthwise": _geometry((2, 16, 10, 10), (16, 1, 3, 3), groups=16, padding=1),
    "large_depthwise": _geometry((2, 16, 14, 14), (16, 1, 7, 7), groups=16, padding=3),
}


def _run(backend: Backend, primitive: ConvPass, *operands: np.ndarray) -> np.ndarray:
    return read(backend, *backend.run(primitive, *map(backend.from_host, operands)))


@every_pass
@each("dtype, precision", PRECISIONS)
@seeded
@given(geometry=conv_geometries(), bias=st.booleans(), layout=st.sampled_from(("channels_last", "contiguous")))
def test_conv_matches_a_naive_loop(
    backend: Backend,
    conv_pass: type[ConvPass],
    dtype: DType,
    precision: Precision,
    geometry: ConvGeometry,
    bias: bool,
    layout: str,
) -> None:
    primitive = conv_pass(geometry, precision)
    check_primitive(backend, primitive, *conv_operands(primitive, dtype, bias=bias), layout=layout)


@seeded
@given(geometry=conv_geometries())
def test_conv_passes_are_adjoint(backend: Backend, geometry: ConvGeometry) -> None:
    """<conv(x, w), dy> = <x, input_grad(dy, w)> = <w, weight_grad(x, dy)>, exactly, on whole numbers."""
    x, w = conv_operands(Conv(geometry), float32, fill=small_integers)
    dy = small_integers(geometry.output_shape, float32, 2)
    pairs = [
        (_run(backend, Conv(geometry), x, w), dy),
        (_run(backend, ConvInputGrad(geometry), dy, w), x),
        (_run(backend, ConvWeightGrad(geometry), x, dy), w),
    ]
    products = [np.sum(result * other, dtype=np.float64) for result, other in pairs]
    assert len(set(products)) == 1, f"the three inner products differ: {products}"


@seeded
@given(geometry=conv_geometries(), seed=st.integers(0, 99))
def test_conv_gradients_match_finite_differences(backend: Backend, geometry: ConvGeometry, seed: int) -> None:
    forward = Conv(geometry)
    x, w = conv_operands(forward, float64)
    dy = random_array(geometry.output_shape, float64, 2)
    dx, dw = _run(backend, ConvInputGrad(geometry), dy, w), _run(backend, ConvWeightGrad(geometry), x, dy)
    # The loss is linear in each operand, so a central difference has only rounding error, even with a step of 1.
    for gradient, moves_input in ((dx, True), (dw, False)):
        step = random_array(gradient.shape, float64, 3 + seed)
        x_step, w_step = (step, np.zeros(())) if moves_input else (np.zeros(()), step)
        ahead, behind = (_run(backend, forward, x + sign * x_step, w + sign * w_step) for sign in (1, -1))
        magnitude = np.sum(_run(backend, forward, abs(x) + abs(x_step), abs(w) + abs(w_step)) * abs(dy))
        slope = Expected(np.vdot(ahead - behind, dy) / 2, sum_error(float64, geometry.flops) * magnitude)
        assert_matches(np.asarray(np.vdot(gradient, step)), slope, "the gradient along a random direction")


@every_pass
@each("dtype", (float32, bfloat16))
@each("geometry", EDGES)
def test_conv_is_exact_on_whole_numbers_at_the_edges(
    backend: Backend, conv_pass: type[ConvPass], dtype: DType, geometry: ConvGeometry
) -> None:
    primitive = conv_pass(geometry)
    operands = conv_operands(primitive, dtype, bias=True, fill=small_integers)
    # A backend that pools its memory will now find NaN in the buffers that it reuses.
    _run(backend, primitive, *[np.full_like(operand, np.nan) for operand in operands])
    check_primitive(backend, primitive, *operands, layout="channels_last", exact=True)


@every_pass
@each("layout", LAYOUTS)
def test_conv_reads_any_layout(backend: Backend, conv_pass: type[ConvPass], layout: str) -> None:
    for family in ("dense", "depthwise"):
        primitive = conv_pass(FAMILIES[family])
        check_primitive(backend, primitive, *conv_operands(primitive, bfloat16, bias=True), layout=layout)


@every_pass
@each("geometry", FAMILIES)
def test_one_nan_reaches_only_the_results_that_depend_on_it(
    backend: Backend, conv_pass: type[ConvPass], geometry: ConvGeometry
) -> None:
    primitive = conv_pass(geometry)
    for special, position in ((np.nan, (1, 2, 2, 3)), (np.inf, (0, 0, -1, -1))):
        first, second = conv_operands(primitive, bfloat16)
        first[position] = special
        check_primitive(backend, primitive, first, second, layout="channels_last")


@every_pass
@each("dtype", (float16, bfloat16))
def test_large_halves_of_a_convolution_cancel_exactly(
    backend: Backend, conv_pass: type[ConvPass], dtype: DType
) -> None:
    """Each half sums to 102,400, which float16 cannot hold and bfloat16 cannot count up to."""
    length, signs = 2049, np.repeat([10, -10, 1], [1024, 1024, 1])
    sizes = {Conv: (2, length, 8), ConvInputGrad: (2, 8, length), ConvWeightGrad: (length, 8, 8)}[conv_pass]
    primitive = conv_pass(ConvGeometry(*sizes, 1, Window((1,), (1,), (1,), ((0, 0),), (1,))))
    first, second = conv_operands(primitive, dtype)
    first[...] = 10
    np.moveaxis(second, second.shape.index(length), -1)[...] = signs
    check_primitive(backend, primitive, first, second, layout="channels_last", exact=True)


@each("groups", (1, 2))
def test_a_long_weight_gradient_stays_accurate(backend: Backend, groups: int) -> None:
    primitive = ConvWeightGrad(_geometry((64, 2, 64, 64), (2, 2 // groups, 1, 1), groups=groups), "highest")
    source, gradient = conv_operands(primitive, float32)
    source[...], gradient[...] = 0.1, 1
    check_primitive(backend, primitive, source, gradient, layout="channels_last")


@every_pass
def test_conv_gives_the_same_bits_every_time(backend: Backend, conv_pass: type[ConvPass]) -> None:
    primitive = conv_pass(_geometry((16, 16, 28, 28), (16, 16, 3, 3), padding=1))
    operands = conv_operands(primitive, float32)
    results = {_run(backend, primitive, *operands).tobytes() for _ in range(3)}
    assert len(results) == 1, f"3 runs gave {len(results)} different results"
