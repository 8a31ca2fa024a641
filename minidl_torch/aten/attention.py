"""ATen's fused attention operators, as one operator of our own and its gradient.

PyTorch has chosen among its kernels before minidl sees a graph. Each is replaced while AOTAutograd traces, forward and
backward by the same test, and only where minidl has a kernel. In place of a Philox state, dropout saves `noise`
as the seed, and the offset carries minidl's own form of the logsumexp.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from minidl_cupy.device.acting import acting_architecture
from minidl_cupy.device.capabilities import Capabilities, capabilities_of
from minidl_cupy.kernels.attention.dispatch import MAX_WIDTH
from minidl_torch.aten.library import define
from minidl_torch.aten.table import aten

NOISE_WORDS = 3  # uniform float32 numbers for each head's seed
_HEADS_INSIDE_ROWS = (0, 2, 1, 3)
_MOST_MMA_WIDTH, _MOST_MMA_KEYS = 64, 768

_GIVEN = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? noise, float? scale, bool causal, float p"
attention = define(f"attention({_GIVEN}, bool like_query) -> (Tensor, Tensor)")
attention_backward = define(
    f"attention_backward(Tensor grad, Tensor out, Tensor lse, {_GIVEN}, bool of_mask) -> Tensor[]"
)


def _capabilities(device: torch.device) -> Capabilities | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return capabilities_of(acting_architecture(10 * major + minor))


def has_kernels(device: torch.device) -> bool:
    return bool((has := _capabilities(device)) and has.cp_async)


def _flash_is_quicker(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    """Without wgmma it is, for wide heads and long sequences. It takes no mask."""
    has = _capabilities(query.device)
    if not has or has.wgmma or mask is not None:
        return False
    return bool(query.shape[3] > _MOST_MMA_WIDTH or key.shape[2] > _MOST_MMA_KEYS)


def _empty(like: Tensor, shape: tuple[int, ...], order: Any = _HEADS_INSIDE_ROWS) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


@torch.library.register_fake(attention)
def _results(query: Tensor, key: Tensor, value: Tensor, mask: Any, *others: Any) -> tuple[Tensor, Tensor]:
    """The output has the strides that ATen's would have."""
    shape, like_query = (*query.shape[:3], value.shape[3]), others[-1]
    order = sorted(range(4), key=lambda axis: -query.stride(axis)) if like_query else _HEADS_INSIDE_ROWS
    output = torch.empty_like(query) if like_query and shape == query.shape else _empty(query, shape, order)
    return output, query.new_empty((*shape[:3], 1 + (mask is not None)), dtype=torch.float32)


@torch.library.register_fake(attention_backward)
def _gradients(grad: Tensor, output: Tensor, logsumexp: Tensor, *others: Any) -> list[Tensor]:
    (query, key, value), of_mask = others[:3], others[-1]
    results = [_empty(operand, operand.shape) for operand in (query, key, value)]
    return [*results, query.new_empty((*query.shape[:3], key.shape[2]))] if of_mask else results


def _by_name(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _operands(kind: str, given: dict[str, Any]) -> list[Any] | None:
    """Query, key, value and mask, or None if the call stays in PyTorch."""
    query, key, value, scale = (given[name] for name in ("query", "key", "value", "scale"))
    mask = given.get("attn_bias", given.get("attn_mask"))
    is_taken = (
        query.dtype in (torch.float16, torch.bfloat16)
        and has_kernels(query.device)
        and all(
            x is None or (x.dtype is query.dtype and not x.is_nested and x.numel()) for x in (query, key, value, mask)
        )
        and max(query.shape[3], value.shape[3]) <= MAX_WIDTH
        and (query.shape[0], *key.shape[:3]) == (key.shape[0], *value.shape[:3])
        and not _flash_is_quicker(query, key, mask)
        and (scale is None or scale > 0)
        # This one aligns the last query with the last key.
        and not (kind == "flash_attention" and given["is_causal"] and query.shape[2] != key.shape[2])
    )
    return [query, key, value, None if mask is None else mask[(None,) * (4 - mask.ndim)]] if is_taken else None


def _settings(given: dict[str, Any]) -> tuple[Any, ...]:
    return given["scale"], given["is_causal"], given["dropout_p"]


def _forward(kind: str, operator: Any, *args: Any, **kwargs: Any) -> Any:
    given = _by_name(operator, args, kwargs)
    if given.get("return_debug_mask") or not (operands := _operands(kind, given)):
        return NotImplemented
    query, key, noise = *operands[:2], None
    seed = query.new_empty((), dtype=torch.int64)
    if given["dropout_p"]:
        seed = noise = torch.rand((*query.shape[:2], NOISE_WORDS), dtype=torch.float32, device=query.device)
    output, offset = attention(*operands, noise, *_settings(given), kind != "efficient_attention")
    results = output, offset.sum(3, keepdim=kind == "cudnn_attention")
    if kind in ("flash_attention", "cudnn_attention"):
        return *results, None, None, query.shape[2], key.shape[2], seed, offset, query.new_empty(0)
    return (*results, seed, offset) if kind == "efficient_attention" else results


def _backward(kind: str, operator: Any, *args: Any, **kwargs: Any) -> Any:
    given = _by_name(operator, args, kwargs)
    noise = given.get("philox_seed") if given["dropout_p"] else None
    is_ours = not given["dropout_p"] or (noise is not None and noise.is_floating_point())
    if not is_ours or not (operands := _operands(kind, given)):
        return NotImplemented
    rows, logsumexp = operands[0].shape[:3], given.get("philox_offset")
    if logsumexp is None or not logsumexp.is_floating_point():
        whole = given["logsumexp"][:, :, : rows[2]].reshape(*rows, 1)
        logsumexp = whole if operands[3] is None else torch.cat([whole, torch.zeros_like(whole)], 3)
    of_mask = kind == "efficient_attention" and operands[3] is not None and given["grad_input_mask"][3]
    results = attention_backward(args[0], given["out"], logsumexp, *operands, noise, *_settings(given), of_mask)
    return (*results, None) if kind == "efficient_attention" and not of_mask else tuple(results)


def save_noise(graph: Graph) -> None:
    """A pass on the joint graph. A checkpoint would draw it again, by a node that only PyTorch can follow."""
    for node in graph.find_nodes(op="call_function", target=attention):
        noise: Any = node.args[4]
        if noise is not None and "recompute" in noise.meta:
            noise.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for kind in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"):
        for suffix, replace in (("", _forward), ("_backward", _backward)):
            operator = getattr(aten, f"_scaled_dot_product_{kind}{suffix}").default
            table[operator] = partial(replace, kind, operator)
    return table
