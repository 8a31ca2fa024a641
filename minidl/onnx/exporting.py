"""`export`: trace the model, generalize the trace over batch sizes, translate it, and write it."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from importlib.util import find_spec
from typing import IO, Any

from minidl.autograd.modes import modes, no_grad
from minidl.core.errors import type_name
from minidl.core.spec import Spec
from minidl.nn import Module
from minidl.nn.parameter import is_lazy
from minidl.onnx import arguments
from minidl.onnx.batches import for_every_batch
from minidl.onnx.trace import ModelTracer, Trace, refusal
from minidl.onnx.translation import translate

DEFAULT_OPSET = 18

File = str | os.PathLike[str] | IO[bytes]


class TrainingMode(Enum):
    EVAL = 0
    PRESERVE = 1
    TRAINING = 2


class ONNXProgram:
    """An exported model. `model_proto` is the `onnx` package's form of it."""

    def __init__(self, model_proto: Any, weight_bytes: int) -> None:
        self.model_proto, self._weight_bytes = model_proto, weight_bytes

    def save(self, destination: File) -> None:
        from minidl.onnx.protos import save

        _check_file(destination)
        save(self.model_proto, self._weight_bytes, destination)


def is_in_onnx_export() -> bool:
    return isinstance(modes.tracer, ModelTracer)


def _check_file(f: object) -> None:
    if not isinstance(f, str | os.PathLike) and (not hasattr(f, "write") or isinstance(f, io.TextIOBase)):
        raise TypeError(f"onnx.export: f must be a path or a binary stream, got a {type_name(f)}")


@contextmanager
def _restored(model: object, training: TrainingMode) -> Iterator[None]:
    """Sets the model's mode, and afterwards takes back whatever its modules assigned to themselves."""
    modules = list(model.modules()) if isinstance(model, Module) else []
    saved = [(own, dict(own)) for module in modules for own in (vars(module), module._parameters, module._buffers)]
    try:
        if isinstance(model, Module) and training is not TrainingMode.PRESERVE:
            model.train(training is TrainingMode.TRAINING)
        yield
    finally:
        for own, before in saved:
            own.clear()
            own.update(before)


def export(
    model: Callable[..., Any],
    args: Any = (),
    f: File | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    dynamic_shapes: Any = None,
    training: TrainingMode = TrainingMode.EVAL,
    keep_initializers_as_inputs: bool | None = False,
    export_params: bool = True,
    do_constant_folding: bool = True,
    optimize: bool = True,
    external_data: bool = True,
    dynamo: bool = True,
    verbose: bool | None = None,
) -> ONNXProgram:
    """The model's forward pass on the example `args` as an ONNX model, which is also written to `f`.

    One size may be variable, by `dynamic_axes` or `dynamic_shapes`. The last five arguments are PyTorch's hints, which
    change no output.
    """
    if find_spec("onnx") is None:
        raise ModuleNotFoundError("onnx.export needs the onnx package: pip install 'minidl[onnx]'", name="onnx")
    from minidl.onnx.protos import OPSETS, model_of

    opset = DEFAULT_OPSET if opset_version is None else opset_version
    if opset not in OPSETS:
        raise ValueError(f"onnx.export: opset_version must be from {OPSETS[0]} to {OPSETS[-1]}, got {opset!r}")
    if not callable(model):
        raise TypeError(f"onnx.export: model must be a module or a function, got a {type_name(model)}")
    if not isinstance(training, TrainingMode):
        raise TypeError(f"onnx.export: training must be a TrainingMode, got {training!r}")
    members = [*model.named_buffers(), *model.named_parameters()] if isinstance(model, Module) else []
    if lazy := [name for name, tensor in members if is_lazy(tensor)]:
        raise refusal(f"{lazy[0]} belongs to a lazy layer, and has no values yet; run the model on a batch first")
    if not export_params:
        raise NotImplementedError("onnx.export: minidl always writes the weights, so export_params must be True")
    if f is not None:
        _check_file(f)
    example = arguments.Example(model, args, kwargs)
    inputs = arguments.chosen_names("input_names", input_names, example.names())

    def traced(tracer: ModelTracer, specs: list[Spec]) -> Trace:
        with _restored(model, training):
            return tracer.trace(example.outputs, example.tensors, specs)

    trace = traced(ModelTracer(), [tensor._spec for tensor in example.tensors])
    outputs = arguments.output_names(output_names, len(trace.outputs), inputs)
    if dynamic_shapes is None:
        named = arguments.axes_by_name(dynamic_axes or {}, inputs, outputs)
    else:
        named = list(arguments.axes_by_structure(dynamic_shapes, example.arguments))
    axes, batch_name = arguments.batch_axes(named, example.tensors, inputs)
    pairs = list(zip(example.tensors, axes, strict=True))

    def trace_at(tracer: ModelTracer, batch: int) -> Trace:
        shapes = [[batch if at in own else size for at, size in enumerate(tensor.shape)] for tensor, own in pairs]
        return traced(tracer, [Spec(tuple(shape), x.dtype) for shape, x in zip(shapes, example.tensors, strict=True)])

    if sizes := [tensor.shape[axis] for tensor, own in pairs for axis in own]:
        trace = for_every_batch(trace_at, trace, sizes[0])
    graph = translate(trace, opset, inputs, outputs, {tensor._storage: name for name, tensor in members})
    weight_bytes = sum(values.nbytes for values in graph.initializers.values())
    program = ONNXProgram(model_of(graph, batch_name, bool(keep_initializers_as_inputs)), weight_bytes)
    if f is not None:
        program.save(f)
    return program


def export_and_run(model: Callable[..., Any], args: Any, f: File, **options: Any) -> Any:
    """Exports the model, and returns its output for the example."""
    export(model, args, f, **options)
    example = arguments.Example(model, args, options.get("kwargs"))
    with _restored(model, options.get("training", TrainingMode.EVAL)), no_grad():
        return example.call(example.tensors)
