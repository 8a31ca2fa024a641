"""Runs an exported model in ONNX Runtime, beside the model itself."""

import numpy as np
import pytest

import minidl
from minidl.tracing.trees import flatten

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    content = model.model_proto.SerializeToString() if hasattr(model, "model_proto") else model
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def assert_same_outputs(runtime, model, *inputs, roundings=64):
    """Errors of sums add up like a random walk, so the default allows for thousands of terms."""
    found = runtime.run(
        None, {each.name: x.numpy(force=True) for each, x in zip(runtime.get_inputs(), inputs, strict=True)}
    )
    with minidl.no_grad():
        flatten(model(*inputs), expected := [])
    for got, tensor in zip(found, expected, strict=True):
        wanted = tensor.numpy(force=True)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if tensor.is_floating_point():
            error = 2 * np.finfo(wanted.dtype).eps + roundings * np.finfo(np.float32).eps
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=error, atol=error * scale)
        else:
            np.testing.assert_array_equal(got, wanted)


def assert_exports_for_any_batch(model, *shape, batches=(1, 2, 5), example=2, roundings=64, **options):
    program = minidl.onnx.export(model, minidl.randn(example, *shape), dynamic_shapes=[{0: "batch"}], **options)
    runtime = session(program)
    for batch in batches:
        assert_same_outputs(runtime, model, minidl.randn(batch, *shape), roundings=roundings)
    return program
