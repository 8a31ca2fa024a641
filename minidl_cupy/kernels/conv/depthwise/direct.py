"""Plans for direct.cuh, which serves every problem with one input channel in a group."""

import math
from collections.abc import Iterator
from typing import Any

from minidl.core.dtypes import compute_dtype
from minidl.core.geometry import Axis
from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.depthwise.team import MAX_GRID_ROWS, form_team
from minidl_cupy.kernels.conv.split_k import split_count, with_split_k
from minidl_cupy.kernels.conv.walk import UNIT_AXIS
from minidl_cupy.tuning.plan import CYCLES_PER_US, LAUNCH_US, Plan, memory_us
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Epilogue, Problem

_HEADER = header("kernels/conv/depthwise/direct.cuh")
_THREADS, _BLOCKS_PER_SM = 256, 4
_STAGED_BYTES = 48 << 10
_TAPS_AT_ONCE = 9
_INSTRUCTIONS_PER_CYCLE = 2.5
_LOAD_US = 0.3  # one batch of loads that the next has to wait for


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    if problem.conv_pass != "weight_grad":
        yield _conv_plan(problem, gpu, epilogue)
    elif (problem.splits or 1) <= MAX_GRID_ROWS:
        yield _weight_grad_plan(problem, gpu)


def _axes_arguments(problem: Problem) -> tuple[Any, ...]:
    def arguments(axis: Axis) -> tuple[Any, ...]:
        common = math.gcd(axis.stride, axis.dilation)
        divisors = (axis.input, axis.output, axis.stride, axis.dilation)
        return (*divisors, axis.kernel, axis.before, axis.stride // common, axis.dilation // common)

    axes = problem.geometry.window.axes
    return tuple(map(arguments, (UNIT_AXIS,) * (3 - len(axes)) + axes))


def _width(problem: Problem, widest: int) -> int:
    geometry = problem.geometry
    return widest if geometry.group_out_channels == 1 and geometry.in_channels % widest == 0 else 1


def _estimate_us(problem: Problem, gpu: DeviceProperties, thread_instructions: float, loads_in_turn: float) -> float:
    issue_us = thread_instructions / (WARP * gpu.sm_count * _INSTRUCTIONS_PER_CYCLE * CYCLES_PER_US)
    return LAUNCH_US + 1 + max(1.2 * memory_us(problem.nbytes, gpu), issue_us, loads_in_turn * _LOAD_US)


def _conv_plan(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Plan:
    geometry, itemsize = problem.geometry, problem.dtype.itemsize
    transposed, taps = problem.conv_pass == "input_grad", geometry.window.taps
    source, channels = problem.operands[0], problem.shape_of(problem.result)[-1]
    pixels = problem.size_of(problem.result) // channels
    filter_bytes = problem.size_of(WEIGHT) // channels * itemsize
    width = _width(problem, 16 // itemsize)
    team = form_team(channels, width, itemsize, _THREADS)
    staged = team.columns * width * filter_bytes <= _STAGED_BYTES
    if not staged:
        columns = _STAGED_BYTES // (width * filter_bytes)
        staged = columns > 0
        team = team._replace(columns=columns, workers=_THREADS // columns) if staged else team
        team = team if staged else form_team(channels, 1, itemsize, _THREADS)
    slots = min(ceil_div(pixels, team.workers), ceil_div(_BLOCKS_PER_SM * gpu.sm_count, team.slabs))
    operation = _HEADER.DirectConv(problem.dtype, team.width, transposed, staged, epilogue.type)
    sizes = (geometry.group_out_channels, taps, problem.shape_of(source)[-1], pixels)
    statistics_bytes = team.statistics_bytes(epilogue, compute_dtype(problem.dtype).itemsize)
    launch = Launch(
        Kernel("conv_depthwise_direct", operation),
        (team.slabs, slots),
        team.threads,
        (source, WEIGHT, _axes_arguments(problem), *sizes, team.arguments, epilogue.params),
        max(staged * team.columns * team.width * filter_bytes, statistics_bytes),
    )
    products = problem.size_of(OUTPUT) * taps / problem.size_of(problem.result)  # for each result cell
    instructions = pixels * channels / team.width * (150 + products * (12 + 3 * team.width))
    loads_in_turn = ceil_div(pixels, slots * team.workers) * (1 + products / 3)
    estimate_us = _estimate_us(problem, gpu, instructions, loads_in_turn)
    return Plan("depthwise:direct", (launch,), estimate_us, statistics_slots=slots)


def _weight_grad_plan(problem: Problem, gpu: DeviceProperties) -> Plan:
    geometry, itemsize = problem.geometry, problem.dtype.itemsize
    channels, taps = geometry.out_channels, geometry.window.taps
    pixels = problem.size_of(OUTPUT) // channels
    team = form_team(channels, _width(problem, min(4, 16 // itemsize)), itemsize, _THREADS)
    tap_groups = ceil_div(taps, _TAPS_AT_ONCE)
    wanted = min(ceil_div(pixels, 2 * team.workers), _BLOCKS_PER_SM * gpu.sm_count // (team.slabs * tap_groups))
    splits = split_count(problem, wanted)
    sizes = (geometry.group_out_channels, taps, geometry.in_channels, pixels)
    operation = _HEADER.DirectWeightGrad(problem.dtype, team.width, _TAPS_AT_ONCE)
    launch = Launch(
        Kernel("conv_depthwise_direct_weight_grad", operation),
        (team.slabs, splits, min(tap_groups, MAX_GRID_ROWS)),
        team.threads,
        (INPUT, OUTPUT, WORKSPACE, _axes_arguments(problem), *sizes, team.arguments),
        team.reduction_bytes(_TAPS_AT_ONCE, compute_dtype(problem.dtype).itemsize),
    )
    instructions = pixels * channels / team.width * tap_groups * (50 + _TAPS_AT_ONCE * (12 + 2 * team.width))
    estimate_us = _estimate_us(problem, gpu, instructions, 2 * ceil_div(pixels, splits * team.workers))
    return with_split_k(problem, gpu, Plan("depthwise:direct", (launch,), estimate_us), splits)
