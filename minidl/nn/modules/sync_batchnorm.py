"""Batch normalization by the statistics of all ranks' batches together."""

from typing import Any

from minidl import ops
from minidl.autograd import Function, once_differentiable
from minidl.core.dtypes import compute_dtype
from minidl.core.errors import ShapeError
from minidl.core.primitives import Reduce
from minidl.core.primitives.collectives import Exchange
from minidl.distributed.exchanging import exchanged
from minidl.distributed.world import World, joined_world
from minidl.nn.functional.normalization import channel_parameters, scale_and_shift, times, wide_sum
from minidl.nn.modules.batchnorm import _BatchNorm
from minidl.nn.modules.module import Module
from minidl.ops.elementary import along, widened
from minidl.tensor import Tensor, apply
from minidl.tracing import composite


def _axes(input: Tensor) -> tuple[int, ...]:
    return (0, *range(2, input.ndim))


@composite
def _local_moments(input: Tensor, operands: dict[str, Tensor | None]) -> Tensor:
    """Each channel's count, mean and biased variance, as one vector."""
    channel_parameters("SyncBatchNorm", input, **operands)
    dtype, channels = compute_dtype(input.dtype), input.shape[1]
    if not input.numel():
        return input.new_zeros(3 * channels, dtype=dtype)
    moments = [moment.reshape(-1) for moment in apply(Reduce("moments", _axes(input), dtype), input)]
    return ops.cat([ops.full_like(moments[0], input.numel() // channels), *moments])


@composite
def _normalize(
    input: Tensor, gathered: Tensor, weight: Any, bias: Any, running: tuple[Any, ...], momentum: Any, eps: float
) -> tuple[Tensor, ...]:
    """The output, and for each channel its mean, its inverse deviation and the count of its values."""
    counts, means, variances = gathered.reshape(-1, 3, input.shape[1]).unbind(1)
    seen = counts.sum(0)
    count = seen.clamp(min=1)
    mean = (counts * means).sum(0) / count
    deviations = means - mean  # about the joint mean, since raw sums of squares would cancel
    variance = (counts * (variances + deviations * deviations)).sum(0) / count
    if running:
        *statistics, batches = running
        batches.add_(1)
        share = (1 / batches.to(mean.dtype) if momentum is None else momentum) * (seen > 0).to(mean.dtype)
        for old, new in zip(statistics, (mean, variance * count / (count - 1).clamp(min=1)), strict=True):
            old.copy_(widened(old) * (1 - share) + new * share)
    weight, bias = channel_parameters("SyncBatchNorm", input, weight=weight, bias=bias)
    mean, inverse, count = (along(item, 1, input.ndim) for item in (mean, (variance + eps).rsqrt(), count))
    return scale_and_shift(input, mean, inverse, weight, bias, input.dtype), mean, inverse, count


@composite
def _local_sums(gradient: Tensor, input: Tensor, mean: Tensor, inverse: Tensor) -> tuple[Tensor, ...]:
    """This rank's gradients of the weight and the bias, and the two as one vector."""
    projection = (wide_sum(gradient * (input - mean), _axes(input)) * inverse).reshape(-1)
    total = wide_sum(gradient, _axes(input)).reshape(-1)
    return projection, total, ops.cat([projection, total])


@composite
def _input_gradient(
    gradient: Tensor, sums: Tensor, input: Tensor, weight: Any, mean: Tensor, inverse: Tensor, count: Tensor
) -> Tensor:
    projection, total = (along(half, 1, input.ndim) for half in sums.chunk(2))
    scale = times(inverse, None if weight is None else along(weight, 1, input.ndim))
    slope, offset = -scale * inverse * projection / count, -scale * total / count
    return (gradient * scale + ((input - mean) * slope + offset)).to(input.dtype)


class _SyncNormalize(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Any, bias: Any, layer: "SyncBatchNorm", world: World) -> Tensor:
        tracks = layer.track_running_stats and layer.running_mean is not None
        running = (layer.running_mean, layer.running_var, layer.num_batches_tracked) if tracks else ()
        operands = {"weight": weight, "bias": bias, "running_mean": layer.running_mean}
        gathered = exchanged(world, Exchange("all_gather"), _local_moments(input, operands))
        output, *statistics = _normalize(input, gathered, weight, bias, running, layer.momentum, layer.eps)
        ctx.save_for_backward(input, weight, *statistics)
        ctx.world = world
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, _, mean, inverse, _ = ctx.saved_tensors
        projection, total, sums = _local_sums(gradient, input, mean, inverse)
        input_gradient = None
        if ctx.needs_input_grad[0]:
            sums = exchanged(ctx.world, Exchange("all_reduce"), sums)
            input_gradient = _input_gradient(gradient, sums, *ctx.saved_tensors)
        return input_gradient, projection, total, None, None


class SyncBatchNorm(_BatchNorm):
    """Batch norm of [N, C, ...] over the ranks, whose batches may differ in size, or be empty.

    In evaluation, or with no other rank, it is plain batch norm.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: object = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        joined_world("SyncBatchNorm", process_group)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ShapeError(f"SyncBatchNorm: expected at least 2D input, got shape {tuple(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        world = joined_world()
        if world is None or not (self.training and world.communicates):
            return super().forward(input)
        self._check_input_dim(input)
        return _SyncNormalize.apply(input, self.weight, self.bias, self, world)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: object = None) -> Module:
        """Replaces each batch norm in `module` by a layer with the very same parameters and buffers."""
        replacements: dict[int, Module] = {}
        for old in module.modules():
            if isinstance(old, _BatchNorm) and not isinstance(old, SyncBatchNorm):
                new = cls(old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats, process_group)
                for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                    setattr(new, name, getattr(old, name))
                replacements[id(old)] = new.train(old.training)
        for parent in list(module.modules()):
            for name, child in list(parent._modules.items()):
                if id(child) in replacements:
                    parent.add_module(name, replacements[id(child)])
        return replacements.get(id(module), module)
