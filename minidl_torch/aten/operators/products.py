"""Matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any

from minidl.autograd.rules import EXACT_RULES
from minidl.core.dtypes import Number
from minidl.core.primitives import ConvPass, Matmul
from minidl.nn.functional.convolution import forward_pass, transposed_pass
from minidl.ops.elementary import cast
from minidl.tensor import Tensor, apply
from minidl_torch.aten.table import Call, translates

Sizes = tuple[int, ...]


@translates("mm bmm")
def _product(call: Call, left: Tensor, right: Tensor) -> Tensor:
    return apply(Matmul(call.precisions.matmul), left, right)[0]


@translates("mv")
def _matrix_by_vector(call: Call, matrix: Tensor, vector: Tensor) -> Tensor:
    return _product(call, matrix, vector.unsqueeze(1)).squeeze(1)


@translates("dot")
def _dot(call: Call, left: Tensor, right: Tensor) -> Tensor:
    return _matrix_by_vector(call, left.unsqueeze(0), right).squeeze(0)


@translates("addmm baddbmm")
def _added_product(
    call: Call, input: Tensor, left: Tensor, right: Tensor, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    product = _product(call, left, right)
    product = product if alpha == 1 else product * alpha
    return product.add(input, alpha=beta) if beta else product  # with beta = 0, a NaN in the input is ignored


def _conv_pass(
    call: Call,
    input: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> ConvPass:
    rank = weight.ndim - 2
    stride, padding, dilation, output_padding = (
        sizes * rank if len(sizes) == 1 else sizes for sizes in (stride, padding, dilation, output_padding)
    )
    shapes = tuple(input.shape), tuple(weight.shape), call.precisions.conv
    if transposed:
        return transposed_pass(f"conv_transpose{rank}d", *shapes, groups, stride, padding, output_padding, dilation)
    return forward_pass(f"conv{rank}d", *shapes, stride, padding, dilation, groups)


@translates("convolution")
def _convolution(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return apply(_conv_pass(call, input, weight, *settings), input, weight, *([] if bias is None else [bias]))[0]


@translates("convolution_backward")
def _convolution_backward(
    call: Call, gradient: Tensor, input: Tensor, weight: Tensor, bias_shape: Any, *settings: Any
) -> Sequence[Tensor | None]:
    primitive, needed = _conv_pass(call, input, weight, *settings[:-1]), settings[-1]
    formulas: Any = EXACT_RULES[primitive.name]
    return (
        formulas[0](gradient, weight, primitive) if needed[0] else None,
        formulas[1](gradient, input, primitive) if needed[1] else None,
        cast(formulas[2](gradient), call.dtype(2)) if needed[2] else None,
    )
