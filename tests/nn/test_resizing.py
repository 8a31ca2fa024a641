import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import minidl
import minidl.nn.functional as F
from tests.nn.oracle import assert_rounded, compare, host, normal

pytestmark = pytest.mark.usefixtures("backend")

MODES = [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3), ("area", 2), ("nearest-exact", 2)]


@pytest.mark.parametrize(("mode", "rank"), [*MODES, ("nearest", 1), ("nearest", 2), ("nearest", 3)])
@given(data=st.data())
def test_interpolate_matches_pytorch(mode, rank, data):
    def each(values):
        return data.draw(st.tuples(*[values] * rank))

    if data.draw(st.booleans()):
        options = {"size": each(st.integers(1, 12))}
    else:
        options = {"scale_factor": each(st.sampled_from([2.0, 0.5, 1.0, 1.7, 3.0, 0.6]))}
        options["recompute_scale_factor"] = data.draw(st.sampled_from([None, True]))
    if mode.endswith(("linear", "cubic")):
        options["align_corners"] = data.draw(st.booleans())
        options["antialias"] = rank == 2 and data.draw(st.booleans())
    input = normal(2, 2, *each(st.integers(2, 6)))
    if options.get("antialias"):  # for an output of one column, PyTorch repeats the first row
        assume(F.interpolate(minidl.tensor(input), mode=mode, **options).shape[-1] > 1)
    compare(lambda F, x: F.interpolate(x, mode=mode, **options), input)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_upsampling_has_a_second_derivative_and_takes_an_empty_batch(mode):
    for batch in (2, 0):
        compare(lambda F, x: F.interpolate(x, scale_factor=2, mode=mode).sin(), normal(batch, 2, 3, 4), order=2)


def test_many_taps_match_pytorch():
    compare(lambda F, x: F.interpolate(x, (2, 30), mode="bilinear", antialias=True), normal(1, 2, 25, 3))


def test_16_bit_interpolation_rounds_once():
    input = minidl.tensor(normal(2, 8, 5, 5)).bfloat16()
    exact = torch.nn.functional.interpolate(torch.tensor(host(input)), 12, mode="bilinear")
    assert_rounded(F.interpolate(input, 12, mode="bilinear"), exact, terms=4)


def test_a_nan_stays_local_in_both_directions():
    values = normal(1, 1, 8)
    values[0, 0, 3] = np.nan
    input = minidl.tensor(values, requires_grad=True)
    output = F.interpolate(input, scale_factor=2, mode="linear")
    assert np.flatnonzero(np.isnan(host(output))).tolist() == [5, 6, 7, 8]
    output.backward(minidl.tensor([[[np.nan] + [1.0] * 15]], dtype=minidl.float64))
    assert np.flatnonzero(np.isnan(host(input.grad))).tolist() == [0]


@pytest.mark.parametrize("size", [(4, 6), (5, 2)])
def test_nearest_resizes_a_uint8_mask(size):
    compare(lambda F, x: F.interpolate(x, size), np.arange(250, 256, dtype=np.uint8).reshape(1, 1, 2, 3))


HAS_LANCZOS = pytest.mark.skipif("lanczos" not in torch.nn.functional.interpolate.__doc__, reason="PyTorch lacks it")
ONCE = pytest.mark.parametrize("backend", ["numpy"], indirect=True)  # the tables are the same on every backend
SMOOTHINGS = [(mode, antialias) for mode in ("bilinear", "bicubic") for antialias in (False, True)]


@pytest.mark.parametrize(("mode", "antialias"), [*SMOOTHINGS, pytest.param("lanczos", True, marks=HAS_LANCZOS)])
@pytest.mark.parametrize(
    "target",
    [{"size": (13, 4)}, {"size": (2, 11)}, {"scale_factor": (1.1, 2.6)}, {"size": (5, 23), "align_corners": True}],
    ids=str,
)
@ONCE
def test_uint8_images_get_pytorchs_bytes(mode, antialias, target):
    image = np.random.default_rng(0).integers(0, 256, (2, 3, 7, 11), dtype=np.uint8)
    image[0] = image[0] // 128 * 255  # hard edges, where the cubic filters overshoot
    options = target | ({"align_corners": False} if mode == "lanczos" else {})
    compare(lambda F, x: F.interpolate(x, mode=mode, antialias=antialias, **options), image, tolerance=0)


@ONCE
def test_generated_kernels_resize_bytes_to_the_same_bytes(kernel_backend):
    image = np.random.default_rng(0).integers(0, 2, (1, 3, 4, 14), dtype=np.uint8) * 255
    compare(lambda F, x: F.interpolate(x, (7, 4), mode="bicubic", antialias=True), image, tolerance=0)


@HAS_LANCZOS
def test_lanczos_matches_pytorch():
    compare(lambda F, x: F.interpolate(x, (4, 15), mode="lanczos", antialias=True), normal(2, 2, 9, 6))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("factor", [1.15, 2.15])
@pytest.mark.parametrize("size", [(6,), (6, 3), (6, 122), (6, 123), (6, 2, 2)], ids=str)
@pytest.mark.parametrize(("channels", "last"), [(4, False), (3, True), (4, True)])
@ONCE
def test_nearest_with_a_factor_that_rounds_to_1_or_2_picks_pytorchs_cells(mode, factor, size, channels, last):
    def resize(F, x):
        return F.interpolate(x.movedim(-1, 1) if last else x, scale_factor=(factor, 1.0, 1.0)[: len(size)], mode=mode)

    compare(resize, normal(2, *size, channels) if last else normal(2, channels, *size), order=0)


def test_the_result_is_new_memory_even_at_the_same_size():
    input = minidl.ones(1, 1, 2, 2)
    for output in (F.interpolate(input, 2), F.pad(input, (0, 0), "reflect"), F.avg_pool2d(input, 1)):
        output.zero_()
    assert host(input).all()


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@given(data=st.data(), rank=st.integers(1, 3))
def test_pad_matches_pytorch(mode, data, rank):
    sides = data.draw(st.lists(st.integers(-1, 2), min_size=2 * rank, max_size=2 * rank))
    value = 1.5 if mode == "constant" else None
    compare(lambda F, x: F.pad(x, sides, mode, value), normal(2, 2, *(4, 5, 4)[:rank]))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda F, x: F.pixel_shuffle(x, 2), (2, 8, 3, 2)),
        (lambda F, x: F.pixel_unshuffle(x, 3), (2, 6, 3)),
        (lambda F, x: F.channel_shuffle(x, 3), (2, 6, 3, 2)),
        (lambda F, x: F.unfold(x, (2, 3), (2, 1), (1, 2), (1, 2)), (2, 3, 5, 6)),
        (lambda F, x: F.fold(x, (5, 6), (2, 3), (2, 1), (1, 2), (1, 2)), (18, 20)),
    ],
)
def test_rearrangements_match_pytorch(function, shape):
    compare(function, normal(*shape))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.interpolate(x), ValueError, "either size or scale_factor"),
        (lambda x: F.interpolate(x, (2, 2, 2)), ValueError, "one value for each"),
        (lambda x: F.interpolate(x, 2, align_corners=True), ValueError, "align_corners goes with"),
        (lambda x: F.interpolate(x, 2, mode="linear"), NotImplementedError, "takes a mode of"),
        (lambda x: F.interpolate(x, scale_factor=0.1), RuntimeError, "1 or more"),
        (lambda x: F.interpolate(x, 2, mode="lanczos"), ValueError, "needs antialias=True"),
        (lambda x: F.interpolate(x.int(), 2, mode="bilinear"), TypeError, "float or uint8 tensor, got int32"),
        (lambda x: F.interpolate(x.byte(), 2, mode="area"), TypeError, "float tensor, got uint8"),
        (lambda x: F.pad(x, (1,)), RuntimeError, "pair"),
        (lambda x: F.pad(x, (3, 0), "reflect"), RuntimeError, "at most 2"),
        (lambda x: F.pad(x, (1, 0), "reflect", 1.0), RuntimeError, "takes a value"),
        (lambda x: F.pad(x, (-2, -2)), RuntimeError, "cannot crop"),
        (lambda x: F.pixel_shuffle(x, 2), RuntimeError, "must divide"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(minidl.zeros(1, 2, 3, 3))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_older_names_of_two_modes_match_pytorch():
    compare(lambda F, x: (F.upsample_nearest(x, (4, 7)), F.upsample_bilinear(x, scale_factor=2)), normal(1, 2, 3, 4))
