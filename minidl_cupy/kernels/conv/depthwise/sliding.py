"""Plans for sliding.cuh: small filters, held in registers."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Fields, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.depthwise.images import ImageAxis, ImagePass, Tiling
from minidl_cupy.kernels.conv.depthwise.thread_map import LINE_BYTES, ThreadMap, map_threads
from minidl_cupy.kernels.conv.sizing import (
    MAX_GRID_Y,
    MAX_REGISTERS,
    SCHEDULERS,
    even_part,
    statistics_bytes,
    warps_that_fit,
)
from minidl_cupy.kernels.conv.split_k import partial_bytes, split_count, with_split_k
from minidl_cupy.kernels.kit.split_k import reduction_cost
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import WEIGHT, WORKSPACE, Epilogue

_HEADER = header("kernels/conv/depthwise/sliding.cuh")
_MAX_FILTER_SIDE, _MAX_WARPS = 32, 20
_OFFERED = 3
# A thread's channels and columns. A strided dgrad needs an even count of columns.
_THREAD_TILES = ((4, 2), (4, 4), (4, 7), (2, 4), (2, 7), (1, 4), (1, 7))


def _axis_type(axis: ImageAxis, phase: int = 0) -> Scope:
    return _HEADER.SlidingAxis(axis.taps, axis.down, axis.up, phase)


class Window:
    """What one thread holds."""

    def __init__(self, images: ImagePass, epilogue: Epilogue, width: int, columns: int) -> None:
        self.images, self.width, self.columns, self.epilogue = images, width, columns, epilogue
        window = _HEADER.SlidingWindow(images.problem.dtype, width, columns, _axis_type(images.y), _axis_type(images.x))
        self.open_rows, self.step_loads = window.OPEN_ROWS, images.y.down * window.SOURCE_COLUMNS
        words = ceil_div(width * images.itemsize, 4)
        registers = width * (images.taps + self.open_rows * columns) + (width + words) * self.step_loads
        if images.is_wgrad:
            registers += words * columns + 36
        else:
            registers += width + 30 + epilogue.is_fused * (5 * width + words * columns * images.y.up + 4)
            registers += width * epilogue.operations // 4  # what long arithmetic holds on the way
        self.resident_threads = min(warps_that_fit(registers), _MAX_WARPS) * WARP * (registers <= MAX_REGISTERS)

    def steps(self, rows: int) -> int:
        return ceil_div(rows + self.open_rows - 1, self.images.y.up)

    def instructions(self, rows: int) -> float:
        """Down a tile of `rows` rows."""
        products = self.images.taps / (self.images.x.up * self.images.y.up)
        per_row = self.columns * (self.width * (products + 0.5 + self.epilogue.operations) + 5)
        return 100 + rows * per_row + self.steps(rows) * (35 + self.step_loads * (4 + self.width))


class Schedule(NamedTuple):
    window: Window
    threads: ThreadMap
    tiling: Tiling
    blocks: int  # for each tile of channels
    resident: int  # blocks in an SM
    shared_bytes: int

    def cost(self, gpu: DeviceProperties) -> Cost:
        """The longest of memory traffic, instruction issue and one warp's latency."""
        cost, window, threads, rows = CostModel("depthwise_sliding", gpu), self.window, self.threads, self.tiling.rows
        images, tiles = window.images, ceil_div(self.tiling.tiles, self.blocks * threads.rows)  # of one thread
        sm_blocks = ceil_div(threads.channel_tiles * self.blocks, gpu.sm_count)  # of the busiest SM
        imbalance = sm_blocks * tiles * threads.rows * gpu.sm_count / (self.tiling.tiles * threads.channel_tiles)
        streaming = cost.streaming(images.nbytes) * imbalance**0.6
        if images.y.up > 1 and tiles == 1:  # it mostly writes, which is faster when the SMs work near each other
            memory = cost(writing_memory=streaming, writing_tile_row=streaming * rows)
        else:  # each tile starts with nothing in flight
            memory = cost(memory=streaming, tile_start=streaming * min(tiles, 2) / 2 / rows)
        pixel_bytes = images.channels * images.itemsize
        if window.width * images.itemsize < 8 and pixel_bytes > LINE_BYTES and pixel_bytes % LINE_BYTES:
            memory = cost(straddled_line=memory)
        instructions, warps = window.instructions(rows), ceil_div(sm_blocks * threads.threads, SCHEDULERS * WARP)
        issue = cost(instruction=warps * tiles * instructions, filter_element=warps * window.width * images.taps)
        latency = cost(tile_latency=1, step_latency=window.steps(rows), lone_instruction=instructions)
        # Each vector of a fused result has addresses of its own, and each row's loads their wait.
        if window.epilogue.is_fused:
            fetches, vectors = window.epilogue.fetches, warps * tiles * rows * window.columns
            issue += cost(fused_vector=vectors, fetched_vector=vectors * fetches)
            latency += cost(fetch_latency=window.steps(rows) * fetches)
        waves = max(sm_blocks / self.resident, 1)
        return cost(launch=1) + longest(memory, issue, waves * tiles * latency, sharpness=3)


def plans(images: ImagePass, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    if max(images.y.taps, images.x.taps) > _MAX_FILTER_SIDE or (images.problem.splits or 1) > MAX_GRID_Y:
        return
    if images.batch % epilogue.samples or epilogue.samples > MAX_GRID_Y:
        return
    split_bytes = partial_bytes(images.problem)

    def cycles(schedule: Schedule) -> float:
        reduction = reduction_cost(schedule.blocks * split_bytes, gpu).cycles if images.is_wgrad else 0
        return schedule.cost(gpu).cycles + reduction

    shapes = [shape for shape in _THREAD_TILES if images.channels % shape[0] == shape[1] % images.x.up == 0]
    windows = [Window(images, epilogue, *shape) for shape in shapes]
    best = [min(_schedules(window, gpu, epilogue), key=cycles, default=None) for window in windows]
    for schedule in sorted(filter(None, best), key=cycles)[:_OFFERED]:
        yield _plan(schedule, gpu, epilogue)


def _schedules(window: Window, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Schedule]:
    images, width, height, samples = window.images, window.width, window.images.y.result, epilogue.samples
    heights = {ceil_div(height, parts) for parts in (1, 2, 3)} | {even_part(height, 1 << i) for i in range(6)}
    # The filters pass through shared memory, and at the end each thread's accumulators or statistics.
    ending_bytes = width * images.taps * 4 if images.is_wgrad else statistics_bytes(epilogue, width)
    for thread_count in (128, 256):
        threads = map_threads(images.channels, width, images.itemsize, thread_count)
        shared_bytes = max(threads.columns * width * images.taps * images.itemsize, threads.threads * ending_bytes)
        resident = min(window.resident_threads // threads.threads, gpu.shared_bytes // shared_bytes)
        # Each block of wgrad or of statistics leaves a partial result to add up, so those blocks are persistent.
        wave = max(resident * gpu.sm_count // threads.channel_tiles, 1)
        most = wave if images.is_wgrad else 3 * wave if epilogue.gathers_statistics else MAX_GRID_Y
        for rows in sorted(heights) if resident else ():
            tiling = images.tiling(height, rows, window.columns)
            needed = ceil_div(tiling.tiles // samples, threads.rows)
            for wanted in sorted({even_part(needed, max(limit // samples, 1)) for limit in (wave, most)}):
                blocks = split_count(images.problem, wanted) if images.is_wgrad else wanted * samples
                yield Schedule(window, threads, tiling, blocks, resident, shared_bytes)


def _plan(schedule: Schedule, gpu: DeviceProperties, epilogue: Epilogue) -> Plan:
    window, threads, tiling, blocks, _, shared_bytes = schedule
    images, y, x, cost = window.images, window.images.y, window.images.x, schedule.cost(gpu)
    shape = {"WIDTH": window.width, "COLUMNS": window.columns, "Y": _axis_type(y), "X": _axis_type(x, x.padding % x.up)}
    shape |= {"MAX_THREADS": window.resident_threads}
    prefetch_steps = 3 - y.down - images.is_wgrad  # the more that a step loads, the less there is to gain by it
    source = Fields(images=images.source, pad_top=y.padding, pad_left=x.padding, prefetch_steps=prefetch_steps)
    params = Fields(source=source, threads=threads, tiling=tiling)
    if images.is_wgrad:
        kernel = Kernel("conv_depthwise_sliding_weight_grad", _HEADER.SlidingWgrad(images.problem.dtype, **shape))
        params.update(gradient=images.gradient, workspace=WORKSPACE)
        cost += CostModel("depthwise_sliding", gpu)(reduced_accumulator=window.width * images.taps)
    else:
        operation = _HEADER.SlidingFpropDgrad(images.problem.dtype, **shape, Epilogue=epilogue.type)
        kernel = Kernel("conv_depthwise_sliding", operation)
        params.update(weight=WEIGHT, flip=images.is_dgrad, height=y.result, width=x.result, epilogue=epilogue.params)
        params.update(samples=epilogue.samples, tiling=tiling._replace(tiles=tiling.tiles // epilogue.samples))
    launch = Launch(kernel, (threads.channel_tiles, blocks), threads.threads, params, shared_bytes)
    plan = Plan(f"depthwise:sliding-{window.width}x{window.columns}", (launch,), cost)
    if images.is_wgrad:
        return with_split_k(images.problem, gpu, plan, blocks, overhangs=x.result % window.columns > 0)
    return plan._replace(statistics_slots=blocks)
