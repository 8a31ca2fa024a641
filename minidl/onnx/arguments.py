"""Reads `export`'s arguments: the example inputs, their names, and which axis is the batch."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from minidl.core.errors import type_name
from minidl.tensor import Tensor
from minidl.tracing.trees import flatten, unflatten

Axes = Mapping[int, Any]


def _signature(model: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(getattr(model, "forward", model))


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    flatten(tree, found)
    return found


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{number}" for number in range(count)]


class Example:
    """A call of the model."""

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None) -> None:
        args, signature = args if isinstance(args, tuple) else (args,), _signature(model)
        if kwargs is None and args and type(args[-1]) is dict and args[-1].keys() <= signature.parameters.keys():
            args, kwargs = args[:-1], args[-1]  # the older way to give keywords
        try:
            self._bound = signature.bind(*args, **kwargs or {})
        except TypeError as error:
            raise TypeError(f"onnx.export: args and kwargs don't fit the model's {signature}: {error}") from None
        self.model, self.arguments = model, dict(self._bound.arguments)
        self.tensors: list[Tensor] = []
        self._structure = flatten(self.arguments, self.tensors)
        if not self.tensors:
            given = ", ".join(map(type_name, self.arguments.values()))
            raise TypeError(f"onnx.export: args must hold an example tensor, got ({given})")

    def names(self) -> list[str]:
        return [name for stem, tree in self.arguments.items() for name in _numbered(stem, len(_tensors(tree)))]

    def call(self, tensors: list[Tensor]) -> Any:
        self._bound.arguments = unflatten(self._structure, iter(tensors))
        return self.model(*self._bound.args, **self._bound.kwargs)

    def outputs(self, tensors: list[Tensor]) -> list[Tensor]:
        result = self.call(tensors)
        if not (found := _tensors(dict(result) if isinstance(result, Mapping) else result)):
            raise TypeError(f"onnx.export: the model must return tensors, nested or not, got {type_name(result)}")
        return found


def chosen_names(label: str, given: Sequence[str] | None, defaults: list[str]) -> list[str]:
    given = given or []
    if isinstance(given, str) or len(given) > len(defaults) or not all(name and type(name) is str for name in given):
        raise ValueError(f"onnx.export: {label} must be a list of at most {len(defaults)} names, got {given!r}")
    return [*given, *defaults[len(given) :]]


def output_names(given: Sequence[str] | None, count: int, inputs: list[str]) -> list[str]:
    names = chosen_names("output_names", given, _numbered("output", count))
    if len({*inputs, *names}) < len(inputs) + count:
        raise ValueError(f"onnx.export: the inputs {inputs} and the outputs {names} need different names")
    return names


def axes_by_name(dynamic_axes: Mapping[str, Any], inputs: list[str], outputs: list[str]) -> list[Axes]:
    """Those of the inputs. The outputs' axes follow from them."""
    if unknown := [name for name in dynamic_axes if name not in (*inputs, *outputs)]:
        raise ValueError(
            f"onnx.export: dynamic_axes names {unknown}, but the inputs are {inputs} and the outputs {outputs}"
        )
    given = [dynamic_axes.get(name, {}) for name in inputs]
    return [axes if isinstance(axes, Mapping) else dict.fromkeys(axes, "") for axes in given]


def axes_by_structure(shapes: Any, tree: Any) -> Iterator[Axes]:
    """`dynamic_shapes` nests as the arguments do, and gives each tensor a dict or a list of its axes' names."""
    if shapes is None:
        yield from [{}] * len(_tensors(tree))
    elif isinstance(tree, Tensor) and isinstance(shapes, Mapping | list | tuple):
        pairs = shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes)
        yield {axis: name for axis, name in pairs if name is not None and not isinstance(name, int)}
    elif isinstance(tree, Mapping) and isinstance(shapes, Mapping) and shapes.keys() <= tree.keys():
        for key, item in tree.items():
            yield from axes_by_structure(shapes.get(key), item)
    elif isinstance(tree, Mapping | list | tuple) and isinstance(shapes, list | tuple) and len(shapes) == len(tree):
        for part, item in zip(shapes, tree.values() if isinstance(tree, Mapping) else tree, strict=True):
            yield from axes_by_structure(part, item)
    else:
        raise ValueError(
            f"onnx.export: dynamic_shapes must nest as the arguments do, as in ({{0: 'batch'}},), got {shapes!r}"
        )


def batch_axes(axes: list[Axes], tensors: list[Tensor], names: list[str]) -> tuple[list[set[int]], str]:
    """The variable axes of each input, and their one name."""
    for own, tensor, name in zip(axes, tensors, names, strict=True):
        if not all(type(axis) is int and -tensor.ndim <= axis < tensor.ndim for axis in own):
            raise ValueError(f"onnx.export: input {name!r} of shape {tuple(tensor.shape)} has no axes {list(own)}")
    labels = {str(getattr(label, "__name__", label)) for own in axes for label in own.values()} - {""}
    sizes = {tensor.shape[axis] for own, tensor in zip(axes, tensors, strict=True) for axis in own}
    if len(labels) > 1 or len(sizes) > 1 or any(len(own) > 1 and "" in own.values() for own in axes):
        given = {name: dict(own) for name, own in zip(names, axes, strict=True) if own}
        raise ValueError(
            f"onnx.export: only one size can be variable, such as the batch's, with one name and one value in the "
            f"example inputs; got {given} with sizes {sorted(sizes)}"
        )
    found = [{axis % tensor.ndim for axis in own} for own, tensor in zip(axes, tensors, strict=True)]
    return found, labels.pop() if labels else "batch"
