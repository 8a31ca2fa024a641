"""Layers that take their input size from their first input, or from a state dict."""

from typing import Any, ClassVar

from minidl.autograd import no_grad
from minidl.core.errors import ShapeError
from minidl.nn.functional.arguments import Sizes
from minidl.nn.modules.batchnorm import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from minidl.nn.modules.conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from minidl.nn.modules.linear import Linear
from minidl.nn.modules.module import Module
from minidl.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy
from minidl.ops.calling import require_tensor
from minidl.tensor import Tensor
from minidl.tracing.declarations import refuse_tracing, untraced


class LazyModuleMixin(Module):
    """Calls `initialize_parameters` with the arguments of the first call, and then becomes a `cls_to_become`."""

    cls_to_become: ClassVar[type[Module] | None] = None
    _was_called = False

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define initialize_parameters")

    def _lazy_tensors(self) -> dict[str, Any]:
        return {name: tensor for name, tensor in (self._parameters | self._buffers).items() if is_lazy(tensor)}

    def has_uninitialized_params(self) -> bool:
        return bool(self._lazy_tensors())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._was_called:
            refuse_tracing("a lazy layer's first call")
            with untraced(), no_grad():
                self.initialize_parameters(*args, **kwargs)
            if left := list(self._lazy_tensors()):
                raise RuntimeError(f"{type(self).__name__}: initialize_parameters did not materialize {left}")
            if becomes := vars(type(self)).get("cls_to_become"):  # not inherited, or a subclass would lose its methods
                self.__class__ = becomes
                return self(*args, **kwargs)
            self._was_called = True
        return super().__call__(*args, **kwargs)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(
            {prefix + name: x for name, x in self._lazy_tensors().items() if prefix + name in destination}
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        for name, tensor in self._lazy_tensors().items():
            if isinstance(given := state_dict.get(prefix + name), Tensor):
                tensor.materialize(given.shape)
        super()._load_from_state_dict(state_dict, prefix, *others)


class _LazyLayer(LazyModuleMixin):
    """Takes the arguments of its layer but the first, the input size, which is 0 until it is known."""

    size_name: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)  # type: ignore[call-arg]
        for table, kind in ((self._parameters, UninitializedParameter), (self._buffers, UninitializedBuffer)):
            for name, tensor in table.items():
                if tensor is not None and tensor.ndim:
                    table[name] = kind(tensor.requires_grad, tensor.device, tensor.dtype)
                elif tensor is not None:
                    tensor.zero_()  # the count of batches

    def _input_size(self, input: Tensor) -> int:
        raise NotImplementedError

    def _shape_of(self, name: str, size: int) -> tuple[int, ...]:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        if getattr(self, self.size_name):
            super().reset_parameters()  # type: ignore[misc]

    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        require_tensor(type(self).__name__, "input", input)
        size, lazy = self._input_size(input), self._lazy_tensors()
        shapes = {name: self._shape_of(name, size) for name in lazy}
        loaded = {
            name: x.clone()
            for name, x in (self._parameters | self._buffers).items()
            if x is not None and name not in lazy
        }
        setattr(self, self.size_name, size)
        for name, tensor in lazy.items():
            tensor.materialize(shapes[name])
        if lazy:
            self.reset_parameters()
            for name, values in loaded.items():  # from a state dict that lacked the others
                getattr(self, name).copy_(values)


class LazyLinear(_LazyLayer, Linear):
    cls_to_become, size_name = Linear, "in_features"

    def __init__(self, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None) -> None:
        super().__init__(out_features, bias, device, dtype)

    def _input_size(self, input: Tensor) -> int:
        return input.size(-1)

    def _shape_of(self, name: str, size: int) -> tuple[int, ...]:
        return (self.out_features, size) if name == "weight" else (self.out_features,)


class _LazyConv(_LazyLayer):
    size_name = "in_channels"

    def _input_size(self, input: Tensor) -> int:
        if input.ndim - self.rank not in (1, 2) or input.shape[-self.rank - 1] % self.groups:
            raise ShapeError(
                f"{type(self).__name__}: input must be [N, C] or [C] and then {self.rank} axes, with C divisible by "
                f"groups={self.groups}, got shape {tuple(input.shape)}"
            )
        return input.shape[-self.rank - 1]

    def _shape_of(self, name: str, size: int) -> tuple[int, ...]:
        first, second = (size, self.out_channels) if self.transposed else (self.out_channels, size)
        return (first, second // self.groups, *self.kernel_size) if name == "weight" else (self.out_channels,)


class _LazyPlainConv(_LazyConv):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: str | Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )


class _LazyConvTranspose(_LazyConv):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        window = (kernel_size, stride, padding, output_padding)
        super().__init__(out_channels, *window, groups, bias, dilation, padding_mode, device, dtype)


class LazyConv1d(_LazyPlainConv, Conv1d):
    cls_to_become = Conv1d


class LazyConv2d(_LazyPlainConv, Conv2d):
    cls_to_become = Conv2d


class LazyConv3d(_LazyPlainConv, Conv3d):
    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConvTranspose, ConvTranspose1d):
    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConvTranspose, ConvTranspose2d):
    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConvTranspose, ConvTranspose3d):
    cls_to_become = ConvTranspose3d


class _LazyNorm(_LazyLayer):
    """As in PyTorch, a lazy instance norm has a batch norm's defaults."""

    size_name = "num_features"
    may_lack_batch = False

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def _input_size(self, input: Tensor) -> int:
        self._check_input_dim(input)
        return input.shape[0 if self.may_lack_batch and input.ndim == self.input_ranks[0] else 1]

    def _shape_of(self, name: str, size: int) -> tuple[int, ...]:
        return (size,)


class LazyBatchNorm1d(_LazyNorm, BatchNorm1d):
    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyNorm, BatchNorm2d):
    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyNorm, BatchNorm3d):
    cls_to_become = BatchNorm3d


class LazyInstanceNorm1d(_LazyNorm, InstanceNorm1d):
    cls_to_become, may_lack_batch = InstanceNorm1d, True


class LazyInstanceNorm2d(_LazyNorm, InstanceNorm2d):
    cls_to_become, may_lack_batch = InstanceNorm2d, True


class LazyInstanceNorm3d(_LazyNorm, InstanceNorm3d):
    cls_to_become, may_lack_batch = InstanceNorm3d, True
