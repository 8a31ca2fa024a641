"""Plans for sliding.cuh: small filters, held in registers."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.depthwise.flat import Flat, Patches, Slide, cut, even_share
from minidl_cupy.kernels.conv.depthwise.team import LINE_BYTES, MAX_GRID_ROWS, Team, form_team
from minidl_cupy.kernels.conv.split_k import partial_bytes, split_count, with_split_k
from minidl_cupy.tuning.plan import CYCLES_PER_US, Plan, longest, memory_us
from minidl_cupy.tuning.problem import WEIGHT, WORKSPACE, Epilogue

_HEADER = header("kernels/conv/depthwise/sliding.cuh")
_MAX_FILTER_SIDE = 32
_PLAN_COUNT = 3
# (channels, columns) of a thread. A strided input gradient needs an even count of columns.
_STRIPS = ((4, 2), (4, 4), (4, 7), (2, 4), (2, 7), (1, 4), (1, 7))
# How many threads an SM holds, by the registers that each may use.
_RESIDENT_THREADS = {96: 640, 128: 512, 168: 384, 255: 256}


class Strip(NamedTuple):
    """What one thread holds."""

    flat: Flat
    width: int
    columns: int

    @property
    def open_rows(self) -> int:
        return ceil_div(self.flat.y.taps, self.flat.y.down)

    @property
    def loads(self) -> int:
        """Of source pixels, in one step."""
        x = self.flat.x
        return self.flat.y.down * (((self.columns - 1) * x.down + x.taps - 1) // x.up + 1)

    def resident_threads(self, epilogue: Epilogue) -> int:
        """0 if the strip does not fit a thread's registers."""
        words = ceil_div(self.width * self.flat.problem.dtype.itemsize, 4)
        registers = self.width * (self.flat.taps + self.open_rows * self.columns + self.loads) + words * self.loads
        if self.flat.is_weight_grad:
            registers += words * self.columns + 36
        else:
            registers += (
                self.width + 30 + epilogue.is_fused * (5 * self.width + words * self.columns * self.flat.y.up + 4)
            )
        return next((threads for limit, threads in _RESIDENT_THREADS.items() if registers <= limit), 0)

    def steps(self, rows: int) -> int:
        return ceil_div(rows + self.open_rows - 1, self.flat.y.up)

    def instructions(self, rows: int) -> float:
        """Down a patch of `rows` rows."""
        products = self.flat.taps / (self.flat.x.up * self.flat.y.up)
        per_row = self.columns * (self.width * (products + 0.5) + 5)
        return 100 + rows * per_row + self.steps(rows) * (35 + self.loads * (4 + self.width))


class Schedule(NamedTuple):
    strip: Strip
    team: Team
    patches: Patches
    slots: int  # blocks for each slab
    resident: int  # blocks in an SM
    shared_bytes: int

    def time_us(self, gpu: DeviceProperties) -> float:
        """Fitted to measurements: a soft maximum of memory traffic, instruction issue and one warp's latency."""
        strip, team, patches = self.strip, self.team, self.patches
        turns = ceil_div(patches.total, self.slots * team.workers)
        blocks = ceil_div(team.slabs * self.slots, gpu.sm_count)  # of the busiest SM
        imbalance = blocks * turns * team.workers * gpu.sm_count / (patches.total * team.slabs)
        instructions, cells = strip.instructions(patches.rows), strip.width * strip.flat.taps
        memory = 1.1 * memory_us(strip.flat.problem.nbytes, gpu) * imbalance**0.6
        if strip.flat.y.up > 1 and turns == 1:  # it mostly writes, which is faster when the SMs work near each other
            memory *= 0.9 + 0.002 * patches.rows
        else:
            memory *= 0.98 + (0.5 if turns == 1 else 1) / patches.rows  # each patch starts with nothing in flight
        itemsize = strip.flat.problem.dtype.itemsize
        pixel_bytes = team.channels * itemsize
        if strip.width * itemsize < 8 and pixel_bytes > LINE_BYTES and pixel_bytes % LINE_BYTES:
            memory *= 1.15  # each warp's short run straddles two cache lines
        issue = 1.5 * ceil_div(blocks * team.threads, 4 * WARP) * (turns * instructions + 11 * cells)
        latency = max(blocks / self.resident, 1) * turns * (280 * strip.steps(patches.rows) + 770 + 1.5 * instructions)
        return 0.7 + longest(memory, issue / CYCLES_PER_US, latency / CYCLES_PER_US, sharpness=3)


def plans(flat: Flat, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    if max(flat.y.taps, flat.x.taps) > _MAX_FILTER_SIDE or (flat.problem.splits or 1) > MAX_GRID_ROWS:
        return

    def cost_us(schedule: Schedule) -> float:
        partials = schedule.slots * partial_bytes(flat.problem) * flat.is_weight_grad
        return schedule.time_us(gpu) + memory_us(1.5 * partials, gpu)

    strips = [Strip(flat, *shape) for shape in _STRIPS if not flat.channels % shape[0] and not shape[1] % flat.x.up]
    best = [min(_schedules(strip, gpu, epilogue), key=cost_us, default=None) for strip in strips]
    for schedule in sorted(filter(None, best), key=cost_us)[:_PLAN_COUNT]:
        yield _plan(schedule, gpu, epilogue)


def _schedules(strip: Strip, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Schedule]:
    flat, itemsize = strip.flat, strip.flat.problem.dtype.itemsize
    height = flat.y.result
    heights = {ceil_div(height, parts) for parts in (1, 2, 3)} | {even_share(height, 1 << i) for i in range(6)}
    max_threads = strip.resident_threads(epilogue)
    for threads in (128, 256) if max_threads else ():
        team = form_team(flat.channels, strip.width, itemsize, threads)
        filter_bytes = team.columns * strip.width * flat.taps * itemsize
        shared_bytes = max(filter_bytes, team.statistics_bytes(epilogue))
        shared_bytes = team.reduction_bytes(flat.taps) if flat.is_weight_grad else shared_bytes
        resident = min(max_threads // team.threads, gpu.shared_bytes // shared_bytes)
        # Each slot of a weight gradient or of statistics is a partial result to add up, so those blocks loop instead.
        wave = max(resident * gpu.sm_count // team.slabs, 1)
        most_slots = wave if flat.is_weight_grad else 3 * wave if epilogue.gathers_statistics else MAX_GRID_ROWS
        for rows in sorted(heights) if resident else ():
            patches = cut(flat.batch, height, flat.x.result, rows, strip.columns)
            for slots in sorted({even_share(ceil_div(patches.total, team.workers), n) for n in (wave, most_slots)}):
                count = split_count(flat.problem, slots) if flat.is_weight_grad else slots
                yield Schedule(strip, team, patches, count, resident, shared_bytes)


def _slide_type(slide: Slide, phase: int) -> Scope:
    return _HEADER.Slide(slide.taps, slide.down, slide.up, phase)


def _prefetch_steps(flat: Flat) -> int:
    """The more that a step loads by itself, the less there is to gain from asking ahead."""
    return 3 - flat.y.down - flat.is_weight_grad


def _plan(schedule: Schedule, gpu: DeviceProperties, epilogue: Epilogue) -> Plan:
    strip, team, patches, slots, _, shared_bytes = schedule
    flat, y, x = strip.flat, strip.flat.y, strip.flat.x
    slides = (_slide_type(y, 0), _slide_type(x, x.padding % x.up))
    shape = (flat.problem.dtype, strip.width, strip.columns, *slides, strip.resident_threads(epilogue))
    source = (flat.source_images, y.padding, x.padding, _prefetch_steps(flat))
    name, grid = f"depthwise:sliding-{strip.width}x{strip.columns}", (team.slabs, slots)
    if flat.is_weight_grad:
        kernel = Kernel("conv_depthwise_sliding_weight_grad", _HEADER.SlidingWeightGrad(*shape))
        arguments = (source, flat.gradient_images, WORKSPACE, team.arguments, patches.arguments)
        launch = Launch(kernel, grid, team.threads, arguments, shared_bytes)
        estimate_us = schedule.time_us(gpu) + 0.03 * strip.width * flat.taps
        overhangs = x.result % strip.columns > 0
        return with_split_k(flat.problem, gpu, Plan(name, (launch,), estimate_us), slots, overhangs)
    launch = Launch(
        Kernel("conv_depthwise_sliding", _HEADER.SlidingConv(*shape, epilogue.type)),
        grid,
        team.threads,
        (source, WEIGHT, flat.flips_filter, y.result, x.result, team.arguments, patches.arguments, epilogue.params),
        shared_bytes,
    )
    return Plan(name, (launch,), schedule.time_us(gpu), statistics_slots=slots)
