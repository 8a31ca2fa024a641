"""`convert` gives each convolution layer a subclass of its own class, so the layer stays the object that it was."""

from functools import cache, wraps
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from minidl_torch.conversion.functional import OurConvolutions, conv
from minidl_torch.internals import ConvNd

Model = TypeVar("Model", bound=nn.Module)

_PLAIN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Converted:
    """A base of every converted layer."""

    unconverted: type[ConvNd]

    def __reduce_ex__(self: Any, protocol: object) -> tuple[Any, ...]:
        return blank_layer, (self.unconverted,), self.__getstate__()

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("TorchScript cannot call minidl's kernels; script a model that was not converted")


def blank_layer(unconverted: Any) -> ConvNd:
    """Pickles name this function, since they cannot name a converted class. So it must stay where it is."""
    converted = _converted_class(unconverted)
    return converted.__new__(converted)


def _conv_forward(self: ConvNd, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding: Any = self.padding
    if self.padding_mode != "zeros":
        input, padding = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
    return conv(len(self.kernel_size), input, weight, bias, self.stride, padding, self.dilation, self.groups)


@cache
def _converted_class(unconverted: Any) -> Any:
    @wraps(unconverted.forward)
    def forward(self: ConvNd, *args: Any, **kwargs: Any) -> Any:
        with OurConvolutions():
            return unconverted.forward(self, *args, **kwargs)

    # PyTorch's own forward is known to go through `_conv_forward`. Any other runs as it is written, under a mode.
    methods = (unconverted.forward, unconverted._conv_forward)
    is_plain = any(methods == (plain.forward, plain._conv_forward) for plain in _PLAIN_LAYERS)
    members = {"_conv_forward": _conv_forward} if is_plain else {"forward": forward}
    if after_first_call := getattr(unconverted, "cls_to_become", None):  # of a lazy layer
        members["cls_to_become"] = _converted_class(after_first_call)
    return type(unconverted.__name__, (Converted, unconverted), {**members, "unconverted": unconverted})


def convert(model: Model) -> Model:
    """Makes the model's convolution layers use minidl's kernels, in place, and returns the model.

    The layers keep their parameters, state-dict keys and hooks, and a subclass keeps its own `forward`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert: model must be a torch.nn.Module, got {type(model).__name__}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("convert: the model has TorchScript modules, whose code cannot be changed; pass an eager model")
    for layer in model.modules():
        if not isinstance(layer, ConvNd) or isinstance(layer, Converted):
            continue
        own: Any = type(layer)
        if parametrize.is_parametrized(layer):
            # PyTorch has made a class for this layer and its copies, and goes back to that class's base in the end.
            layer.__class__ = type(own.__name__, (_converted_class(own.__bases__[0]),), dict(vars(own)))
        else:
            layer.__class__ = _converted_class(own)
    return model
