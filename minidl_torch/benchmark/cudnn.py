"""Times a layer's passes beside cuDNN's, and first checks our results against its own in float32."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cupy
import torch

import minidl_cupy
from minidl.core.errors import BackendUnavailableError
from minidl_cupy.benchmark.table import Layer
from minidl_cupy.benchmark.timer import Timer, Times, Wanted
from minidl_cupy.device.interface import Device
from minidl_torch.benchmark.timing import copies_needed, shared_stream, time_us

# Of the result's norm: twice the rounding of one result, or of two TF32 operands.
TOLERANCE = {"bfloat16": 2.0**-8, "float16": 2.0**-10, "float32": 2.0**-9}


def cudnn_pass(layer: Layer, conv_pass: str, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    stride, padding, dilation, groups = layer.options.values()
    if len(stride) < x.dim() - 2:
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    options = (stride, padding, dilation, False, [0] * len(stride), groups)
    if conv_pass == "forward":
        return torch.ops.aten.convolution(x, w, None, *options)
    wanted = [conv_pass == "input_grad", conv_pass == "weight_grad", False]
    return torch.ops.aten.convolution_backward(dy, x, w, None, *options, wanted)[wanted.index(True)]


def our_pass(layer: Layer, conv_pass: str, algorithm: str, x: Any, w: Any, dy: Any) -> Any:
    if conv_pass == "forward":
        return minidl_cupy.conv_forward(x, w, **layer.options, algorithm=algorithm)
    if conv_pass == "input_grad":
        return minidl_cupy.conv_input_grad(dy, w, x.shape, **layer.options, algorithm=algorithm)
    return minidl_cupy.conv_weight_grad(x, dy, w.shape, **layer.options, algorithm=algorithm)


def channels_first(tensor: torch.Tensor) -> torch.Tensor:
    """A view in PyTorch's axis order. A 1-D layer is lifted to 2-D, since only then does it stay channels-last."""
    return (tensor.unsqueeze(1) if tensor.dim() == 3 else tensor).movedim(-1, 1)


def _on_copy(function: Callable[..., Any], copies: list[list[Any]], copy: int) -> Any:
    return function(*copies[copy])


class CudnnTimer(Timer):
    copies_held = 24  # each contender keeps the results of eight calls

    def __init__(self, device: Device) -> None:
        if not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
            raise BackendUnavailableError("this PyTorch has no cuDNN, or finds no card")
        super().__init__(device)

    def title(self) -> str:
        versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, CuPy {cupy.__version__}"
        return f"{self.device.properties.name}, {versions}"

    @contextmanager
    def running(self) -> Iterator[None]:
        torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
        torch_stream, cupy_stream = shared_stream()
        with torch.cuda.stream(torch_stream), cupy_stream:
            yield

    def times(self, layer: Layer, wanted: Wanted) -> Iterator[Times]:
        if (
            torch.cuda.memory_reserved() + cupy.get_default_memory_pool().total_bytes()
            > torch.cuda.mem_get_info()[1] / 5
        ):
            torch.cuda.empty_cache()
            cupy.get_default_memory_pool().free_all_blocks()
        forward = next(iter(wanted))
        shapes = [forward.shape_of(buffer) for buffer in (*forward.operands, forward.result)]
        copies, dtype = copies_needed(forward.nbytes), forward.dtype.name
        # Small enough that float16 holds the weight gradient's long sums.
        tensors = [
            [torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) / 2 for shape in shapes]
            for _ in range(copies)
        ]
        ours = [[cupy.from_dlpack(tensor) for tensor in copy] for copy in tensors]
        layouts = [[[channels_first(tensor) for tensor in copy] for copy in tensors]]
        # Not `contiguous()`: with an axis of size 1 it keeps strides that PyTorch still takes for channels-last.
        layouts.append(
            [[tensor.clone(memory_format=torch.contiguous_format) for tensor in copy] for copy in layouts[0]]
        )
        for problem, names in wanted.items():
            theirs = partial(cudnn_pass, layer, problem.conv_pass)
            calls = [partial(_on_copy, theirs, layout) for layout in layouts]
            calls += [partial(_on_copy, partial(our_pass, layer, problem.conv_pass, name), ours) for name in names]
            with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
                expected = theirs(*(tensor.float() for tensor in layouts[0][0]))
            results = [call(0) for call in calls]
            for name, result in zip(names, results[len(layouts) :], strict=True):
                error = float((channels_first(torch.from_dlpack(result)) - expected).norm() / expected.norm())
                if not error <= TOLERANCE[dtype]:
                    sys.exit(f"{layer.name} {problem.conv_pass} in {dtype}: {name} is off by {error:.2e} of its norm")
            times = time_us(calls, copies)
            yield min(times[: len(layouts)]), dict(zip(names, times[len(layouts) :], strict=True))
