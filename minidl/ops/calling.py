"""The calling conventions that PyTorch's functions share: checks, `out=`, other spellings, and in-place forms."""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from types import NoneType, UnionType
from typing import Any, TypeVar, cast

import numpy as np

from minidl.autograd.modes import modes
from minidl.core.dtypes import KIND_ORDER
from minidl.core.errors import DTypeError, ShapeError, type_name
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import from_host

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_OPERAND_TYPES = (Tensor, float, int, np.number, np.bool_)
_ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}
# Older scripts put the factors first: `x.add_(0.1, y)` is `x.add_(y, alpha=0.1)`.
_LEADING_FACTORS = {
    **dict.fromkeys(["add", "sub"], ("alpha",)),
    **dict.fromkeys(["addcdiv", "addcmul"], ("value",)),
    **dict.fromkeys(["addmm", "addmv", "baddbmm"], ("beta", "alpha")),
}


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    code = inspect.unwrap(function).__code__  # `inspect.signature` of every function would slow the import
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _tensor_kinds(annotation: object) -> tuple[type, ...]:
    """The types that `Tensor` or `Tensor | None` allows, be it the declared Tensor or the class. Else none."""
    kinds = annotation.__args__ if isinstance(annotation, UnionType) else (annotation,)
    is_tensor = isinstance(kinds[0], type) and issubclass(kinds[0], Tensor)
    return kinds if is_tensor and kinds[1:] in ((), (NoneType,)) else ()


def _tensor_check(function: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], None]:
    """Makes the check of a call's arguments against the annotations `Tensor` and `Tensor | None`."""
    positional = inspect.unwrap(function).__code__.co_argcount  # the other parameters come by keyword alone
    wanted: list[Any] = [
        (at if at < positional else math.inf, name, kinds)
        for at, name in enumerate(_parameters(function))
        if (kinds := _tensor_kinds(function.__annotations__.get(name)))
    ]

    def check(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for at, name, kinds in wanted:
            if at < len(args):
                if not isinstance(args[at], kinds):
                    require_tensor(function.__name__, name, args[at])
            elif name in kwargs and not isinstance(kwargs[name], kinds):
                require_tensor(function.__name__, name, kwargs[name])

    return check


def checks_tensors(function: Function) -> Function:
    """Refuses, by name, anything but a tensor for an argument that is annotated as one."""
    check = _tensor_check(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        check(args, kwargs)
        return function(*args, **kwargs)

    return cast(Function, call)


def operation(function: Callable[..., Result]) -> Callable[..., Result]:
    """Makes a public function: it checks its tensors, and takes `out=`, keyword aliases and leading factors."""
    check, parameters = _tensor_check(function), _parameters(function)
    special = frozenset({"out", *_ALIASES}).difference(parameters)
    factors = _LEADING_FACTORS.get(function.__name__)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if factors and len(args) == len(parameters) and not isinstance(args[-1], int | float):
            rest = 1 + len(factors)
            return call(args[0], *args[rest:], **dict(zip(factors, args[1:rest], strict=True)), **kwargs)
        check(args, kwargs)
        if not kwargs or special.isdisjoint(kwargs):
            return function(*args, **kwargs)
        out = kwargs.pop("out", None)
        for alias in special.intersection(kwargs):
            if _ALIASES[alias] in kwargs:
                raise TypeError(f"{function.__name__}: got both {alias} and {_ALIASES[alias]}, which mean the same")
            kwargs[_ALIASES[alias]] = kwargs.pop(alias)
        if out is None:
            return function(*args, **kwargs)
        if isinstance(out, Tensor):
            inherited = {"dtype": out.dtype, "device": out._backend}
            kwargs = {key: value for key, value in inherited.items() if key in parameters} | kwargs
        return _deliver(function.__name__, function(*args, **kwargs), out)

    return call


def require_tensor(name: str, label: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: argument '{label}' must be a Tensor, got {type_name(value)}")


def _deliver(name: str, result: Any, out: Any) -> Any:
    if isinstance(result, tuple):
        if not isinstance(out, tuple | list) or len(out) != len(result):
            raise TypeError(f"{name}: out must be a tuple of {len(result)} tensors, got {type(out).__name__}")
        parts = [_deliver(name, part, target) for part, target in zip(result, out, strict=True)]
        return getattr(result, "_make", tuple)(parts)
    require_tensor(name, "out", out)
    if modes.grad_enabled and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{name}: out= does not support automatic differentiation, but an argument requires grad")
    if out.shape != result.shape and out._backend is result._backend:
        out.data = _converted(name, result, out)._lazy_copy(result._strides_of_copy())
        return out
    return write_result(name, out, result)


def _converted(name: str, result: Tensor, target: Tensor) -> Tensor:
    if result.dtype is target.dtype:
        return result
    if KIND_ORDER[result.dtype.kind] > KIND_ORDER[target.dtype.kind]:
        raise DTypeError(
            f"{name}: result type {result.dtype.name} can't be cast to the desired output type {target.dtype.name}"
        )
    return result._cast(target.dtype)


def write_result(name: str, target: Tensor, result: Tensor) -> Tensor:
    """Stores an operation's result in `target`, which keeps its shape and its kind of dtype."""
    if result._spec.shape != target._spec.shape:
        raise ShapeError(
            f"{name}: the output of shape {tuple(target.shape)} doesn't match the result's {tuple(result.shape)}"
        )
    target._assign(_converted(name, result, target))
    return target


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes `function_` from `function`."""
    name = f"{function.__name__}_"

    def call(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return write_result(name, input, function(input, *args, **kwargs))

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"`{function.__name__}`, in place."
    return call


def in_place_view(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a method such as `unsqueeze_`, which turns the tensor itself into the view."""

    def call(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return input._become(lambda source: function(source, *args, **kwargs))

    call.__name__ = call.__qualname__ = f"{function.__name__}_"
    return call


def binary_operator(
    function: Callable[..., Tensor], reflected: bool = False, takes_numbers: bool = True
) -> Callable[[Any, Any], Tensor]:
    """Makes a special method such as `__add__`. It takes arrays too, and leaves other types to Python."""
    function, accepted = inspect.unwrap(function), _OPERAND_TYPES if takes_numbers else Tensor

    def call(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, accepted):
            if not isinstance(other, np.ndarray):
                return NotImplemented
            other = from_host(other, self._backend)
        return function(other, self) if reflected else function(self, other)

    return call
