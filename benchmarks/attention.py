"""Times attention, forward plus backward, beside the fastest of PyTorch's fused kernels, and lists the losses.

python -m benchmarks.attention
python -m benchmarks.attention --only vit causal

Each row is lowered by minidl's compiler, so it has the kernels that a program gets. Its results are checked against
float32. Then both sides are replayed as graphs on the same rotating buffers, in bfloat16, with packed QKV.
"""

import argparse
import statistics
import sys
import warnings
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from minidl.core import dtypes
from minidl.core.primitives import Attention, AttentionGrad
from minidl.core.program import Program, Value, make_node
from minidl.core.registry import get_backend
from minidl.core.spec import Spec
from minidl_cupy.compiler.layout import make_layout
from minidl_cupy.compiler.lowering.program import Lowered
from minidl_cupy.executor.engine import Engine

PEERS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
TOLERANCE = 3 * 2.0**-9  # of a result's norm: the output, the weights and the result itself are each rounded


class Row(NamedTuple):
    name: str
    batch: int
    heads: int
    tokens: int
    width: int
    causal: bool = False
    bias: bool = False  # a learned one, which the batch shares

    @property
    def flops(self) -> float:
        """Of the seven products that are needed. Ours do nine."""
        return 14 * self.batch * self.heads * self.tokens**2 * self.width / (1 + self.causal)

    def make(self, device: str) -> list[torch.Tensor]:
        """The output's gradient, and the operands."""
        normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
        packed = normal(self.batch, self.tokens, 3, self.heads, self.width).permute(2, 0, 3, 1, 4)
        operands = [*packed, *[normal(1, self.heads, self.tokens, self.tokens)] * self.bias]
        grad = normal(self.batch, self.tokens, self.heads, self.width).transpose(1, 2)
        return [grad, *(operand.detach().requires_grad_() for operand in operands)]


ROWS = (
    Row("window-49", 4096, 3, 49, 32),
    Row("window-49-bias", 4096, 3, 49, 32, bias=True),
    Row("vit-64", 256, 12, 64, 64),
    Row("coatnet-196-bias", 64, 12, 196, 32, bias=True),
    Row("vit-197", 64, 12, 197, 64),
    Row("vit-256", 64, 12, 256, 64),
    Row("vit-577", 32, 12, 577, 64),
    Row("vit-1024", 16, 12, 1024, 64),
    Row("wide-256", 64, 8, 256, 128),
    Row("wide-1024", 16, 16, 1024, 128),
    Row("long-4096", 4, 16, 4096, 64),
    Row("wide-4096", 4, 16, 4096, 128),
    Row("causal-1024", 16, 12, 1024, 64, causal=True),
    Row("causal-4096", 4, 16, 4096, 128, causal=True),
)


def lowering(engine: Engine, row: Row):
    tensors = row.make("meta")
    grad, *operands = inputs = [Value(Spec(tuple(x.shape), dtypes.bfloat16)) for x in tensors]
    primitive = Attention(row.width**-0.5, row.causal, row.bias)
    forward = make_node(primitive, *operands)
    gradient = AttentionGrad(primitive, operands[3].spec.shape if row.bias else None)
    backward = make_node(gradient, grad, *forward.results, *operands)
    program = Program(tuple(inputs), (forward, backward), (forward.results[0], *backward.results))
    return engine.lowering(
        program, [make_layout(value.spec, x.stride()) for value, x in zip(inputs, tensors, strict=True)]
    )


def ours(engine: Engine, lowered: Lowered, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """On PyTorch's memory, and the current stream."""
    slots = [*tensors, *(tensors[0].new_empty(size, dtype=torch.uint8) for size in lowered.sizes.values())]
    engine.run(lowered.tasks, [slot.data_ptr() for slot in slots])
    return [slots[x.pointer.buffer].view(torch.bfloat16).as_strided(x.shape, x.layout.strides) for x in lowered.outputs]


def theirs(backend: SDPBackend, row: Row, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    grad, *operands = tensors
    with sdpa_kernel(backend):
        output = torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=row.causal)
    return [output.detach(), *torch.autograd.grad(output, operands, grad)]


def error_of(row: Row, results: list[torch.Tensor], tensors: list[torch.Tensor]) -> float:
    """Where the scores are large, on the last sample alone."""
    samples = slice(-1 if row.tokens > 1024 else 0, None)
    expected = theirs(SDPBackend.MATH, row, [x[samples].detach().float().requires_grad_() for x in tensors])
    pairs = zip(results, expected, strict=True)
    return max(float(((a[samples] - b).norm() / b.norm()).nan_to_num(1.0)) for a, b in pairs)


class Result(NamedTuple):
    name: str
    peer: str
    torch_us: float
    our_us: float
    tflops: float

    @property
    def speed(self) -> float:
        return self.torch_us / self.our_us

    def __str__(self) -> str:
        times = f"{self.torch_us:9.1f} {self.our_us:9.1f} {self.speed:6.2f}x {self.tflops:7.0f}"
        return f"{self.name:18} {self.peer:9} {times}"


def measure(engine: Engine, row: Row, lowered: Lowered, peers: list[str]) -> Result:
    from minidl_torch.benchmark.timing import copies_needed, time_us  # imports CuPy

    buffers = [row.make("cuda")]
    if not (error := error_of(row, ours(engine, lowered, buffers[0]), buffers[0])) <= TOLERANCE:
        sys.exit(f"{row.name} is off by {error:.2e} of a result's norm")
    buffers += [row.make("cuda") for _ in range(copies_needed(2 * sum(x.nbytes for x in buffers[0])) - 1)]
    calls = {}
    for name in peers:
        backend = PEERS[name]
        if name == "efficient" and row.tokens > 256:  # it takes 1.4 times as long as flash by then
            continue
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # not every kernel takes every row
            theirs(backend, row, buffers[0])
            calls[name] = lambda at, backend=backend: theirs(backend, row, buffers[at])
    *times, our_us = time_us([*calls.values(), lambda at: ours(engine, lowered, buffers[at])], len(buffers))
    torch_us, peer = min(zip(times, calls, strict=True))
    return Result(row.name, peer, torch_us, our_us, row.flops / our_us / 1e6)


def main() -> None:
    from minidl_torch.benchmark.timing import shared_stream

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose names begin so")
    parser.add_argument(
        "--peers", nargs="+", choices=PEERS, default=list(PEERS), help="only cudnn has Hopper's own MMAs"
    )
    options = parser.parse_args()

    engine, rows = get_backend("cupy").engine, [row for row in ROWS if row.name.startswith(tuple(options.only))]
    with ExitStack() as compiling:
        lowered = [compiling.enter_context(lowering(engine, row)) for row in rows]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    print(f"{'':18} {'peer':9} {'torch, us':>9} {'ours, us':>9} {'speed':>7} {'TFLOP/s':>7}")
    torch_stream, cupy_stream = shared_stream()
    results = []
    with torch.cuda.stream(torch_stream), cupy_stream:
        for row, tasks in zip(rows, lowered, strict=True):
            results.append(measure(engine, row, tasks, options.peers))
            print(
                results[-1], "", ", ".join(task.note.split()[1] for task in tasks.tasks if " " in task.note), flush=True
            )
            if torch.cuda.memory_reserved() > 30 << 30:
                torch.cuda.empty_cache()
    losses = sorted((result for result in results if result.speed < 1), key=lambda result: result.speed)
    mean = statistics.geometric_mean(result.speed for result in results)
    print(f"\ngeometric mean {mean:.2f}x; {len(losses)} of {len(results)} rows lose")
    print(", ".join(f"{result.name} {result.speed:.2f}x" for result in losses))


if __name__ == "__main__":
    main()
