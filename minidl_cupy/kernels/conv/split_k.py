"""Split-K for the weight gradient, which every family shares, and the repair of exact_weight_grad.cuh."""

import math
from itertools import count

from minidl.core.dtypes import compute_dtype
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, ceil_div
from minidl_cupy.kernels.conv.walk import UNIT_AXIS
from minidl_cupy.kernels.kit.split_k import SPLIT_K, reduction_cost, sharer_count, with_reduction
from minidl_cupy.tuning.cost import Cost
from minidl_cupy.tuning.plan import WORKSPACE_LIMIT, Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, Problem

_ORDERS, _EXACT = header("kernels/conv/split_k.cuh"), header("kernels/conv/exact_weight_grad.cuh")
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2  # hops of this share of a circle cover it most evenly


def partial_bytes(problem: Problem) -> int:
    """One split's share of the workspace: the result's shape, in the accumulators' type."""
    return problem.size_of(problem.result) * compute_dtype(problem.dtype).itemsize


def split_count(problem: Problem, wanted: int) -> int:
    """The forced count if there is one, or else as many of `wanted` as the workspace allows."""
    return problem.splits or max(1, min(wanted, WORKSPACE_LIMIT // max(partial_bytes(problem), 1)))


def is_whole(problem: Problem, splits: int) -> bool:
    """Whether a kernel may store the result itself. A forced count of 1 still goes through the workspace."""
    return splits == 1 and problem.splits is None


def quickest_split(problem: Problem, gpu: DeviceProperties, costs: dict[int, Cost]) -> int:
    """`costs` are by the count of splits, and leave out the sum of the partials."""

    def total(splits: int) -> float:
        return costs[splits].cycles + (splits > 1) * reduction_cost(splits * partial_bytes(problem), gpu).cycles

    return min(costs, key=total)


def order_of(problem: Problem) -> tuple[Scope, Fields]:
    """The type and the value of the order of a partial's columns."""
    params = Fields(taps=problem.geometry.window.taps, channels=problem.geometry.group_in_channels)
    return _ORDERS.SpatialLast if problem.partial_order == "spatial_last" else _ORDERS.ChannelsLast, params


def repair_of(problem: Problem, overhangs: bool, sharers: int = 1) -> tuple[Scope, Fields]:
    """Likewise for the Repair. A tile that `overhangs` the output multiplies real inputs by zeros, and so needs one."""
    if not overhangs:
        return SPLIT_K.NoRepair, Fields()
    geometry = problem.geometry
    pixels = geometry.batch * math.prod(geometry.window.output_size)
    steps = ceil_div(pixels, sharers)
    hop = next(hop for hop in count(int(steps * _GOLDEN_SECTION)) if math.gcd(hop, steps) == 1)
    params = Fields(input=INPUT, gradient=OUTPUT, axes=(*geometry.window.axes[::-1], UNIT_AXIS, UNIT_AXIS)[:3])
    params.update(in_channels=geometry.in_channels, group_in_channels=geometry.group_in_channels)
    params.update(out_channels=geometry.out_channels, group_out_channels=geometry.group_out_channels)
    params.update(pixels=pixels, steps=steps, span=steps * sharers, hop=hop * sharers)
    return _EXACT.ExactWeightGrad(problem.dtype), params


def with_split_k(problem: Problem, gpu: DeviceProperties, plan: Plan, splits: int, overhangs: bool = False) -> Plan:
    size = problem.size_of(WEIGHT)
    width = 1 if problem.partial_order == "spatial_last" or size % 4 else 4
    sharers = sharer_count(size // width, splits, gpu)
    (order_type, order), (repair_type, repair) = order_of(problem), repair_of(problem, overhangs, sharers)
    reduce = SPLIT_K.SplitKReduce(T=problem.dtype, WIDTH=width, Order=order_type, Repair=repair_type)
    params = Fields(result=WEIGHT, size=size, splits=splits, sharers=sharers, order=order, repair=repair)
    return with_reduction(plan, gpu, reduce, params)
