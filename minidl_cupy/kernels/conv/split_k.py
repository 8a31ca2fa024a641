"""The weight gradient's second pass, which every family shares."""

import numpy as np

from minidl.core.dtypes import compute_dtype
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Kernel, Launch, ceil_div, include, instantiate
from minidl_cupy.kernels.conv.exact_weight_grad import exact_weight_grad
from minidl_cupy.tuning.plan import LAUNCH_US, WORKSPACE_LIMIT, Plan, memory_us
from minidl_cupy.tuning.problem import WEIGHT, WORKSPACE, Problem

_THREADS = 256


def partial_bytes(problem: Problem) -> int:
    """One split's share of the workspace: the weight's shape, in the type that sums are kept in."""
    return problem.size_of(WEIGHT) * compute_dtype(problem.dtype).itemsize


def order_type(problem: Problem) -> str:
    """The strategy in split_sum.cuh that orders the partials' columns."""
    return "SpatialLast" if problem.partial_order == "spatial_last" else "ChannelsLast"


def split_count(problem: Problem, wanted: int) -> int:
    """The forced count if there is one, or else as many of `wanted` as the workspace allows."""
    return problem.splits or max(1, min(wanted, WORKSPACE_LIMIT // max(partial_bytes(problem), 1)))


def with_split_sum(problem: Problem, gpu: DeviceProperties, plan: Plan, splits: int, overhangs: bool = False) -> Plan:
    """Completes a plan whose launches write every cell of `splits` partials to the start of the workspace.

    One that `overhangs` multiplies real inputs by zeros outside the output, so the cells that it makes NaN are checked.
    """
    geometry, size = problem.geometry, problem.size_of(WEIGHT)
    spatial_last = problem.partial_order == "spatial_last"
    width = 1 if spatial_last or size % 4 else 4
    # A small weight with many splits would leave the card idle, so several threads share each cell's sum.
    sharers = 1
    while sharers < 32 and 4 * sharers <= splits and size // width * sharers < 512 * gpu.sm_count:
        sharers *= 2
    operation = instantiate("SplitSum", problem.dtype, width, order_type(problem), overhangs)
    order = (geometry.window.taps, geometry.group_in_channels)
    exact = exact_weight_grad(problem, sharers) if overhangs else ()
    launch = Launch(
        Kernel("conv_split_sum", include("kernels/conv/split_k.cuh"), operation),
        (ceil_div(size // width, _THREADS // sharers),),
        _THREADS,
        (WORKSPACE, WEIGHT, np.int64(size), splits, sharers, order, exact),
    )
    nbytes = splits * partial_bytes(problem)
    return plan._replace(
        launches=(*plan.launches, launch),
        estimate_us=plan.estimate_us + LAUNCH_US + memory_us(1.5 * nbytes, gpu),
        workspace_bytes=max(plan.workspace_bytes, nbytes),
    )
