"""The operators that take the place of ATen's fused attention."""

from typing import Any

from minidl.core import dtypes
from minidl.core.primitives import Attention, AttentionGrad
from minidl.ops.elementary import cast, iota, reduced
from minidl.tensor import Tensor, apply
from minidl_torch.aten.attention import NOISE_WORDS, attention, attention_backward
from minidl_torch.aten.table import Call, translates


def _arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    noise: Tensor | None,
    scale: Any,
    causal: bool,
    p: float,
) -> tuple[Attention, list[Tensor]]:
    operands = [query, key, value, *([] if mask is None else [mask])]
    if noise is not None:  # each number has 24 random bits
        words = cast(noise * 2.0**24, dtypes.int64) << iota(NOISE_WORDS, noise._backend) * 20
        operands.append(reduced("sum", words, (2,)).squeeze(2))
    return Attention(query.shape[3] ** -0.5 if scale is None else scale, causal, mask is not None, p), operands


@translates(attention)
def _attention(call: Call, *given: Any) -> tuple[Tensor, ...]:
    primitive, operands = _arguments(*given[:-1])
    return apply(primitive, *operands)


@translates(attention_backward)
def _attention_backward(
    call: Call, gradient: Tensor, output: Tensor, logsumexp: Tensor, *given: Any
) -> tuple[Tensor, ...]:
    (forward, operands), of_mask = _arguments(*given[:-1]), given[-1]
    scores = (*gradient.shape[:3], operands[1].shape[2])
    return apply(AttentionGrad(forward, scores if of_mask else None), gradient, output, logsumexp, *operands)
