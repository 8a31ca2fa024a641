"""The launch that adds up a split-K workspace: `SplitKReduce` of split_k.cuh."""

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, ceil_div
from minidl_cupy.tuning.cost import Cost, CostModel
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import WORKSPACE

SPLIT_K = header("kernels/kit/split_k.cuh")


def sharer_count(vectors: int, splits: int, gpu: DeviceProperties) -> int:
    """A small result with many splits would leave the card idle, so several threads share the sum of each vector.

    Few blocks can wait beside the kernel before them, so more than two an SM pay only if they save a batch of loads.
    """
    sharers = 1
    while sharers < 32 and 4 * sharers <= splits:
        if vectors * sharers >= (256 if splits <= sharers * SPLIT_K.REDUCE_BATCH else 512) * gpu.sm_count:
            break
        sharers *= 2
    return sharers


def reduction_cost(nbytes: int, gpu: DeviceProperties) -> Cost:
    """Of writing a workspace of `nbytes`, and adding it up."""
    cost = CostModel("split_k", gpu)
    excess = nbytes - gpu.rates.l2_bytes // 3  # L2 keeps two copies of much, beside the operands
    return cost(launch=1, memory=cost.streaming(nbytes), evicted=cost.streaming(excess * (excess > 0)))


def with_reduction(plan: Plan, gpu: DeviceProperties, reduce: Scope, params: Fields) -> Plan:
    """Completes a plan whose launches write every element of their partials to the start of the workspace."""
    blocks = ceil_div(params["size"] // reduce.WIDTH, reduce.THREADS // params["sharers"])
    kernel = Kernel("split_k_reduce", reduce, waits_itself=True)
    launch = Launch(kernel, (blocks,), reduce.THREADS, Fields(params, workspace=WORKSPACE))
    nbytes = params["splits"] * params["size"] * reduce.evaluate("sizeof(Compute<T>)")
    return plan._replace(
        launches=(*plan.launches, launch),
        cost=plan.cost + reduction_cost(nbytes, gpu),
        workspace_bytes=max(plan.workspace_bytes, nbytes),
    )
