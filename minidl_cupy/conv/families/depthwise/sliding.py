"""Plans for sliding.cuh: small filters, held in registers."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.conv.families.depthwise.flat import Flat, Patches, Slide, cut
from minidl_cupy.conv.families.depthwise.team import MAX_GRID_ROWS, WARP, Team, form_team
from minidl_cupy.conv.plan import CYCLES_PER_US, LAUNCH_US, Plan, memory_us
from minidl_cupy.conv.problem import WEIGHT, WORKSPACE, Epilogue
from minidl_cupy.conv.split_sum import split_count, with_split_sum
from minidl_cupy.runtime.device import DeviceFacts
from minidl_cupy.runtime.kernel import Kernel, Launch, ceil_div, include, instantiate

_HEADER = include("conv/depthwise/sliding.cuh")
_THREADS = 128
_MAX_FILTER_SIDE = 32
# How many threads an SM holds, by the registers that each may use.
_RESIDENT_THREADS = {96: 640, 128: 512, 168: 384, 255: 256}
_STEP_LATENCY_CYCLES = 700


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

    def registers(self, epilogue: Epilogue) -> int:
        problem = self.flat.problem
        words = ceil_div(self.width * problem.dtype.itemsize, 4)
        floats = self.width * (self.flat.taps + self.open_rows * self.columns + self.loads)
        if problem.conv_pass == "weight_grad":
            return floats + words * (self.loads + self.columns) + 36
        fused = (5 * self.width + words * self.columns + 4) * epilogue.gathers_statistics
        return floats + words * self.loads + self.width + fused + 30

    def instructions(self, rows: int) -> tuple[int, float]:
        """The steps down a patch of `rows` rows, and the instructions in them."""
        y, x = self.flat.y, self.flat.x
        steps = ceil_div(rows + self.open_rows - 1, y.up)
        per_row = self.columns * (self.width * (self.flat.taps / (x.up * y.up) + 0.5) + 5)
        return steps, 100 + rows * per_row + steps * (35 + self.loads * (4 + self.width))


def plans(flat: Flat, facts: DeviceFacts, epilogue: Epilogue) -> Iterator[Plan]:
    if max(flat.y.taps, flat.x.taps) > _MAX_FILTER_SIDE or (flat.problem.splits or 1) > MAX_GRID_ROWS:
        return
    widths = [width for width in (4, 2, 1) if flat.channels % width == 0]
    lengths = (2, 4, 8) if flat.x.up > 1 else (1, 2, 4, 7)
    strips = [Strip(flat, width, columns) for width in widths for columns in lengths]
    found = [plan for strip in strips if (plan := strip_plan(strip, facts, epilogue))]
    yield from sorted(found, key=lambda plan: plan.estimate_us)[:3]


def _time_us(strip: Strip, team: Team, patches: Patches, slots: int, resident: int, facts: DeviceFacts) -> float:
    flat = strip.flat
    steps, instructions = strip.instructions(patches.rows)
    turns = ceil_div(patches.total, slots * team.workers)
    blocks = ceil_div(team.slabs * slots, facts.sm_count)
    per_warp = turns * instructions + 4 * strip.width * flat.taps + 150
    issue = blocks * team.threads / (4 * WARP) * per_warp / 0.8
    latency = ceil_div(blocks, resident) * (turns * steps + 2) * max(_STEP_LATENCY_CYCLES, 1.5 * instructions / steps)
    reread = 1 + 0.25 * (steps * flat.y.up / patches.rows - 1) * (patches.down > 1)
    times = (1.05 * reread * memory_us(flat.problem.nbytes, facts), max(issue, latency) / CYCLES_PER_US)
    return LAUNCH_US + sum(time**4 for time in times) ** 0.25


def _slide_type(slide: Slide, phase: int) -> str:
    return instantiate("Slide", slide.taps, slide.down, slide.up, phase)


def strip_plan(
    strip: Strip, facts: DeviceFacts, epilogue: Epilogue, prefetch: int = 2, force_rows: int = 0, threads: int = _THREADS, loose: bool = False
) -> Plan | None:
    flat, problem = strip.flat, strip.flat.problem
    y, x = flat.y, flat.x
    max_threads = next((count for limit, count in _RESIDENT_THREADS.items() if strip.registers(epilogue) <= limit), 0)
    if not max_threads:
        return None
    weight_grad = problem.conv_pass == "weight_grad"
    team = form_team(flat.channels, strip.width, problem.dtype.itemsize, threads)
    filter_bytes = team.columns * strip.width * flat.taps * problem.dtype.itemsize
    shared_bytes = team.reduction_bytes(flat.taps) if weight_grad else max(filter_bytes, team.statistics_bytes(epilogue))
    if shared_bytes > facts.shared_bytes or team.threads > max_threads:
        return None
    resident = min(max_threads // team.threads, facts.shared_bytes // shared_bytes)

    def schedule(rows: int) -> tuple[float, Patches, int]:
        patches = cut(flat.batch, y.result, x.result, rows, strip.columns)
        groups = ceil_div(patches.total, team.workers)
        slots = ceil_div(groups, ceil_div(groups, MAX_GRID_ROWS if loose else max(resident * facts.sm_count // team.slabs, 1)))
        slots = split_count(problem, slots) if weight_grad else slots
        return _time_us(strip, team, patches, slots, resident, facts), patches, slots

    heights = {ceil_div(y.result, parts) for parts in (1, 2, 3, 4, 6, 8)} | {min(y.result, 1 << i) for i in range(7)}
    estimate_us, patches, slots = min(map(schedule, [force_rows] if force_rows else heights))
    shape = (problem.dtype, strip.width, strip.columns, _slide_type(y, 0), _slide_type(x, x.padding % x.up), max_threads)
    source = (flat.source_images, y.padding, x.padding, prefetch)
    name = f"depthwise:sliding-{strip.width}x{strip.columns}"
    if weight_grad:
        kernel = Kernel("conv_depthwise_sliding_weight_grad", _HEADER, instantiate("SlidingWeightGrad", *shape))
        arguments = (source, flat.gradient_images, WORKSPACE, team.arguments, patches.arguments)
        launch = Launch(kernel, (team.slabs, slots), team.threads, arguments, shared_bytes)
        return with_split_sum(problem, facts, Plan(name, (launch,), estimate_us), slots)
    launch = Launch(
        Kernel("conv_depthwise_sliding", _HEADER + epilogue.prelude, instantiate("SlidingConv", *shape, epilogue.type)),
        (team.slabs, slots),
        team.threads,
        (source, WEIGHT, flat.flips_filter, y.result, x.result, team.arguments, patches.arguments, epilogue.arguments),
        shared_bytes,
    )
    return Plan(name, (launch,), estimate_us, statistics_slots=slots)
