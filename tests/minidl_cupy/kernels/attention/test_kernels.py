"""The attention kernels against the reference, at sizes where blocks loop and tiles overhang."""

from typing import NamedTuple

import numpy as np
import pytest

from minidl.core.dtypes import DType, bfloat16, float16
from minidl.core.primitives import Attention, AttentionGrad
from minidl.testing import check_primitive, random_array


class Case(NamedTuple):
    query: tuple[int, int, int, int]
    keys: int
    causal: bool = False
    mask: tuple[int, ...] | None = None
    dropout: float = 0.0
    group: int = 1
    value_width: int | None = None
    dtype: DType = bfloat16


CASES = {
    "windows with a bias": Case((9, 2, 49, 32), 49, mask=(1, 2, 49, 49)),
    "causal, grouped and dropped": Case((2, 4, 270, 24), 140, True, dropout=0.2, group=2),
    "keys that no query sees": Case((1, 2, 70, 72), 330, True, (1, 1, 1, 330), value_width=80, dtype=float16),
    "an idle warpgroup": Case((1, 3, 150, 128), 197),
}
FILLING = {
    "vit": Case((24, 12, 197, 64), 197),
    "windows": Case((700, 3, 49, 32), 49, mask=(1, 3, 49, 49)),
    "a mask for each window": Case((300, 3, 49, 32), 49, mask=(300, 3, 49, 49)),
    "long and causal": Case((5, 12, 600, 64), 600, True, group=4, dtype=float16),
    "wide and dropped": Case((8, 8, 300, 128), 400, mask=(8, 1, 1, 400), dropout=0.1),
}


def operands_of(case):
    batch, heads, _, width = case.query
    key = (batch, heads // case.group, case.keys, width)
    shapes = [case.query, key, (*key[:3], case.value_width or width), *filter(None, [case.mask])]
    operands = [random_array(shape, case.dtype, seed) for seed, shape in enumerate(shapes)]
    seeds = np.random.default_rng(0).integers(-(2**63), 2**63, (batch, heads))
    return Attention(width**-0.5, case.causal, bool(case.mask), case.dropout), operands + [seeds] * (case.dropout > 0)


def check_case(backend, case):
    primitive, operands = operands_of(case)
    results = check_primitive(backend, primitive, *operands)
    given = random_array(results[0].shape, case.dtype, 9), *results, *operands
    return given, check_primitive(backend, AttentionGrad(primitive, case.mask), *given)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_kernel_is_right(kernel_backend, name):
    check_case(kernel_backend, CASES[name])


def test_a_row_of_the_lowest_finite_number_has_equal_weights_both_ways(kernel_backend):
    """It swallows the scores, so the values' gradient is that of queries of zeros, with no mask."""
    primitive, (query, key, value, mask) = operands_of(CASES["windows with a bias"])
    grad, found = random_array(query.shape, bfloat16, 9), []
    for operands in ((query, key, value, np.full_like(mask, -3.3e38)), (0 * query, key, value, 0 * mask)):
        grad_buffer, *buffers = map(kernel_backend.from_host, (grad, *operands))
        results = kernel_backend.run(primitive, *buffers)
        grads = kernel_backend.run(AttentionGrad(primitive), grad_buffer, *results, *buffers)
        found.append([kernel_backend.to_host(buffer).astype(float) for buffer in (results[0], grads[0], grads[2])])
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0][2][:, :, 0], grad.astype(float).mean(2), rtol=2.0**-7, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FILLING)
def test_sizes_that_fill_the_card_are_right_and_give_the_same_bits_again(kernel_backend, name):
    case, run = FILLING[name], kernel_backend.run
    given, first = check_case(kernel_backend, case)
    primitive, buffers = operands_of(case)[0], list(map(kernel_backend.from_host, given))
    for _ in range(3):
        again = *run(primitive, *buffers[3:]), *run(AttentionGrad(primitive, case.mask), *buffers)
        for buffer, expected in zip(again, (*given[1:3], *first), strict=True):
            assert kernel_backend.to_host(buffer).tobytes() == expected.tobytes()
