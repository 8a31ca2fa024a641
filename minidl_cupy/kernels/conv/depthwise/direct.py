"""Plans for direct.cuh, which serves every problem with one input channel in a group."""

import math
from collections.abc import Iterator

from minidl.core.dtypes import compute_dtype
from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Fields, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.depthwise.thread_map import ThreadMap, map_threads
from minidl_cupy.kernels.conv.sizing import MAX_GRID_Y, statistics_bytes
from minidl_cupy.kernels.conv.split_k import split_count, with_split_k
from minidl_cupy.kernels.conv.walk import UNIT_AXIS
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Epilogue, Problem

_HEADER = header("kernels/conv/depthwise/direct.cuh")
_THREADS, _BLOCKS_PER_SM = _HEADER.DIRECT_THREADS, 4
_STAGED_BYTES = 48 << 10


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    if problem.conv_pass != "weight_grad":
        yield _fprop_dgrad(problem, gpu, epilogue)
    elif (problem.splits or 1) <= MAX_GRID_Y:
        yield _wgrad(problem, gpu)


def _params(problem: Problem, threads: ThreadMap, pixels: int) -> Fields:
    """Those that both kernels have."""
    geometry, axes = problem.geometry, []
    for axis in (UNIT_AXIS, UNIT_AXIS, *geometry.window.axes)[-3:]:
        common = math.gcd(axis.stride, axis.dilation)
        axes.append(Fields(input=axis.input, output=axis.output, stride=axis.stride, dilation=axis.dilation))
        axes[-1].update(taps=axis.kernel, before=axis.before)
        axes[-1].update(tap_step=axis.stride // common, output_step=axis.dilation // common)
    params = Fields(axes=axes, multiplier=geometry.group_out_channels, taps=geometry.window.taps)
    return Fields(params, pixels=pixels, threads=threads)


def _width(problem: Problem, widest: int) -> int:
    geometry = problem.geometry
    return widest if geometry.group_out_channels == 1 and geometry.in_channels % widest == 0 else 1


def _cost(problem: Problem, gpu: DeviceProperties, thread_instructions: float, dependent_loads: float) -> Cost:
    cost = CostModel("depthwise_direct", gpu)
    issue, latency = cost(instruction=thread_instructions / (WARP * gpu.sm_count)), cost(load_latency=dependent_loads)
    return cost(launch=1) + longest(cost(memory=cost.streaming(problem.nbytes)), issue, latency, sharpness=math.inf)


def _fprop_dgrad(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Plan:
    itemsize, source, channels = problem.dtype.itemsize, problem.operands[0], problem.shape_of(problem.result)[-1]
    pixels, filter_bytes = problem.size_of(problem.result) // channels, problem.size_of(WEIGHT) // channels * itemsize
    threads = map_threads(channels, _width(problem, 16 // itemsize), itemsize, _THREADS)
    columns = min(threads.columns, _STAGED_BYTES // (threads.width * filter_bytes))  # whose filters can be staged
    if columns:
        threads = threads._replace(columns=columns, rows=_THREADS // columns)
    else:
        threads = map_threads(channels, 1, itemsize, _THREADS)
    blocks = min(ceil_div(pixels, threads.rows), ceil_div(_BLOCKS_PER_SM * gpu.sm_count, threads.channel_tiles))
    options = {"DGRAD": problem.conv_pass == "input_grad", "STAGED": columns > 0, "Epilogue": epilogue.type}
    kernel = Kernel("conv_depthwise_direct", _HEADER.DirectFpropDgrad(problem.dtype, threads.width, **options))
    params = Fields(_params(problem, threads, pixels), source=source, weight=WEIGHT, epilogue=epilogue.params)
    params.update(source_channels=problem.shape_of(source)[-1])
    statistics = threads.threads * statistics_bytes(epilogue, threads.width, compute_dtype(problem.dtype).itemsize)
    shared_bytes = max(columns * threads.width * filter_bytes, statistics)
    launch = Launch(kernel, (threads.channel_tiles, blocks), threads.threads, params, shared_bytes)
    products = problem.size_of(OUTPUT) * problem.geometry.window.taps / problem.size_of(problem.result)  # for a result
    instructions = pixels * channels / threads.width * (150 + products * (12 + 3 * threads.width))
    cost = _cost(problem, gpu, instructions, ceil_div(pixels, blocks * threads.rows) * (1 + products / 3))
    return Plan("depthwise:direct", (launch,), cost, statistics_slots=blocks)


def _wgrad(problem: Problem, gpu: DeviceProperties) -> Plan:
    geometry, itemsize, channels = problem.geometry, problem.dtype.itemsize, problem.geometry.out_channels
    pixels, tap_tiles = problem.size_of(OUTPUT) // channels, ceil_div(geometry.window.taps, _HEADER.WGRAD_TAPS)
    threads = map_threads(channels, _width(problem, min(4, 16 // itemsize)), itemsize, _THREADS)
    one_wave = _BLOCKS_PER_SM * gpu.sm_count // (threads.channel_tiles * tap_tiles)
    splits = split_count(problem, min(ceil_div(pixels, 2 * threads.rows), one_wave))
    operation = _HEADER.DirectWgrad(problem.dtype, threads.width)
    params = Fields(_params(problem, threads, pixels), input=INPUT, gradient=OUTPUT, workspace=WORKSPACE)
    params.update(in_channels=geometry.in_channels)
    grid = (threads.channel_tiles, splits, min(tap_tiles, MAX_GRID_Y))
    shared_bytes = threads.threads * threads.width * operation.TAPS * operation.Number.size
    launch = Launch(Kernel("conv_depthwise_direct_weight_grad", operation), grid, threads.threads, params, shared_bytes)
    instructions = pixels * channels / threads.width * tap_tiles * (50 + operation.TAPS * (12 + 2 * threads.width))
    cost = _cost(problem, gpu, instructions, 2 * ceil_div(pixels, splits * threads.rows))
    return with_split_k(problem, gpu, Plan("depthwise:direct", (launch,), cost), splits)
