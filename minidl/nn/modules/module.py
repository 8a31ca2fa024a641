"""The base class of every layer and model."""

import textwrap
from collections.abc import Callable
from typing import Any, Self

from minidl import ops
from minidl.autograd import no_grad
from minidl.autograd.modes import modes
from minidl.core import dtypes
from minidl.nn.modules.hooks import HookedModule, forward_with_hooks
from minidl.nn.modules.state import StatefulModule
from minidl.nn.parameter import Parameter, is_lazy
from minidl.tensor import Tensor
from minidl.tensor.gradients import clear_gradients
from minidl.tracing import compile


class _Conversion:
    """A function on tensors, which gives modules that share a buffer the same result."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        return self._function(tensor)

    def buffer(self, buffer: Tensor) -> Tensor:
        if id(buffer) not in self._buffers:
            self._buffers[id(buffer)] = buffer, self._function(buffer)
        return self._buffers[id(buffer)][1]


def _call(module: "Module", /, *args: Any, **kwargs: Any) -> Any:
    return forward_with_hooks(module, args, kwargs) if module._call_hooks else module.forward(*args, **kwargs)


class Module(HookedModule, StatefulModule):
    """A callable with parameters. Subclasses assign parameters and modules in `__init__`, and define `forward`."""

    training: bool
    _compiled_call: Callable[..., Any] | None = None

    def __init__(self) -> None:
        super().__init__()
        self.__dict__.update(training=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.tracer is not None and self._modules:
            return modes.tracer.call_module(_call, self, args, kwargs)
        if self._compiled_call is not None and modes.tracer is None:
            return self._compiled_call(self, *args, **kwargs)
        if self._call_hooks:
            return forward_with_hooks(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def compile(self, **options: Any) -> None:
        """Compiles this module's calls in place. The options are those of `minidl.compile`."""
        self._compiled_call = compile(_call, **options)

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Converts each tensor in place, so that optimizers and tied weights keep pointing at the right one.

        Subclasses extend it to move tensors that are not registered, so it is called on every child.
        """
        convert = fn if isinstance(fn, _Conversion) else _Conversion(fn)
        for child in self.children() if recurse else ():
            child._apply(convert)
        with no_grad():
            for parameter in self.parameters(recurse=False):
                converted, gradient = convert(parameter), parameter.grad
                if converted is not parameter:
                    parameter.grad = None
                    parameter.data = converted
                    parameter.grad = None if gradient is None else convert(gradient)
            for name, buffer in self._buffers.items():
                if is_lazy(buffer):
                    buffer.data = convert(buffer)
                elif buffer is not None:
                    setattr(self, name, convert.buffer(buffer))
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves the module to a backend, or casts its float tensors. Takes the arguments of `Tensor.to`."""
        for given in (*args, *kwargs.values()):
            dtype = given.dtype if isinstance(given, Tensor) else given
            if isinstance(dtype, dtypes.DType) and not dtype.is_floating_point:
                raise TypeError(f"Module.to: dtype must be a float type, got {dtype}")

        def convert(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point():
                return tensor.to(*args, **kwargs)
            return tensor.to(ops.empty(0, device=tensor.device).to(*args, **kwargs).device)

        return self._apply(convert)

    def cuda(self, device: Any = None) -> Self:
        return self._apply(lambda tensor: tensor.cuda(device))

    def cpu(self) -> Self:
        return self.to("cpu")

    def type(self, dst_type: Any) -> Self:
        return self._apply(lambda tensor: tensor.type(dst_type))

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = [*self.extra_repr().splitlines(), *(f"({name}): {child!r}" for name, child in self._modules.items())]
        body = "\n".join(lines)
        if self._modules or len(lines) > 1:
            body = f"\n{textwrap.indent(body, '  ')}\n"
        return f"{type(self).__name__}({body})"


class Layer(Module):
    """A module that keeps its constructor's arguments as attributes, and shows them in its `repr`."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.__dict__.update(settings, _settings=tuple(settings))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._settings)

    def _add_parameter(self, name: str, shape: tuple[int, ...] | None, device: Any, dtype: Any) -> None:
        """Registers a parameter for `reset_parameters` to fill, or None in its place if there is no shape."""
        parameter = None if shape is None else Parameter(ops.empty(shape, device=device, dtype=dtype))
        self.register_parameter(name, parameter)


class FunctionLayer(Layer):
    """A layer that calls one function of `nn.functional`, with its settings as keyword arguments."""

    function: Callable[..., Any]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if function is not None:
            cls.function = staticmethod(function)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for name in self._settings:
            if name in kwargs:
                raise TypeError(
                    f"{type(self).__name__}: {name} is a setting of the layer, so give it to the constructor"
                )
            kwargs[name] = getattr(self, name)
        return self.function(*args, **kwargs)
