"""Chooses each pass's schedule by its estimated time."""

from collections.abc import Iterator

from minidl.core.dtypes import DType
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.kernels.attention import hopper, mma_sync
from minidl_cupy.kernels.attention.passes import Choice, Pass
from minidl_cupy.kernels.attention.problem import AttentionProblem
from minidl_cupy.kernels.matmul.block_mma import has_tensor_cores

MAX_WIDTH = 128
_WIDE_HEADS_SHARED_BYTES = 83 << 10  # the most that the smallest schedule of any pass needs beyond a width of 64


def widest_head(gpu: DeviceProperties, dtype: DType) -> int:
    """That the kernels take, or 0."""
    if dtype.itemsize != 2 or not has_tensor_cores(gpu, dtype):
        return 0
    return MAX_WIDTH if gpu.shared_bytes >= _WIDE_HEADS_SHARED_BYTES else 64


def choices(problem: AttentionProblem, gpu: DeviceProperties, kind: Pass) -> Iterator[Choice]:
    return (hopper if gpu.has.wgmma else mma_sync).choices(problem, gpu, kind)


def best_choice(problem: AttentionProblem, gpu: DeviceProperties, kind: Pass) -> Choice:
    return min(choices(problem, gpu, kind), key=lambda choice: choice.estimate_us)


def mask_grad_slots(problem: AttentionProblem, gpu: DeviceProperties) -> int:
    """In how many partial sums the gradient of a mask that the batch shares is best gathered."""
    choice, (batch, heads, *_) = best_choice(problem, gpu, "query_grad"), problem.query.shape
    each, at_once = heads * choice.launch.params["units"], gpu.sm_count * choice.blocks
    counts = range(1, min(batch, ceil_div(3 * at_once, each)) + 1)
    return min(counts, key=lambda slots: ceil_div(slots * each, at_once) * (ceil_div(batch, slots) + 1))
