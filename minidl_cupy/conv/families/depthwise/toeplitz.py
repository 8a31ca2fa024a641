"""Plans for toeplitz.cuh and hankel.cuh: large filters at stride 1, in 16-bit types, on tensor cores."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.conv.families.depthwise.flat import Flat, Patches, cut, even_share
from minidl_cupy.conv.families.depthwise.team import MAX_GRID_ROWS, WARP
from minidl_cupy.conv.plan import CYCLES_PER_US, LAUNCH_US, WORKSPACE_LIMIT, Plan, memory_us
from minidl_cupy.conv.problem import WEIGHT, WORKSPACE, Epilogue
from minidl_cupy.conv.split_sum import partial_bytes, with_split_sum
from minidl_cupy.runtime.device import DeviceFacts
from minidl_cupy.runtime.kernel import Kernel, Launch, ceil_div, include, instantiate

_MIN_TAPS, _MAX_FILTER_SIDE = 25, 31
_UNIT_BYTES = 16
_RESERVED_BYTES = 1024  # of shared memory, by the driver, for each block
_MMA_CYCLES = 0.9  # of a whole SM


class Blocking(NamedTuple):
    channels: int
    warps: int
    max_resident: int = 2
    early: bool = True
    spread: int = 1

    def resident(self, shared_bytes: int, facts: DeviceFacts) -> int:
        return min(self.max_resident, (facts.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES))


def plans(flat: Flat, facts: DeviceFacts, epilogue: Epilogue) -> Iterator[Plan]:
    y, x, problem = flat.y, flat.x, flat.problem
    if facts.architecture < 80 or problem.dtype.itemsize != 2 or flat.channels % 8 or problem.splits:
        return
    if max(y.down, y.up, x.down, x.up) > 1 or flat.taps < _MIN_TAPS or max(y.taps, x.taps) > _MAX_FILTER_SIDE:
        return
    blockings = (Blocking(32, 8, 2, False), Blocking(16, 8, 2, False), Blocking(8, 8, 2, False))
    if problem.conv_pass == "weight_grad":
        found = [hankel_plan(flat, facts, rows, blocking) for rows in (14, 16, 28, 32) for blocking in blockings]
    else:
        found = [toeplitz_plan(flat, facts, epilogue, depth, blocking) for depth in (2, 4) for blocking in blockings]
    yield from sorted(filter(None, found), key=lambda plan: plan.estimate_us)[:3]


def _slots(flat: Flat, facts: DeviceFacts, patches: Patches, blocking: Blocking, resident: int) -> int:
    most = max(blocking.spread * resident * facts.sm_count // ceil_div(flat.channels, blocking.channels), 1)
    return even_share(patches.total, min(most, MAX_GRID_ROWS))


def _time_us(
    flat: Flat, facts: DeviceFacts, patches: Patches, blocking: Blocking, resident: int, cycles: float
) -> float:
    """`cycles` is what one channel of one patch takes of an SM."""
    slots = _slots(flat, facts, patches, blocking, resident)
    blocks = ceil_div(ceil_div(flat.channels, blocking.channels) * slots, facts.sm_count)
    turns = ceil_div(patches.total, slots)
    busy_us = blocks * turns * blocking.channels * cycles / CYCLES_PER_US
    waiting_us = 1.5 * turns * ceil_div(blocks, resident)
    return (
        LAUNCH_US
        + 1
        + max(memory_us(flat.problem.nbytes, facts) * (1 + 4 / blocking.channels), busy_us + waiting_us / resident)
    )


def toeplitz_plan(
    flat: Flat, facts: DeviceFacts, epilogue: Epilogue, depth: int, blocking: Blocking, across: int = 0
) -> Plan | None:
    y, x = flat.y, flat.x
    widest = max(x.source, x.result)
    across = across or (1 if widest <= 16 else 2)
    # A patch as wide as the image needs no border, and so no products with the padding.
    whole_rows = widest <= 16 * across
    margin = 0 if whole_rows else x.padding
    shift = x.padding - margin
    low, high = -ceil_div(shift, 8), ceil_div(x.taps - 1 - shift, 8)
    blocks = 2 * across + (0 if whole_rows else high)
    units = blocks * depth * (8 + ceil_div(y.taps - 1, depth))
    shared_bytes = (blocking.channels * units + 8) * _UNIT_BYTES + blocking.channels * (y.taps * (x.taps + 2) + 1) * 4
    resident = blocking.resident(shared_bytes, facts)
    if not resident:
        return None
    patches = cut(flat.batch, y.result, x.result, even_share(y.result, 8 * depth), even_share(x.result, 16 * across))
    slots = _slots(flat, facts, patches, blocking, resident)
    shape = (
        y.taps,
        x.taps,
        depth,
        2 * across,
        instantiate("Band", blocks, low, high),
        blocking.channels,
        blocking.warps,
    )
    operation = instantiate("ToeplitzConv", flat.problem.dtype, *shape, resident, blocking.early, epilogue.type)
    sizes = (flat.flips_filter, y.result, x.result, flat.channels, y.padding, margin, shift)
    launch = Launch(
        Kernel("conv_depthwise_toeplitz", include("conv/depthwise/toeplitz.cuh") + epilogue.prelude, operation),
        (ceil_div(flat.channels, blocking.channels), slots),
        blocking.warps * WARP,
        (flat.source_images, WEIGHT, *sizes, patches.arguments, epilogue.arguments),
        shared_bytes,
    )
    products = y.taps * depth * across * min(blocks, high - low + 2) / 2
    moves = (units + 16 * depth * across) * (0.25 + 8 / blocking.channels)
    cycles = moves + max(products * _MMA_CYCLES, (y.taps + depth) * blocks + y.taps * (high - low + 1))
    name = f"depthwise:toeplitz-{8 * depth}x{16 * across}x{blocking.channels}"
    return Plan(name, (launch,), _time_us(flat, facts, patches, blocking, resident, cycles), statistics_slots=slots)


def _plane_units(rows: int, blocks: int, period: int) -> int:
    """`RowLayout::UNITS`."""
    packed = ceil_div(rows, period) * blocks
    return packed if period == 1 else period * ((packed + 3) // 8 * 8 + 4)


def hankel_plan(flat: Flat, facts: DeviceFacts, rows: int, blocking: Blocking) -> Plan | None:
    y, x, problem = flat.y, flat.x, flat.problem
    wide = 1 if x.taps <= 8 else 2 if x.taps <= 16 else 4
    stacked = 2 if wide == 1 else 1
    tall, columns = ceil_div(y.taps + stacked - 1, 8), 16 if x.result <= 16 else 32
    run, m_tiles = columns // 8, ceil_div(wide, 2)
    units = _plane_units(rows, run + wide, stacked) + _plane_units(rows + 8 * tall - stacked, run, tall)
    shared_bytes = (blocking.channels * units + 16) * _UNIT_BYTES
    resident = blocking.resident(shared_bytes, facts)
    if not resident or blocking.channels // blocking.warps * m_tiles * tall > 16 // resident:
        return None
    patches = cut(flat.batch, y.source, x.result, even_share(y.source, rows), even_share(x.result, columns))
    slots = _slots(flat, facts, patches, blocking, resident)
    if slots * stacked * partial_bytes(problem) > WORKSPACE_LIMIT:
        return None
    shape = (tall, wide, rows, columns, blocking.channels, blocking.warps, resident, int(blocking.early))
    operation = instantiate("HankelWeightGrad", problem.dtype, *shape)
    sizes = (flat.channels, y.taps, x.taps, y.padding, x.padding)
    launch = Launch(
        Kernel("conv_depthwise_hankel", include("conv/depthwise/hankel.cuh"), operation),
        (ceil_div(flat.channels, blocking.channels), slots),
        blocking.warps * WARP,
        (flat.source_images, flat.gradient_images, WORKSPACE, *sizes, patches.arguments),
        shared_bytes,
    )
    row_cycles = max(run / 2 * m_tiles * tall * _MMA_CYCLES, 2 * run + m_tiles)
    cycles = units * (0.25 + 8 / blocking.channels) + rows / stacked * row_cycles
    name = f"depthwise:hankel-{rows}x{columns}x{blocking.channels}"
    plan = Plan(name, (launch,), _time_us(flat, facts, patches, blocking, resident, cycles))
    return with_split_sum(problem, facts, plan, slots * stacked)
