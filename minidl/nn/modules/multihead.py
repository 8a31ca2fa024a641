"""The attention layer."""

from typing import Any

from minidl.nn import functional as F
from minidl.nn import init
from minidl.nn.modules.linear import Linear
from minidl.nn.modules.module import Layer
from minidl.tensor import Tensor


class MultiheadAttention(Layer):
    """Projects query, key and value into heads, attends in each, and projects their joined outputs."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: embed_dim={embed_dim} must be a positive multiple of num_heads={num_heads}"
            )
        super().__init__(embed_dim=embed_dim, num_heads=num_heads, dropout=dropout, batch_first=batch_first)
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.head_dim, self.add_zero_attn = embed_dim // num_heads, add_zero_attn
        packed = self._qkv_same_embed_dim = self.kdim == self.vdim == embed_dim
        self._add_parameter("in_proj_weight", (3 * embed_dim, embed_dim) if packed else None, device, dtype)
        for name, size in zip("qkv", (embed_dim, self.kdim, self.vdim), strict=True):
            self._add_parameter(f"{name}_proj_weight", None if packed else (embed_dim, size), device, dtype)
        self._add_parameter("in_proj_bias", (3 * embed_dim,) if bias else None, device, dtype)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        for name in ("bias_k", "bias_v"):
            self._add_parameter(name, (1, 1, embed_dim) if add_bias_kv else None, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("_proj_weight"):
                init.xavier_uniform_(parameter)
            elif name.startswith("bias_"):
                init.xavier_normal_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        turned = self.batch_first and query.ndim == 3
        if turned:  # one tensor stays one, so that self-attention takes one projection
            views = {id(x): x.transpose(0, 1) for x in (query, key, value)}
            query, key, value = views[id(query)], views[id(key)], views[id(value)]
        output, weights = F.multi_head_attention_forward(
            query,
            key,
            value,
            self.embed_dim,
            self.num_heads,
            self.in_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout,
            self.out_proj.weight,
            self.out_proj.bias,
            self.training,
            key_padding_mask,
            need_weights,
            attn_mask,
            not self._qkv_same_embed_dim,
            self.q_proj_weight,
            self.k_proj_weight,
            self.v_proj_weight,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        return output.transpose(0, 1) if turned else output, weights
