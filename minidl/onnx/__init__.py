"""Exports a model to ONNX. It needs the `onnx` extra."""

from minidl.namespaces import missing_names
from minidl.onnx.exporting import ONNXProgram, TrainingMode, export, is_in_onnx_export
from minidl.onnx.exporting import export_and_run as _export  # noqa: F401 - PyTorch's style transfer example calls it
from minidl.onnx.trace import OnnxExporterError

__all__ = ["ONNXProgram", "OnnxExporterError", "TrainingMode", "export", "is_in_onnx_export"]

__getattr__ = missing_names(globals())
