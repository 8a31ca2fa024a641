"""Traces a model on stand-ins, which have shapes and no values, so that a batch of any size costs the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minidl.autograd.modes import ModeChange
from minidl.core.backend import Backend, Interpreter
from minidl.core.dtypes import DType, Number
from minidl.core.primitives import Attention, Check, Pointwise, Primitive, RandomBits, Resample
from minidl.core.program import Program, Value, make_node
from minidl.core.registry import EMBEDDED, current_backend, get_backend
from minidl.core.spec import Spec
from minidl.tensor import Tensor
from minidl.tensor.storage import Storage
from minidl.tracing.errors import Line, user_line, with_line
from minidl.tracing.programs import live_nodes
from minidl.tracing.tracer import Tracer


class OnnxExporterError(RuntimeError):
    """A model that `export` cannot write."""


def refusal(message: str, line: Line | None = None) -> OnnxExporterError:
    return OnnxExporterError(f"onnx.export: {message if line is None else with_line(message, line)}")


class Step(NamedTuple):
    primitive: Primitive
    operands: tuple[Any, ...]  # names, or numbers
    results: tuple[str, ...]
    specs: tuple[Spec, ...]


@dataclass
class Trace:
    """A program whose values are named by their place, so that two traces can be compared."""

    inputs: dict[str, Spec]
    constants: dict[str, Storage]
    steps: list[Step]
    lines: list[Line]  # the user's, of each step
    outputs: list[str]


def host_values(storage: Storage) -> np.ndarray:
    return storage.backend.to_host(storage.buffer)


def _copies(primitive: Primitive, operands: Sequence[Any]) -> bool:
    return any(isinstance(each, Value) and primitive == Pointwise("cast", each.spec.dtype) for each in operands)


class _StandIn(Storage):
    """Its values are computed if they are asked for, unless they depend on the model's input."""

    def __init__(self, backend: Backend, value: Value, tracer: "ModelTracer") -> None:
        self.backend, self.spec, self.value, self.tracer = backend, tracer.shown(value.spec), value, tracer

    def __getattr__(self, name: str) -> Any:
        if name != "buffer":
            raise AttributeError(name)
        self.buffer = self.backend.from_host(self.tracer.evaluate(self.value, "a use of a tensor that the model kept"))
        return self.buffer


class ModelTracer(Tracer):
    def __init__(self, most_nodes: float = float("inf")) -> None:
        super().__init__()
        self._most_nodes = most_nodes
        self._captured: dict[Storage, Value] = {}
        self._inputs: list[Value] = []
        self._lines: dict[Value, Line] = {}

    def shown(self, spec: Spec) -> Spec:
        """What the model sees of a spec."""
        return spec

    def trace(self, call: Callable[..., list[Tensor]], examples: Sequence[Tensor], specs: Sequence[Spec]) -> Trace:
        self._inputs = list(map(Value, specs))
        pairs = zip(examples, self._inputs, strict=True)
        stand_ins = [_StandIn(example._backend, value, self).tensor() for example, value in pairs]
        with ModeChange(tracer=self, grad_enabled=False):
            outputs = list(map(self.read, call(stand_ins)))
        nodes = live_nodes(self.nodes, outputs)
        storages = {value: storage for storage, value in self._captured.items()}
        names = {value: f"input{at}" for at, value in enumerate(self._inputs)}
        constants: dict[str, Storage] = {}

        def name(value: Any) -> Any:
            if isinstance(value, Value) and value not in names:
                names[value] = f"value{len(names)}"
                if value in storages:
                    constants[names[value]] = storages[value]
            return names.get(value, value)

        steps = [
            Step(primitive, tuple(map(name, operands)), tuple(map(name, results)), tuple(each.spec for each in results))
            for primitive, operands, results in nodes
        ]
        inputs = {names[value]: value.spec for value in self._inputs}
        return Trace(inputs, constants, steps, [self._lines[node.results[0]] for node in nodes], [*map(name, outputs)])

    def evaluate(self, value: Value, what: str) -> np.ndarray:
        nodes = live_nodes(self.nodes, [value])
        used = {value, *(operand for node in nodes for operand in node.operands)}
        if not used.isdisjoint(self._inputs):
            raise refusal(f"{what} needs values that depend on the input, and a graph has none yet", user_line())
        given = {value: storage for storage, value in self._captured.items() if value in used}
        program = Program(tuple(given), nodes, (value,))
        return Interpreter(get_backend(EMBEDDED), program)(*map(host_values, given.values()))[0]

    def run(self, primitive: Primitive, *operands: Any) -> tuple[Value, ...]:
        """Shares no results, since which of them are equal may depend on the batch size."""
        if isinstance(primitive, Check) or _copies(primitive, operands):
            return operands[:1]
        if isinstance(primitive, Attention | Resample):
            return tuple(primitive.compose(self.run, [operand.spec for operand in operands], operands))
        if isinstance(primitive, RandomBits):
            raise refusal("the model draws random numbers; pass the noise as an input", user_line())
        if len(self.nodes) > self._most_nodes:
            raise refusal("the number of operations grows with the batch", user_line())
        self.nodes.append(node := make_node(primitive, *operands))
        self._lines[node.results[0]] = user_line()
        return node.results

    def use_backend(self, backend: Backend) -> None:
        self.backend = backend

    def new_storage(self, value: Value) -> Storage:
        return _StandIn(self.backend or current_backend(), value, self)

    def _owns(self, storage: Storage) -> bool:
        return isinstance(storage, _StandIn) and storage.tracer is self

    def read_storage(self, storage: Any) -> Value:
        self.use_backend(storage.backend)
        if self._owns(storage):
            return storage.value
        if storage not in self._captured:
            self._captured[storage] = Value(storage.spec)
        return self._captured[storage]

    def read(self, tensor: Any) -> Value:
        value = self.read_storage(tensor._storage)
        return value if tensor._view is None else tensor._view.read(self.run, value)

    def write(self, tensor: Any, value: Value) -> None:
        self.before_change(tensor)
        storage = tensor._storage
        storage.value = self._after_write(tensor, value)
        vars(storage).pop("buffer", None)
        storage.changes += 1

    def constant(self, storage: Storage) -> Storage:
        return self.lend(Storage(storage.backend, storage.spec, storage.copied_buffer()))

    def low_precision(self, weight: Tensor, dtype: DType) -> Storage:
        return self.new_storage(self.run(Pointwise("cast", dtype), self.read(weight))[0])

    def scalar(self, getter: Callable[[], Number], backend: Backend, dtype: DType, settings: Any) -> Storage:
        return self.constant(Storage(backend, Spec((), dtype), backend.from_host(np.array(getter(), dtype.numpy))))

    def cut(self, what: str, storage: Any = None) -> None:
        if storage is not None and self._owns(storage):
            storage.buffer = storage.backend.from_host(self.evaluate(storage.value, what))

    def before_change(self, tensor: Tensor) -> None:
        if not self._owns(tensor._storage):
            raise refusal("the model changes one of its own tensors, and a graph has no state", user_line())

    def before_rebase(self, root: Tensor) -> None:
        self.before_change(root)

    def note_grad(self, tensor: Tensor, *, read: bool) -> NoReturn:
        raise refusal("the model uses a tensor's grad, and only a forward pass is exported", user_line())

    def note_view(self, source: Tensor, view: Tensor) -> None:
        view._spec = self.shown(view._spec)
