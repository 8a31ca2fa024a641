"""The `window` family: forward passes with few input channels, which slide down in registers. README.md explains it."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl.core.geometry import Axis
from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.sizing import as_images, statistics_bytes, warps_that_fit
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import MAX_COUNT, Plan
from minidl_cupy.tuning.problem import INPUT, WEIGHT, Epilogue, Problem

_HEADER = header("kernels/conv/window/fprop.cuh")
_TILES_N, _WARPGROUPS = (16, 32, 64), (2, 3, 4, 5)
_MOST_ELEMENTS, _MOST_OUT_CHANNELS, _MOST_REGISTERS = 96, 256, 240
_OFFERED = 3


class Layer(NamedTuple):
    problem: Problem
    batch: int
    y: Axis
    x: Axis
    window: Scope
    origin: int  # where the first column's window starts in its row

    @property
    def steps(self) -> int:
        return ceil_div(self.batch * self.x.output, _HEADER.WGMMA_M) * self.y.output


class Schedule(NamedTuple):
    tile_n: int
    warpgroups: int
    warpgroup_steps: int
    grid: tuple[int, int]


def _layer_of(problem: Problem) -> Layer | None:
    geometry, (batch, axes) = problem.geometry, as_images(problem.geometry)
    if (
        geometry.groups > 1
        or geometry.out_channels % 8
        or len(axes) > 2
        or any(axis.span != axis.kernel for axis in axes)
    ):
        return None
    (y, x), channels, itemsize = axes, geometry.in_channels, problem.dtype.itemsize
    leading, elements = x.before * channels % 2, x.kernel * channels
    origin = -(x.before * channels + leading) * itemsize
    words = math.gcd(x.stride * channels * itemsize, x.input * channels * itemsize, origin, 16) // 4
    longest_row = (x.input + x.before + abs(x.after) + x.stride) * channels * itemsize
    is_small = leading + elements <= _MOST_ELEMENTS and geometry.out_channels <= _MOST_OUT_CHANNELS
    if not (words and is_small and y.stride <= y.kernel and max(longest_row, batch * x.output) <= MAX_COUNT // 2):
        return None
    return Layer(problem, batch, y, x, _HEADER.Window(y.kernel, y.stride, elements, leading, words), origin)


def _registers(layer: Layer, epilogue: Epilogue, tile_n: int) -> int:
    held = 2 * layer.window.OCTETS * (layer.y.kernel + layer.y.stride) + tile_n // 2
    fused = tile_n * 3 // 4 * epilogue.gathers_statistics + (16 + tile_n // 2) * (epilogue.operations > 2)
    return held + fused + tile_n // 8 + 32


def _schedules(layer: Layer, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Schedule]:
    channels = layer.problem.geometry.out_channels
    for tile_n, warpgroups in itertools.product(_TILES_N, _WARPGROUPS):
        n_tiles, registers = ceil_div(channels, tile_n), _registers(layer, epilogue, tile_n)
        is_needed = tile_n == _TILES_N[0] or tile_n < 2 * channels
        if is_needed and registers <= _MOST_REGISTERS and 4 * warpgroups <= warps_that_fit(registers):
            steps = ceil_div(layer.steps, max(gpu.sm_count // n_tiles, 1) * warpgroups)
            yield Schedule(tile_n, warpgroups, steps, (ceil_div(layer.steps, steps * warpgroups), n_tiles))


def _cost(layer: Layer, gpu: DeviceProperties, epilogue: Epilogue, schedule: Schedule) -> Cost:
    """A step takes the longer of its instructions and one warpgroup's latency. Memory bounds the whole."""
    cost, window, n = CostModel("window", gpu), layer.window, schedule.tile_n // _HEADER.MMA_N
    octets, steps, warpgroups = window.R * window.OCTETS, schedule.warpgroup_steps, schedule.warpgroups
    loads = window.WIDE_OCTETS // window.WIDE + window.OCTETS - window.WIDE_OCTETS
    work = cost(step=1, wgmma=octets * n, moved_octet=octets, load=window.STRIDE * loads)
    work += cost(loaded_octet=window.STRIDE * window.OCTETS, stored_fragment=n) + n * epilogue.cost(cost)
    chain = cost(step_latency=1, lone_work=work)
    restarts = steps // layer.y.output + (layer.y.output % steps > 0)
    busy = steps * longest(warpgroups * work, chain, sharpness=3) + cost(restart=restarts)
    filter_loads = octets * n * (2 - window.WORDS_IN_FILTER)
    start = cost(launch=1, first_load=window.R * loads * warpgroups, filter_load=filter_loads)
    start += cost(filter_turn=filter_loads / warpgroups)
    return start + longest(busy, cost(memory=cost.streaming(layer.problem.moved_bytes)), sharpness=4)


def _plan(layer: Layer, epilogue: Epilogue, schedule: Schedule, cost: Cost) -> Plan:
    (problem, batch, y, x, window, origin), (tile_n, warpgroups, steps, grid) = layer, schedule
    operation = _HEADER.Fprop(problem.dtype, window, tile_n, warpgroups, epilogue.type)
    pixel_bytes = problem.geometry.in_channels * problem.dtype.itemsize
    params = Fields(input=INPUT, weight=WEIGHT, epilogue=epilogue.params, out_channels=problem.geometry.out_channels)
    params.update(height=y.input, row_bytes=x.input * pixel_bytes, out_height=y.output, out_width=x.output)
    params.update(columns=batch * x.output, top=y.before, column_bytes=x.stride * pixel_bytes)
    params.update(origin=origin, warpgroup_steps=steps)
    shared_bytes = max(operation.SharedStorage.size, operation.THREADS // 8 * statistics_bytes(epilogue, 8))
    launch = Launch(Kernel("conv_window", operation, waits_itself=True), grid, operation.THREADS, params, shared_bytes)
    return Plan(f"window:{warpgroups}x{tile_n}", (launch,), cost, statistics_slots=grid[0])


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    # A lane would wait for an epilogue's loads at every step.
    serves = gpu.has.wgmma and problem.dtype.itemsize == 2 and problem.conv_pass == "forward" and not epilogue.fetches
    if serves and (layer := _layer_of(problem)):
        costed = [(each, _cost(layer, gpu, epilogue, each)) for each in _schedules(layer, gpu, epilogue)]
        for schedule, cost in sorted(costed, key=lambda each: each[1].cycles)[:_OFFERED]:
            yield _plan(layer, epilogue, schedule, cost)
