"""Scaled dot-product attention."""

import math
from functools import partial

from minidl import ops
from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.primitives import Attention
from minidl.core.primitives.base import common_float_dtype
from minidl.core.spec import Shape, broadcast_shapes
from minidl.core.switches import switches
from minidl.ops.calling import checks_tensors
from minidl.ops.elementary import broadcast, like_copy_of, pointwise, reshaped, row_major
from minidl.ops.generator import draw, random_bits
from minidl.tensor import Tensor, apply
from minidl.tensor.autocast import autocast_operands
from minidl.tracing import composite

_NAME = "scaled_dot_product_attention"


def _with_four_axes(tensor: Tensor, leading: Shape, heads: int) -> Tensor:
    """The axes before the heads become one."""
    shape = tuple(tensor.shape[-2:])
    return reshaped(broadcast(tensor, (*leading, heads, *shape)), (math.prod(leading), heads, *shape))


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _grouped(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Key and value with one count of heads, which divides the query's."""
    counts = [_heads(query), _heads(key), _heads(value)]
    if min(query.ndim, key.ndim, value.ndim) < 3 or 0 in counts or counts[0] % math.lcm(*counts[1:]):
        raise ShapeError(
            f"{_NAME}: with enable_gqa the heads (axis -3) of key and value must divide the query's, got query "
            f"{tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
        )
    heads = math.lcm(*counts[1:])
    return [x if _heads(x) in (1, heads) else x.repeat_interleave(heads // _heads(x), -3) for x in (key, value)]


def _additive(mask: Tensor, dtype: dtypes.DType, scores: Shape) -> Tensor:
    """The mask with four axes, as small as it can stay."""
    if mask.dtype not in (dtypes.bool_, dtypes.float32, dtype):
        raise DTypeError(f"{_NAME}: attn_mask must be bool, float32 or {dtype.name}, got {mask.dtype.name}")
    if broadcast_shapes(_NAME, tuple(mask.shape), scores) != scores:
        raise ShapeError(f"{_NAME}: attn_mask {tuple(mask.shape)} must broadcast to the scores' shape {scores}")
    if mask.dtype is dtypes.bool_:
        mask = pointwise("where", dtype, mask, 0, -math.inf)
    mask = reshaped(mask, (1,) * (max(len(scores), 3) - mask.ndim) + tuple(mask.shape))
    return _with_four_axes(mask, mask.shape[:-3] if math.prod(mask.shape[:-3]) == 1 else scores[:-3], _heads(mask))


@composite
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Tensor:
    query, key, value, mask = autocast_operands(query, key, value, mask)
    dtype = common_float_dtype(_NAME, query=query._spec, key=key._spec, value=value._spec)
    if min(query.ndim, key.ndim, value.ndim) < 2 or key.shape[-2:] != (value.shape[-2], query.shape[-1]):
        raise ShapeError(
            f"{_NAME}: needs query [..., L, E], key [..., S, E] and value [..., S, Ev], got {tuple(query.shape)}, "
            f"{tuple(key.shape)} and {tuple(value.shape)}"
        )
    if gqa:
        key, value = _grouped(query, key, value)
    shared = broadcast_shapes(_NAME, tuple(key.shape[:-2]), tuple(value.shape[:-2]))
    batch = broadcast_shapes(_NAME, tuple(query.shape[:-2]), (*shared[:-1], 1) if gqa else shared)
    (queries, width), (keys, value_width) = query.shape[-2:], value.shape[-2:]
    masks = [] if mask is None else [_additive(mask, dtype, (*batch, queries, keys))]
    (*leading, heads), key_heads = (1, *batch), (1, *shared)[-1]
    operands = [_with_four_axes(query, tuple(leading), heads)]
    operands += [_with_four_axes(x, tuple(leading), key_heads) for x in (key, value)]
    if not keys or not heads:  # zeros, or nothing, that still have a history
        output = (operands[0].sum(3, True) + sum(x.sum() for x in (key, value, *masks))).expand(-1, -1, -1, value_width)
        output = ops.where(output.new_zeros((), dtype=dtypes.bool_), output, 0).to(dtype)
    else:
        scale = 1 / math.sqrt(width or 1) if scale is None else scale
        primitive, backend = Attention(scale, causal, bool(masks), p, switches.matmul_precision), query._backend
        operands += masks + ([draw(random_bits, None, backend, tuple(operands[0].shape[:2]))] if p else [])
        if backend.runs_attention:
            output = apply(primitive, *operands)[0]
        else:
            output = primitive.compose(partial(apply, backend=backend), [x._spec for x in operands], operands)[0]
    output = reshaped(output, (*batch, queries, value_width))
    # As in PyTorch, whose fused kernel on the CPU follows the query's strides, and takes only these cases.
    follows = query.ndim == 4 and output.shape == query.shape and not p and not (masks and masks[0].requires_grad)
    return like_copy_of(query, output) if follows else row_major(output)


@checks_tensors
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale query key' + attn_mask) value, over the last two axes. `scale` is 1 / sqrt(E) by default.

    A bool mask is True where a query may attend. A query that may attend nowhere gives zeros.
    """
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{_NAME}: dropout_p must be between 0 and 1, got {dropout_p}")
    scale = None if scale is None else float(scale)
    return _attention(query, key, value, attn_mask, float(dropout_p), bool(is_causal), scale, bool(enable_gqa))
