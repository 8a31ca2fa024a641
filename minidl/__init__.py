"""A small deep-learning framework with PyTorch's API."""

from importlib import import_module as _import_module
from math import e, inf, nan, pi
from typing import TYPE_CHECKING, Any

# First, since autograd and the functions load as parts of Tensor.
from minidl.tensor import Size, Tensor, device, get_default_dtype, set_default_dtype

# isort: split
from minidl import amp, autograd, ops, tracing
from minidl.amp import autocast, get_autocast_dtype, is_autocast_enabled
from minidl.autograd.anomaly import is_anomaly_check_nan_enabled, is_anomaly_enabled
from minidl.autograd.modes import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from minidl.autograd.tape import is_tensor
from minidl.core.dtypes import DType as dtype
from minidl.core.dtypes import bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8
from minidl.core.dtypes import bool_ as bool
from minidl.core.errors import BackendUnavailableError
from minidl.core.registry import EMBEDDED as _EMBEDDED
from minidl.core.registry import available_backends, current_backend, register_backend, set_backend, use_backend
from minidl.core.switches import (
    are_deterministic_algorithms_enabled,
    get_float32_conv_precision,
    get_float32_matmul_precision,
    set_float32_conv_precision,
    set_float32_matmul_precision,
    use_deterministic_algorithms,
)
from minidl.namespaces import missing as _missing
from minidl.ops import *  # noqa: F403
from minidl.tensor.defaults import get_default_device, set_default_device
from minidl.tensor.dlpack import from_dlpack
from minidl.tensor.formats import (
    channels_last,
    channels_last_3d,
    contiguous_format,
    layout,
    memory_format,
    preserve_format,
    strided,
)
from minidl.tensor.printing import set_printoptions
from minidl.threads import get_num_threads, set_num_threads
from minidl.tracing import compile

if TYPE_CHECKING:
    from minidl import accelerator, backends, cuda, distributed, distributions, jit, linalg, nn, optim, random, utils
    from minidl import compiler as compiler
    from minidl import multiprocessing as multiprocessing
    from minidl import onnx as onnx
    from minidl import profiler as profiler
    from minidl import serialization as serialization
    from minidl import testing as testing  # not in __all__: it needs the test extra
    from minidl import vision as vision
    from minidl.serialization import CheckpointError, load, save

__version__ = "0.2.0"

double, float, half = float64, float32, float16
long, int, short = int64, int32, int16


def _embedded_backend() -> Any:
    from minidl.numpy_backend import NumpyBackend  # here, to keep `import minidl` quick

    return NumpyBackend()


register_backend(_EMBEDDED, _embedded_backend)

# Imported on first use, to keep `import minidl` quick.
_LAZY_MODULES = (
    "accelerator", "backends", "compiler", "cuda", "distributed", "distributions", "jit", "linalg", "multiprocessing",
    "nn", "onnx", "optim", "profiler", "random", "serialization", "testing", "utils", "vision",
)  # fmt: skip
_SERIALIZATION = ("CheckpointError", "load", "save")

__all__ = [
    "BackendUnavailableError", "CheckpointError", "Size", "Tensor", "accelerator", "amp",
    "are_deterministic_algorithms_enabled", "autocast", "autograd", "available_backends", "backends", "bfloat16",
    "bool", "channels_last", "channels_last_3d", "compile", "compiler", "contiguous_format", "cuda", "current_backend",
    "device", "distributed", "distributions", "double", "dtype", "e", "enable_grad", "float", "float16", "float32",
    "float64", "from_dlpack", "get_autocast_dtype", "get_default_device", "get_default_dtype",
    "get_float32_conv_precision", "get_float32_matmul_precision", "get_num_threads", "half", "inf", "inference_mode",
    "int", "int8", "int16", "int32", "int64", "is_anomaly_check_nan_enabled", "is_anomaly_enabled",
    "is_autocast_enabled", "is_grad_enabled", "is_inference_mode_enabled", "is_tensor", "jit", "layout", "linalg",
    "load", "long", "memory_format", "multiprocessing", "nan", "nn", "no_grad", "onnx", "optim", "pi",
    "preserve_format", "profiler", "random", "register_backend", "save", "serialization", "set_backend",
    "set_default_device", "set_default_dtype", "set_float32_conv_precision", "set_float32_matmul_precision",
    "set_grad_enabled", "set_num_threads", "set_printoptions", "short", "strided", "tracing", "uint8", "use_backend",
    "use_deterministic_algorithms", "utils", "vision",
]  # fmt: skip

if not TYPE_CHECKING:
    __all__ += [name for name in ops.__all__ if name not in __all__]

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return _import_module(f"minidl.{name}")
        if name in _SERIALIZATION:
            return getattr(_import_module("minidl.serialization"), name)
        raise _missing("minidl", name, __all__)

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "testing"]
