"""The older forms of weight and spectral normalization: a hook recomputes the weight before each forward."""

from dataclasses import dataclass
from typing import Any, ClassVar

from minidl.autograd import no_grad
from minidl.nn.modules.module import Module
from minidl.nn.parameter import Parameter
from minidl.nn.utils import parametrizations as formulas
from minidl.tensor import Tensor


@dataclass
class _Recompute:
    name: str
    dim: Any
    suffixes: ClassVar[tuple[str, ...]]

    def weight(self, module: Module, improve: bool = True) -> Tensor:
        raise NotImplementedError

    def parts(self, module: Module) -> list[Tensor]:
        return [getattr(module, self.name + suffix) for suffix in self.suffixes]

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.weight(module))

    def install(self, module: Module, *parts: Tensor) -> None:
        delattr(module, self.name)
        for suffix, part in zip(self.suffixes, parts, strict=True):
            register: Any = module.register_parameter if isinstance(part, Parameter) else module.register_buffer
            register(self.name + suffix, part)
        module.register_forward_pre_hook(self)

    @classmethod
    def remove(cls, module: Module, name: str) -> Module:
        for key, (_, hook, _) in module._call_hooks.items():
            if isinstance(hook, cls) and hook.name == name:
                del module._call_hooks[key]
                setattr(module, name, Parameter(hook.weight(module, improve=False)))
                for suffix in hook.suffixes:
                    delattr(module, name + suffix)
                return module
        raise ValueError(f"{type(module).__name__} has no such normalization of {name!r} to remove")


class _WeightNorm(_Recompute):
    suffixes = ("_g", "_v")

    def weight(self, module: Module, improve: bool = True) -> Tensor:
        magnitude, direction = self.parts(module)
        return formulas.with_lengths(magnitude, direction, self.dim)


@dataclass
class _SpectralNorm(_Recompute):
    iterations: int
    eps: float
    suffixes = ("_orig", "_u", "_v")

    def weight(self, module: Module, improve: bool = True) -> Tensor:
        weight, left, right = self.parts(module)
        if improve and module.training:
            with no_grad():
                transposed = formulas.as_matrix(weight, self.dim).t()  # this form moves `right` first
                formulas.power_iteration(transposed, right, left, self.iterations, self.eps)
        return formulas.over_singular_value(weight, self.dim, left, right)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """Replaces the weight by its length, `<name>_g`, and its direction, `<name>_v`."""
    weight = module.get_parameter(name).detach()
    hook = _WeightNorm(name, dim)
    hook.install(module, Parameter(formulas.lengths(weight, dim)), Parameter(weight))
    with no_grad():
        hook(module, ())
    return module


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Module:
    """Replaces the weight by `<name>_orig` over its largest singular value."""
    formulas.require_iterations(n_power_iterations)
    weight, dim = module.get_parameter(name), formulas.output_axis(module, dim)
    vectors = [formulas.random_direction(size, weight, eps) for size in formulas.as_matrix(weight, dim).shape]
    _SpectralNorm(name, dim, n_power_iterations, eps).install(module, weight, *vectors)
    setattr(module, name, weight.data)  # until the first forward, so that initializing `module.weight` takes effect
    return module


def remove_weight_norm(module: Module, name: str = "weight") -> Module:
    return _WeightNorm.remove(module, name)


def remove_spectral_norm(module: Module, name: str = "weight") -> Module:
    return _SpectralNorm.remove(module, name)
