import numpy as np
import pytest

import minidl
import minidl.nn.functional as F
from tests.nn.oracle import assert_rounded, compare, normal

pytestmark = pytest.mark.usefixtures("backend")

both_alignments = pytest.mark.parametrize("corners", [False, True])


@both_alignments
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("sizes", [(4, 5), (1, 3), (2, 3, 4)])
def test_grid_sample_matches_pytorch_inside_and_far_outside_the_image(sizes, mode, padding, corners):
    grid = 1.5 * normal(2, *[3] * len(sizes), len(sizes))
    compare(lambda F, x, grid: F.grid_sample(x, grid, mode, padding, corners), normal(2, 3, *sizes), grid)


@pytest.mark.filterwarnings("ignore:Since version")
@both_alignments
@pytest.mark.parametrize("size", [(2, 1, 4, 5), (2, 1, 1, 3), (2, 1, 2, 3, 4)])
def test_affine_grid_matches_pytorch(size, corners):
    compare(lambda F, theta: F.affine_grid(theta, size, corners), normal(2, len(size) - 2, len(size) - 1))


def test_a_point_outside_the_image_reads_no_cell_not_even_a_nan():
    image = minidl.full((1, 1, 2, 2), np.nan)
    assert F.grid_sample(image, minidl.full((1, 1, 1, 2), 1e30)).item() == 0


def test_16_bit_images_are_rounded_once():
    image, grid = minidl.tensor(normal(2, 3, 9, 9)).bfloat16(), minidl.tensor(normal(2, 4, 4, 2)).bfloat16()
    assert_rounded(F.grid_sample(image, grid), F.grid_sample(image.double(), grid.double()), terms=4 * 9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.grid_sample(x, x), r"needs a grid of \[1, 2 sizes, 2\]"),
        (lambda x: F.grid_sample(x[0], x), "2 or 3 axes"),
        (lambda x: F.grid_sample(x, x[..., :2], mode="bicubic"), "'bilinear', 'nearest', got 'bicubic'"),
        (lambda x: F.affine_grid(x[0], x.shape), r"needs a theta of \(1, 2, 3\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(minidl.zeros(1, 1, 3, 3))
