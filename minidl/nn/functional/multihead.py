"""Multi-head attention, with its projections."""

import math

from minidl import ops
from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.nn.functional.attention import scaled_dot_product_attention
from minidl.nn.functional.dropout import dropout
from minidl.nn.functional.linear import linear
from minidl.nn.functional.padding import pad
from minidl.ops.calling import checks_tensors
from minidl.tensor import Tensor

_NAME = "multi_head_attention_forward"


def _additive(label: str, mask: Tensor, like: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """Here True means hidden, which is the opposite of `scaled_dot_product_attention`."""
    if mask.shape not in shapes:
        raise ShapeError(f"{_NAME}: {label} must have shape {' or '.join(map(str, shapes))}, got {tuple(mask.shape)}")
    if mask.dtype is dtypes.bool_:
        return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise DTypeError(f"{_NAME}: {label} must be bool or float, got {mask.dtype.name}")
    return mask if mask.dtype is dtypes.float32 else mask.to(like.dtype)


def _mask(attn_mask: Tensor | None, padding: Tensor | None, query: Tensor, keys: int) -> Tensor | None:
    """Their sum, to broadcast to [N, heads, L, S]. `query` is [N, heads, L, width]."""
    batch, heads, length, _ = query.shape
    if attn_mask is not None:
        attn_mask = _additive("attn_mask", attn_mask, query, (length, keys), (batch * heads, length, keys))
        attn_mask = attn_mask if attn_mask.ndim == 2 else attn_mask.unflatten(0, (batch, heads))
    if padding is None:
        return attn_mask
    padding = _additive("key_padding_mask", padding, query, (batch, keys))[:, None, None]
    return padding if attn_mask is None else attn_mask + padding


@checks_tensors
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """For query [L, N, E] and key and value [S, N, ...], where N may be absent: the output, and the weights if needed.

    `is_causal` is a hint that `attn_mask` is the causal mask. Without `need_weights`, the attention is fused.
    """
    shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
    if query.ndim not in (2, 3) or not query.shape[1:-1] == key.shape[1:-1] or key.shape[:-1] != value.shape[:-1]:
        raise ShapeError(f"{_NAME}: query, key and value must be [L, N, E], [S, N, ...] and [S, N, ...], got {shapes}")
    if query.shape[-1] != embed_dim_to_check or embed_dim_to_check % num_heads:
        raise ShapeError(
            f"{_NAME}: query must end in {embed_dim_to_check}, a multiple of {num_heads} heads, got {shapes}"
        )
    if is_causal and attn_mask is None:
        raise RuntimeError(f"{_NAME}: is_causal is only a hint, so it needs the causal attn_mask too")
    if (bias_k is None) != (bias_v is None) or (bias_k is not None and (static_k is not None or static_v is not None)):
        raise ValueError(f"{_NAME}: give both bias_k and bias_v or neither, and not with static_k or static_v")
    given = [q_proj_weight, k_proj_weight, v_proj_weight] if use_separate_proj_weight else [in_proj_weight]
    weights = [weight for weight in given if weight is not None]
    if len(weights) < len(given):
        raise ValueError(f"{_NAME}: needs in_proj_weight or, with use_separate_proj_weight, all of the three others")

    if query is key and key is value and not use_separate_proj_weight:
        parts = linear(query, weights[0], in_proj_bias).chunk(3, -1)
    else:
        biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        separate = weights if use_separate_proj_weight else weights[0].chunk(3)
        parts = tuple(map(linear, (query, key, value), separate, biases))
    unbatched, width = query.ndim == 2, embed_dim_to_check // num_heads

    def by_head(x: Tensor) -> Tensor:
        return (x.unsqueeze(1) if x.ndim == 2 else x).unflatten(2, (num_heads, width)).permute(1, 2, 0, 3)

    q, k, v = map(by_head, parts)
    k, v = (
        x if static is None else static.unflatten(0, (len(q), num_heads))
        for x, static in ((k, static_k), (v, static_v))
    )
    padding = key_padding_mask[None] if unbatched and key_padding_mask is not None else key_padding_mask
    keys, mask = k.shape[2], _mask(attn_mask, padding, q, k.shape[2])
    if bias_k is not None and bias_v is not None:
        k, v = (
            ops.cat([x, by_head(bias).to(x.dtype).expand(len(q), -1, -1, -1)], 2)
            for x, bias in ((k, bias_k), (v, bias_v))
        )
    if add_zero_attn:
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
    if mask is not None and k.shape[2] > keys:
        mask = pad(mask, (0, k.shape[2] - keys))

    dropout_p, shares = dropout_p if training else 0.0, None
    if need_weights:
        scores = (q * width**-0.5) @ k.mT
        shares = dropout((scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1), dropout_p)
        heads, shares = shares @ v, shares.mean(1) if average_attn_weights else shares
    else:
        causal = is_causal and padding is None
        heads = scaled_dot_product_attention(q, k, v, None if causal else mask, dropout_p, causal)
    output = linear(heads.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    return (output.squeeze(1), None if shares is None else shares.squeeze(0)) if unbatched else (output, shares)
