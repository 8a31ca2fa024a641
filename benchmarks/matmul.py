"""Times matrix products beside PyTorch's, which are cuBLAS's, and lists the losses.

python -m benchmarks.matmul
python -m benchmarks.matmul --suites bfloat16 gelu --only vit square-4096

Each row is traced from minidl's own functions and lowered by its compiler, so it has the kernels that a program gets.
Its result is checked against float64. Then both sides are replayed as graphs on the same rotating buffers.
"""

import argparse
import csv
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import minidl
from minidl.core import dtypes
from minidl.core.program import Program
from minidl.core.registry import get_backend, use_backend
from minidl.fusion import fuse
from minidl.numpy_backend import NumpyBackend
from minidl_cupy.compiler.layout import Layout, make_layout
from minidl_cupy.compiler.lowering.program import Lowered, lower
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.executor.engine import Engine

BATCH = 64
# Rows, input features and output features.
LAYERS = {
    **{
        f"vit-{name}": (BATCH * 197, *features)
        for name, features in {"qkv": (768, 2304), "proj": (768, 768), "up": (768, 3072), "down": (3072, 768)}.items()
    },
    **{
        f"convnext-{width}-{name}": (BATCH * side**2, *features)
        for width, side in ((96, 56), (192, 28), (384, 14), (768, 7))
        for name, features in {"up": (width, 4 * width), "down": (4 * width, width)}.items()
    },
    "classifier-resnet": (256, 2048, 1000),
    "classifier-vit": (BATCH, 768, 1000),
    "classifier-vgg": (BATCH, 25088, 4096),
}
SQUARES = (512, 1024, 1536, 2048, 3072, 4096, 8192)
ATTENTION_TOKENS = (197, 256)  # on the 12 heads of width 64 of ViT-B


class Suite(NamedTuple):
    dtype: str
    precision: str
    tolerance: float  # of the result's norm


SUITES = {
    "bfloat16": Suite("bfloat16", "highest", 2.0**-8),  # twice the rounding of one result
    "gelu": Suite("bfloat16", "highest", 2.0**-7),  # which has three roundings
    "tf32": Suite("float32", "high", 2.0**-9),  # twice the rounding of two operands
    "highest": Suite("float32", "highest", 1e-6),  # as docs/precision.md says
}


class Operand(NamedTuple):
    shape: tuple[int, ...]
    transposed: bool = False  # whether its last two axes are exchanged in memory

    @property
    def t(self) -> "Operand":
        return Operand((*self.shape[:-2], self.shape[-1], self.shape[-2]), not self.transposed)

    def make(self, dtype: str, device: str) -> torch.Tensor:
        if self.transposed:
            return self.t.make(dtype, device).mT
        return torch.randn(self.shape, dtype=getattr(torch, dtype), device=device)


class Row(NamedTuple):
    """`function(library, *operands)` returns a tuple. Where PyTorch has a `rival` way too, the faster one counts."""

    name: str
    operands: tuple[Operand, ...]
    function: Callable[..., tuple]
    rival: Callable[..., object] | None = None

    @property
    def flops(self) -> int:
        left, right = (operand.shape for operand in self.operands[:2])
        return 2 * int(np.prod(left)) * right[-1]

    def make(self, dtype: str, device: str) -> list[torch.Tensor]:
        """The product's values are of the order of 1, as before an activation."""
        tensors = [operand.make(dtype, device) for operand in self.operands]
        tensors[1] *= self.operands[0].shape[-1] ** -0.5
        return tensors


def product(library, left, right) -> tuple:
    return (library.matmul(left, right),)


def linear_and_gelu(library, x, weight, bias, training: bool) -> tuple:
    """Backward needs GELU's input too."""
    before = library.nn.functional.linear(x, weight.mT, bias)
    return library.nn.functional.gelu(before), *[before] * training


def cublas_gelu(x, weight, bias) -> torch.Tensor:
    """cuBLAS's fused epilogue. It is only the tanh approximation, and keeps no input for backward."""
    return torch._addmm_activation(bias, x, weight, use_gelu=True)


def passes(name: str, left: Operand, right: Operand) -> Iterator[Row]:
    """As autograd has them: a gradient is laid out as its operand is."""
    gradient = Operand((*left.shape[:-1], right.shape[-1]))
    yield Row(f"{name}-forward", (left, right), product)
    yield Row(f"{name}-input_grad", (gradient, right.t), product)
    yield Row(f"{name}-weight_grad", (gradient.t, left) if right.transposed else (left.t, gradient), product)


def rows_of(suite: str) -> Iterator[Row]:
    layers = {name: (Operand((rows, k)), Operand((n, k)).t) for name, (rows, k, n) in LAYERS.items()}
    if suite == "gelu":
        for name, (x, weight) in layers.items():
            operands = (x, weight, Operand(weight.shape[-1:]))
            if name.endswith("-up"):
                yield Row(f"{name}-inference", operands, partial(linear_and_gelu, training=False), cublas_gelu)
                yield Row(f"{name}-training", operands, partial(linear_and_gelu, training=True))
        return
    yield from (Row(f"square-{size}", (Operand((size, size)),) * 2, product) for size in SQUARES)
    for name, pair in layers.items():
        yield from passes(name, *pair)
    for tokens in ATTENTION_TOKENS:
        heads = Operand((12 * BATCH, tokens, 64))
        yield from passes(f"attention-{tokens}-scores", heads, heads.t)
        yield from passes(f"attention-{tokens}-values", Operand((12 * BATCH, tokens, tokens)), heads)


class _Traced(Exception):
    pass


class _Tracing(NumpyBackend):
    def compile(self, program: Program):
        raise _Traced(program)


def traced(row: Row, suite: Suite) -> tuple[Program, list[Layout]]:
    """The row's program, and the layouts of its operands. Nothing is computed."""
    dtype = dtypes.from_name(suite.dtype)
    minidl.set_float32_matmul_precision(suite.precision)
    with use_backend(_Tracing()):
        operands = [minidl.from_numpy(np.empty(operand.shape, dtype.numpy)) for operand in row.operands]
        try:
            minidl.tracing.composite(lambda *tensors: row.function(minidl, *tensors))(*operands)
        except _Traced as found:
            (program,) = found.args
    tensors = zip(program.inputs, row.operands, strict=True)
    return program, [make_layout(value.spec, x.make(suite.dtype, "meta").stride()) for value, x in tensors]


def lowered_row(row: Row, suite: Suite, gpu: DeviceProperties) -> Lowered:
    program, layouts = traced(row, suite)
    return lower(fuse(program), layouts, gpu)


def run(engine: Engine, lowered: Lowered, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """On PyTorch's memory, and the current stream."""
    slots = [*operands, *(operands[0].new_empty(size, dtype=torch.uint8) for size in lowered.sizes.values())]
    engine.run(lowered.tasks, [slot.data_ptr() for slot in slots])
    return [slots[x.pointer.buffer].view(operands[0].dtype).view(x.shape) for x in lowered.outputs]


def error_of(results, expected) -> float:
    return max(float(((a - b).norm() / b.norm()).nan_to_num(1.0)) for a, b in zip(results, expected, strict=True))


class Result(NamedTuple):
    suite: str
    name: str
    algorithm: str
    tflops: float
    torch_us: float
    our_us: float

    @property
    def speed(self) -> float:
        return self.torch_us / self.our_us

    def __str__(self) -> str:
        times = f"{self.torch_us:9.1f} {self.our_us:9.1f} {self.speed:6.2f}x {self.tflops:7.0f}"
        return f"{self.suite:9} {self.name:34} {times}  {self.algorithm}"


def measure(engine: Engine, name: str, row: Row, lowered: Lowered) -> Result:
    from minidl_torch.benchmark.timing import copies_needed, time_us  # imports CuPy

    suite = SUITES[name]
    torch.set_float32_matmul_precision(suite.precision)
    buffers = [row.make(suite.dtype, "cuda")]
    results, expected = run(engine, lowered, buffers[0]), row.function(torch, *(x.double() for x in buffers[0]))
    if not (error := error_of(results, expected)) <= suite.tolerance:
        sys.exit(f"{row.name} in {name} is off by {error:.2e} of the result's norm")
    copies = copies_needed(sum(tensor.nbytes for tensor in (*buffers[0], *results)))
    buffers += [row.make(suite.dtype, "cuda") for _ in range(copies - 1)]
    ways = [partial(row.function, torch), *filter(None, [row.rival])]
    for way in ways:
        way(*buffers[0])
    calls = [lambda at, way=way: way(*buffers[at]) for way in ways]
    *theirs, ours = time_us([*calls, lambda at: run(engine, lowered, buffers[at])], copies)
    algorithm = " + ".join(task.note or "pass" for task in lowered.tasks)
    return Result(name, row.name, algorithm, row.flops / ours / 1e6, min(theirs), ours)


def print_report(results: list[Result]) -> None:
    for name in dict.fromkeys(result.suite for result in results):
        own = sorted((result for result in results if result.suite == name), key=lambda result: result.speed)
        mean, losses = statistics.geometric_mean(result.speed for result in own), [x for x in own if x.speed < 1]
        summed = sum(result.torch_us for result in own) / sum(result.our_us for result in own)
        print(f"\n{name}: geometric mean {mean:.2f}x, summed time {summed:.2f}x; {len(losses)} of {len(own)} rows lose")
        print(", ".join(f"{result.name} {result.speed:.2f}x" for result in losses))


def main() -> None:
    import cupy

    from minidl_torch.benchmark.timing import shared_stream

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose names begin so")
    parser.add_argument("--csv", type=Path)
    options = parser.parse_args()

    engine = get_backend("cupy").engine
    rows = [(name, row) for name in options.suites for row in rows_of(name) if row.name.startswith(tuple(options.only))]
    lowered = [lowered_row(row, SUITES[name], engine.device.properties) for name, row in rows]
    engine.device.prepare(task.work.kernel for each in lowered for task in each.tasks)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, CuPy {cupy.__version__}")
    print(f"{'':44} {'torch, us':>9} {'ours, us':>9} {'speed':>7} {'TFLOP/s':>7}")
    torch_stream, cupy_stream = shared_stream()
    results = []
    with torch.cuda.stream(torch_stream), cupy_stream:
        for (name, row), tasks in zip(rows, lowered, strict=True):
            results.append(measure(engine, name, row, tasks))
            print(results[-1], flush=True)
            if torch.cuda.memory_reserved() > 30 << 30:
                torch.cuda.empty_cache()
    print_report(results)
    if options.csv:
        with options.csv.open("w", newline="") as file:
            csv.writer(file).writerows([Result._fields, *results])


if __name__ == "__main__":
    main()
