"""All use of the `onnx` package: a graph as a model, and a model as files."""

import os
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from minidl.core.dtypes import DType, from_numpy
from minidl.onnx.formulas import BATCH, Formula
from minidl.onnx.graph import Array, Graph
from minidl.onnx.trace import refusal
from minidl.serialization.files import write_atomically, write_whole

OPSETS = range(11, onnx.defs.onnx_opset_version() + 1)
MAX_INLINE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph


def _attribute(value: Any) -> Any:
    return helper.np_dtype_to_tensor_dtype(value.numpy) if isinstance(value, DType) else value


def _declared(array: Array, batch_name: str) -> onnx.ValueInfoProto:
    shape = [batch_name if size == BATCH else None if isinstance(size, Formula) else size for size in array.shape]
    return helper.make_tensor_value_info(array.name, _attribute(array.dtype), shape)


def model_of(graph: Graph, batch_name: str, initializers_as_inputs: bool) -> onnx.ModelProto:
    nodes = [
        helper.make_node(operator, inputs, outputs, outputs[0], **{key: _attribute(at) for key, at in options.items()})
        for operator, inputs, outputs, options in graph.nodes
    ]
    weights = [Array(name, values.shape, from_numpy(values.dtype)) for name, values in graph.initializers.items()]
    inputs, outputs = (
        [_declared(each, batch_name) for each in side] for side in ([*graph.inputs, *weights], graph.outputs)
    )
    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "main_graph", inputs, outputs),
        opset_imports=[helper.make_opsetid("", graph.opset)],
        producer_name="minidl",
    )
    try:
        onnx.checker.check_model(model, full_check=True)  # while the weights are inputs, which take no memory
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise refusal(f"opset_version={graph.opset} cannot hold this model; a later one may ({error})") from None
    if not initializers_as_inputs:
        del model.graph.input[len(graph.inputs) :]
    for name, values in graph.initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def save(model: onnx.ModelProto, weight_bytes: int, f: Any) -> None:
    """Weights that protobuf cannot hold go into a second file."""
    is_path = isinstance(f, str | os.PathLike)
    if weight_bytes > MAX_INLINE_BYTES:
        if not is_path:
            raise refusal(f"weights of {weight_bytes:,} bytes need a second file, so f must be a path")
        model = _with_external_weights(model, Path(f"{os.fspath(f)}.data"))
    content = model.SerializeToString()
    if is_path:
        write_atomically(Path(f), lambda file: write_whole(file, content))
    else:
        write_whole(f, content)


def _with_external_weights(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)

    def write(file: Any) -> None:
        for tensor in copy.graph.initializer:
            if len(data := tensor.raw_data) >= 1024:  # shape inference needs the small ones
                onnx.external_data_helper.set_external_data(tensor, path.name, file.tell(), len(data))
                write_whole(file, data)
                tensor.ClearField("raw_data")

    write_atomically(path, write)
    return copy
