"""GPU timing by CUDA-graph replay, with the contenders interleaved."""

import itertools
import statistics
from collections.abc import Callable, Sequence

import cupy
import torch

_LEAST_ROTATED_BYTES = 150 << 20
_ROUNDS = 5
_LEAST_CALLS = 8


def copies_needed(nbytes: int) -> int:
    """How many sets of buffers must rotate so that none stays in L2."""
    rotated = max(_LEAST_ROTATED_BYTES, 2 * cupy.cuda.Device().attributes["L2CacheSize"])
    return max(2, min(24, -(-rotated // nbytes)))


def shared_stream() -> tuple[torch.cuda.Stream, cupy.cuda.Stream]:
    """One stream, as PyTorch and as CuPy name it."""
    stream = cupy.cuda.Stream(non_blocking=True)
    return torch.cuda.ExternalStream(stream.ptr), stream


def time_us(contenders: Sequence[Callable[[int], object]], copies: int) -> list[float]:
    """The median microseconds of each `call(copy)`, on the current stream. They must have been warmed up."""
    calls = copies * -(-_LEAST_CALLS // copies)
    graphs, results = [], []
    for call in contenders:
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(capture_error_mode="relaxed")
        results.append([call(index % copies) for index in range(calls)])  # kept, so that outputs rotate too
        graphs[-1].capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range((_ROUNDS + 1) * len(graphs))]
    for index, mark in enumerate(marks):  # the first round warms up
        graphs[index % len(graphs)].replay()
        mark.record()
    marks[-1].synchronize()
    spans = [start.elapsed_time(end) * 1000 / calls for start, end in itertools.pairwise(marks)][len(graphs) - 1 :]
    return [statistics.median(spans[index :: len(graphs)]) for index in range(len(graphs))]
