"""Replacing a module's tensor by a function of other tensors, computed whenever it is read."""

from typing import Any

from minidl.autograd import no_grad
from minidl.namespaces import missing_names
from minidl.nn.modules.container import ModuleDict, ModuleList
from minidl.nn.modules.module import Module
from minidl.nn.parameter import Parameter
from minidl.tensor import Tensor

__all__ = ["is_parametrized", "register_parametrization", "remove_parametrizations"]


def _inverted(parametrization: Module, value: Any) -> Any:
    with no_grad():
        return parametrization.right_inverse(value) if hasattr(parametrization, "right_inverse") else value


class ParametrizationList(ModuleList):
    """Holds the underlying tensors, as `original` or `original0`, `original1` and so on, and the functions on them."""

    def __init__(self, first: Module, tensor: Tensor) -> None:
        super().__init__([first])
        start = _inverted(first, tensor)
        if isinstance(start, Tensor):
            with no_grad():
                originals = {"original": tensor if start is tensor else tensor.copy_(start)}
        else:
            originals = {f"original{number}": part.detach().clone() for number, part in enumerate(start)}
        for name, part in originals.items():
            if isinstance(tensor, Parameter):
                self.register_parameter(name, tensor if part is tensor else Parameter(part, tensor.requires_grad))
            else:
                self.register_buffer(name, part)

    def originals(self) -> list[Tensor]:
        return [*self._parameters.values(), *self._buffers.values()]

    def forward(self) -> Tensor:
        first, *others = self
        value = first(*self.originals())
        for parametrization in others:
            value = parametrization(value)
        return value

    def right_inverse(self, value: Any) -> None:
        for parametrization in reversed(list(self)):
            if not hasattr(parametrization, "right_inverse"):
                raise RuntimeError(f"{type(parametrization).__name__} needs a right_inverse to be assigned through")
            value = _inverted(parametrization, value)
        with no_grad():
            for original, part in zip(self.originals(), [value] if isinstance(value, Tensor) else value, strict=True):
                original.copy_(part)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    parametrizations = module._modules.get("parametrizations", ())
    return len(parametrizations) > 0 if tensor_name is None else tensor_name in parametrizations


def _expose(module: Module, plain_class: type) -> None:
    """Gives the module a class of its own, with a property for each parametrized tensor."""

    def computed(name: str) -> property:
        return property(
            lambda owner: owner.parametrizations[name](),
            lambda owner, value: owner.parametrizations[name].right_inverse(value),
        )

    properties = {name: computed(name) for name in module.parametrizations}
    module.__class__ = type(f"Parametrized{plain_class.__name__}", (plain_class,), properties)


def register_parametrization(module: Module, tensor_name: str, parametrization: Module) -> Module:
    """From now on `module.<tensor_name>` is `parametrization` of what it was."""
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        module.parametrizations[tensor_name].append(parametrization)
        return module
    tensor = module._parameters.get(tensor_name, module._buffers.get(tensor_name))
    if tensor is None:
        raise ValueError(f"{type(module).__name__} has no parameter or buffer named {tensor_name!r}")
    chain = ParametrizationList(parametrization, tensor)
    plain_class = type(module).__mro__[is_parametrized(module)]
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    delattr(module, tensor_name)
    module.parametrizations[tensor_name] = chain
    _expose(module, plain_class)
    return module


def remove_parametrizations(module: Module, tensor_name: str, leave_parametrized: bool = True) -> Module:
    """Makes the tensor a plain one again: with its computed value, or else with the underlying one."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__} has no parametrization of {tensor_name!r}")
    tensor, *others = module.parametrizations[tensor_name].originals()
    if others and not leave_parametrized:
        raise ValueError(f"{tensor_name!r} is made from several tensors, so it needs leave_parametrized=True")
    if leave_parametrized:
        with no_grad():
            value = getattr(module, tensor_name)
            if not others:
                tensor.copy_(value)
            else:
                tensor = Parameter(value, tensor.requires_grad) if isinstance(tensor, Parameter) else value
    plain_class = type(module).__mro__[1]
    del module.parametrizations[tensor_name]
    if is_parametrized(module):
        _expose(module, plain_class)
    else:
        del module.parametrizations
        module.__class__ = plain_class
    if isinstance(tensor, Parameter):
        module.register_parameter(tensor_name, tensor)
    else:
        module.register_buffer(tensor_name, tensor)
    return module


__getattr__ = missing_names(globals())
