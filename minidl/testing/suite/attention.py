"""Attention and AttentionGrad, for a backend that runs them."""

from collections.abc import Sequence

import numpy as np
import pytest

from minidl.core.backend import Backend
from minidl.core.dtypes import DType, bfloat16, float16, float32, float64
from minidl.core.primitives import Attention, AttentionGrad
from minidl.core.spec import Shape
from minidl.testing.checks import check_primitive
from minidl.testing.operands import LAYOUTS, random_array
from minidl.testing.suite.cases import each


def _operands(query: Shape, key: Shape, value_width: int, dtype: DType = bfloat16) -> list[np.ndarray]:
    return [random_array(shape, dtype, seed) for seed, shape in enumerate((query, key, (*key[:3], value_width)))]


def _check(backend: Backend, primitive: Attention, operands: Sequence[np.ndarray], layout: str = "contiguous") -> None:
    """The gradient starts from the backend's own results."""
    if not backend.runs_attention:
        pytest.skip("the core stands in for Attention")
    output, logsumexp = check_primitive(backend, primitive, *operands, layout=layout)
    grad = np.random.default_rng(9).standard_normal(output.shape).astype(output.dtype)
    gradient = AttentionGrad(primitive, operands[3].shape if primitive.masked else None)
    check_primitive(backend, gradient, grad, output, logsumexp, *operands, layout=layout)


@each("dtype", (float64, float32, float16, bfloat16))
def test_attention_is_right_in_every_precision(backend: Backend, dtype: DType) -> None:
    _check(backend, Attention(0.125), _operands((1, 2, 70, 64), (1, 2, 150, 64), 64, dtype))


@each("layout", LAYOUTS)
def test_attention_reads_any_layout(backend: Backend, layout: str) -> None:
    operands = [*_operands((2, 2, 9, 16), (2, 2, 11, 16), 16), random_array((2, 2, 9, 11), bfloat16, 3)]
    _check(backend, Attention(0.25, masked=True), operands, layout)


@each("query, key, value_width", [((1, 1, 1, 1), (1, 1, 1, 1), 1), ((2, 6, 5, 20), (2, 2, 33, 20), 7)])
@each("causal", (False, True))
def test_attention_takes_any_sizes(backend: Backend, query: Shape, key: Shape, value_width: int, causal: bool) -> None:
    _check(backend, Attention(0.3, causal), _operands(query, key, value_width))


@each("mask_shape", [(1, 2, 9, 11), (3, 1, 1, 11), (1, 1, 9, 1)])
def test_a_mask_broadcasts_and_may_hide_whole_rows(backend: Backend, mask_shape: Shape) -> None:
    mask = random_array(mask_shape, bfloat16, 3)
    mask[mask < -0.5] = mask[0, 0, 0] = -np.inf
    _check(backend, Attention(0.25, masked=True), [*_operands((3, 2, 9, 16), (3, 2, 11, 16), 16), mask])


def test_dropout_drops_the_same_weights_on_every_backend(backend: Backend) -> None:
    seeds = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 2))
    _check(backend, Attention(0.25, dropout=0.3), [*_operands((2, 2, 20, 16), (2, 1, 27, 16), 16), seeds])


def test_nan_stays_in_its_own_query_and_head(backend: Backend) -> None:
    query, key, value = _operands((1, 3, 9, 16), (1, 3, 11, 16), 16)
    query[0, 0, 8, 3] = value[0, 2, 0, 5] = np.nan
    _check(backend, Attention(0.25), [query, key, value])
