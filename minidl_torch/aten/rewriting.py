"""The pass on Dynamo's graph, before AOTAutograd differentiates it."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.nn import functional as F

from minidl_torch.aten.examples import example_of, has_tangents, is_plain
from minidl_torch.aten.fakes import example
from minidl_torch.aten.handwritten_attention import fuse_attention
from minidl_torch.aten.interpolation import interpolate
from minidl_torch.aten.padding import wrap
from minidl_torch.internals import native_pad

_RESIZED_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear")


def _listed(given: Any) -> list[Any]:
    """An argument that is None, a number or several, as it was in the trace."""
    given = map_arg(given, example_of)
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _global_pool_as_mean(rank: int, node: Node) -> None:
    """ATen takes the mean too, and then restrides a channels-last one with `as_strided`, which minidl leaves to it."""
    input, size = (lambda input, output_size: (input, output_size))(*node.args, **node.kwargs)
    is_global = all(isinstance(length, int) and length == 1 for length in _listed(size) or [None])
    if is_global and is_plain(value := example_of(input)) and value.ndim == rank + 2:
        node.target, node.args, node.kwargs = torch.mean, (input, tuple(range(2, rank + 2)), True), {}


def _arguments(function: Callable[..., Any], node: Node) -> tuple[Any, ...]:
    """All of the call's, in the signature's order and with its defaults."""
    bound = inspect.signature(function).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return tuple(bound.arguments.values())


def _interpolation_as_one_operator(node: Node) -> None:
    input, size, factors, mode, *switches = _arguments(F.interpolate, node)
    values = example_of(input), example_of(node)
    if mode not in _RESIZED_MODES or not all(
        is_plain(value) and 0 not in map(example, value.shape) for value in values
    ):
        return
    has_sizes = all(isinstance(length, int | torch.SymInt) for length in _listed(size))
    has_factors = all(isinstance(factor, int | float) for factor in _listed(factors))
    if has_sizes and has_factors and not has_tangents(node.graph):
        node.target, node.args, node.kwargs = interpolate, (input, values[1].dtype, size, factors, mode, *switches), {}


def _norm_of_each_channel(input: torch.Tensor, weight: Any, bias: Any, eps: float) -> torch.Tensor:
    # So that the parameters' gradients are not rounded to 16 bits.
    wide = torch.promote_types(input.dtype, torch.float32)
    parameters = (None if given is None else given.to(wide) for given in (weight, bias))
    batch, channels, *spatial = input.shape
    sizes = batch, channels, math.prod(spatial), channels
    return torch.native_group_norm(input.to(wide).contiguous(), *parameters, *sizes, eps)[0].to(input.dtype)


def _instance_norm_as_group_norm(node: Node) -> None:
    """ATen would join the batch to the channels, which transposes a channels-last tensor, and its gradient."""
    input, running_mean, running_var, weight, bias, use_input_stats, _, eps = _arguments(F.instance_norm, node)
    if running_mean is not None or running_var is not None or use_input_stats is not True or not isinstance(eps, float):
        return
    value, *parameters = (example_of(given) for given in (input, weight, bias) if given is not None)
    if not all(map(is_plain, (value, *parameters))) or value.ndim < 3 or 0 in map(example, value.shape):
        return
    has_fixed_channels = parameters or isinstance(value.shape[1], int)  # a count of groups cannot be symbolic
    if has_fixed_channels and all(given.shape == value.shape[1:2] for given in parameters):
        node.target, node.args, node.kwargs = _norm_of_each_channel, (input, weight, bias, eps), {}


def _circular_padding_as_one_operator(node: Node) -> None:
    input, pad, mode, _ = _arguments(F.pad, node)
    if mode != "circular" or not is_plain(value := example_of(input)) or 0 in map(example, value.shape):
        return
    if (
        isinstance(pad, Sequence)
        and all(isinstance(size, int) and size >= 0 for size in pad)
        and not has_tangents(node.graph)
    ):
        node.target, node.args, node.kwargs = wrap, (input, list(pad)), {}


_REWRITES: dict[Any, Callable[[Node], None]] = {
    **{getattr(F, f"adaptive_avg_pool{rank}d"): partial(_global_pool_as_mean, rank) for rank in (1, 2, 3)},
    F.instance_norm: _instance_norm_as_group_norm,
    F.interpolate: _interpolation_as_one_operator,
    **dict.fromkeys((F.pad, native_pad), _circular_padding_as_one_operator),
}


def rewrite(gm: GraphModule) -> None:
    """Changes the graph in place, with the bodies of checkpoints and of users' functions."""
    for module in gm.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                if node.target in _REWRITES:
                    _REWRITES[node.target](node)
                elif str(node.target) == "minidl.convolution.default":  # a converted layer's, with ATen's arguments
                    node.target = torch.convolution
            fuse_attention(module.graph)
            module.recompile()
