"""Runs ATen nodes on minidl tensors that have shapes and no values, and collects the primitives that they apply."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch
from torch.fx import Node

from minidl.autograd.modes import ModeChange
from minidl.core import dtypes
from minidl.core.backend import Backend
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import Permute, Primitive, Reshape
from minidl.core.program import Value
from minidl.core.spec import Spec
from minidl.ops.generator import Generator, generator_on
from minidl.tensor import Tensor
from minidl.tracing.composites.tracer import CompositeTracer
from minidl_torch.aten import operators  # noqa: F401 - fills the table
from minidl_torch.aten.fakes import DTYPES, Symbols
from minidl_torch.aten.table import RULES, Precisions, Unsupported

SEED = Spec((2,), dtypes.int64)

# Layout is the backend's affair, and all of a supported node's tensors are on one device.
_PLACEMENT = frozenset({"device", "layout", "memory_format", "non_blocking", "pin_memory"})


class _HostTables(Backend):
    """The backend of traced tensors. It runs nothing, and its only buffers are tables that were built on the host."""

    runs_checks = runs_resampling = True

    def __init__(self, device_type: str) -> None:
        self.name, self.device_type = f"traced-{device_type}", device_type

    def from_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise Unsupported("it needs a tensor's values on the host")

    to_host = run = write = _refuse


_backend = cache(_HostTables)


class NodeTracer(CompositeTracer):
    """It is the `Call` that rules are given."""

    backend: Backend

    def __init__(self, device_type: str, precisions: Precisions, symbols: Symbols) -> None:
        super().__init__([])
        self.backend, self.precisions, self.symbols = _backend(device_type), precisions, symbols
        self.promised: Any = None
        self.seed = Value(SEED)
        self._generator: Generator | None = None
        self._views: dict[Value, tuple[Primitive, Value]] = {}

    def active(self) -> AbstractContextManager[None]:
        return ModeChange(tracer=self, grad_enabled=False, autocast=())

    def tensor(self, value: Value) -> Tensor:
        return self.new_storage(value).tensor()

    def cut(self, what: str, storage: Any = None) -> NoReturn:
        raise Unsupported("it needs a tensor's values on the host")

    def dtype(self, result: int = 0) -> DType:
        return DTYPES[(self.promised[result] if isinstance(self.promised, list | tuple) else self.promised).dtype]

    def generator(self) -> Generator:
        self._generator = self._generator or generator_on(self.tensor(self.seed))
        return self._generator

    def run(self, primitive: Primitive, *operands: Value | Number) -> tuple[Value, ...]:
        """Joins successive views of one kind. ATen transposes a weight's gradient there and back."""
        if not isinstance(primitive, Permute | Reshape):
            return super().run(primitive, *operands)
        source: Any = operands[0]
        earlier, origin = self._views.get(source, (None, None))
        if isinstance(earlier, Permute) and isinstance(primitive, Permute):
            primitive, source = Permute(tuple([earlier.order[axis] for axis in primitive.order])), origin
        elif isinstance(earlier, Reshape) and isinstance(primitive, Reshape):
            source = origin
        if isinstance(primitive, Permute) and list(primitive.order) == sorted(primitive.order):
            return (source,)
        (result,) = super().run(primitive, source)
        if result is not source:
            self._views[result] = primitive, source
        return (result,)

    def run_node(self, node: Node, lookup: Callable[[Node], Any]) -> Any:
        """The node's results, with a `Value` for each tensor. `lookup` gives those of earlier nodes."""
        if node.target is operator.getitem:
            source: Any = node.args[0]
            return lookup(source)[node.args[1]]
        args = self._argument(node.args, lookup)
        kwargs = {name: self._argument(given, lookup) for name, given in node.kwargs.items() if name not in _PLACEMENT}
        self.promised = node.meta["val"]
        return self._checked(RULES[node.target](self, *args, **kwargs), self.promised)

    def _argument(self, given: Any, lookup: Callable[[Node], Any]) -> Any:
        if isinstance(given, Node):
            found = lookup(given)
            return self.tensor(found) if isinstance(found, Value) else found
        if isinstance(given, list | tuple):
            return tuple([self._argument(item, lookup) for item in given])
        return DTYPES[given] if isinstance(given, torch.dtype) else given

    def _checked(self, result: Any, promised: Any) -> Any:
        if isinstance(promised, list | tuple):
            return [self._checked(*pair) for pair in zip(result, promised, strict=True)]
        if not isinstance(result, Tensor):
            return result
        if promised is None:
            return None
        value = self.read(result)
        shape, dtype = value.spec
        if dtype is not DTYPES[promised.dtype] or not self.symbols.matches(promised.shape, shape):
            raise Unsupported(
                f"minidl's result would be {dtype.name} {shape}, and PyTorch's is "
                f"{DTYPES[promised.dtype].name} {tuple(promised.shape)}"
            )
        return value
