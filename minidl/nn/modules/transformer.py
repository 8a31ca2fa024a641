"""The Transformer's encoder."""

import copy
from collections.abc import Callable
from typing import Any

from minidl.autograd.modes import is_grad_enabled, modes
from minidl.nn import functional as F
from minidl.nn.modules.activation import GELU, ReLU
from minidl.nn.modules.container import ModuleList
from minidl.nn.modules.dropout import Dropout
from minidl.nn.modules.linear import Linear
from minidl.nn.modules.module import Module
from minidl.nn.modules.multihead import MultiheadAttention
from minidl.nn.modules.normalization import LayerNorm
from minidl.tensor import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


class TransformerEncoderLayer(Module):
    """Self-attention and then a two-layer perceptron, each as `norm(x + f(x))`, or `x + f(norm(x))` if `norm_first`."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise RuntimeError(
                f"TransformerEncoderLayer: activation must be 'relu', 'gelu' or a function, got {activation!r}"
            )
        super().__init__()
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **common)
        self.linear1 = Linear(d_model, dim_feedforward, **common)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **common)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, **common) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.norm_first, self.activation = norm_first, activation if callable(activation) else _ACTIVATIONS[activation]

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if self.norm_first:
            x = src + self._sa_block(self.norm1(src), src_mask, src_key_padding_mask, is_causal)
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(src + self._sa_block(src, src_mask, src_key_padding_mask, is_causal))
        return self.norm2(x + self._ff_block(x))

    # Subclasses that were written for PyTorch call and override these two by name.

    def _sa_block(
        self, x: Tensor, attn_mask: Tensor | None, key_padding_mask: Tensor | None, is_causal: bool = False
    ) -> Tensor:
        attended, _ = self.self_attn(
            x, x, x, key_padding_mask=key_padding_mask, need_weights=False, attn_mask=attn_mask, is_causal=is_causal
        )
        return self.dropout1(attended)

    def _ff_block(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.linear1(x))
        return self.dropout2(self.linear2(self.dropout(hidden)))


class TransformerEncoder(Module):
    """Copies of one layer, which so start with equal weights, and then `norm`.

    Where PyTorch infers on nested tensors, trailing padding reaches `norm` as zeros. So it does here.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        if num_layers < 0:
            raise ValueError(f"TransformerEncoder: num_layers must be 0 or more, got {num_layers}")
        super().__init__()
        self.layers = ModuleList([copy.deepcopy(encoder_layer) for _ in range(num_layers)])
        self.num_layers, self.norm = num_layers, norm
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """Without the hint `is_causal`, a causal mask is read like any other: telling would wait for the card."""
        x = src
        for layer in self.layers:
            x = layer(x, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        if src_key_padding_mask is not None and mask is None and self._drops_padding(src):
            padded = src_key_padding_mask != 0
            if self.mask_check:
                padded = padded & (padded[:, 1:] | ~padded[:, :-1]).all()
            x = x.masked_fill(padded[..., None], 0)
        return x if self.norm is None else self.norm(x)

    def _drops_padding(self, src: Tensor) -> bool:
        """PyTorch's conditions for nested tensors."""
        first = next(iter(self.layers), None)
        if not (self.enable_nested_tensor and isinstance(first, TransformerEncoderLayer)) or first.training:
            return False
        attention, activation = first.self_attn, first.activation
        return (
            src.ndim == 3
            and attention.batch_first
            and attention.in_proj_bias is not None
            and attention.num_heads % 2 == 0
            and not first.norm_first
            and (activation in _ACTIVATIONS.values() or isinstance(activation, ReLU | GELU))
            and "cuda" not in dict(modes.autocast)
            and not (is_grad_enabled() and any(tensor.requires_grad for tensor in (src, *first.parameters())))
        )
