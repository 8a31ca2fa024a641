"""Plans for toeplitz.cuh and hankel.cuh: large filters at stride 1, in 16-bit types, on tensor cores."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.depthwise.flat import Flat, Patches, cut, even_share
from minidl_cupy.kernels.conv.depthwise.team import MAX_GRID_ROWS
from minidl_cupy.kernels.conv.split_k import with_split_k
from minidl_cupy.tuning.plan import CYCLES_PER_US, Plan, longest, memory_us
from minidl_cupy.tuning.problem import WEIGHT, WORKSPACE, Epilogue

_HEADER = header("kernels/conv/depthwise/toeplitz.cuh")
_HANKEL = header("kernels/conv/depthwise/hankel.cuh")
_MIN_TAPS, _MAX_FILTER_SIDE = 25, 31
_PLAN_COUNT = 2
_SLAB_CHANNELS = (32, 16, 8)
_UNIT_BYTES = 16
_MMA_CYCLES = 1.7  # of a whole SM


class Block(NamedTuple):
    """An SM runs 16 warps: as two blocks if their planes fit, so that one's barriers hide behind the other's work."""

    channels: int
    shared_bytes: int
    resident: int

    @property
    def warps(self) -> int:
        return min(16 // self.resident, self.channels)

    def turns(self, units: int) -> int:
        """How many units of a plane each thread moves."""
        return ceil_div(units * self.channels // 8, self.warps * WARP)

    def grid(self, flat: Flat, gpu: DeviceProperties, patches: Patches, waves: int = 1) -> tuple[int, int]:
        slabs = ceil_div(flat.channels, self.channels)
        most = max(waves * self.resident * gpu.sm_count // slabs, 1)
        return slabs, even_share(patches.total, min(most, MAX_GRID_ROWS))

    def time_us(self, flat: Flat, gpu: DeviceProperties, patches: Patches, units: int, products: float) -> float:
        """Fitted to measurements. `units` are moved, and `products` issued, for each channel of each patch."""
        slabs, slots = self.grid(flat, gpu, patches)
        patches_in_sm = ceil_div(slabs * slots, gpu.sm_count) * ceil_div(patches.total, slots)
        cycles = self.channels * (_MMA_CYCLES * products + 0.45 * units) + 2.5 * units + 800
        return 1.5 + longest(memory_us(flat.problem.nbytes, gpu), patches_in_sm * cycles / CYCLES_PER_US)


def plans(flat: Flat, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    y, x, problem = flat.y, flat.x, flat.problem
    if gpu.architecture < 80 or problem.dtype.itemsize != 2 or flat.channels % 8 or problem.splits:
        return
    if max(y.down, y.up, x.down, x.up) > 1 or flat.taps < _MIN_TAPS or max(y.taps, x.taps) > _MAX_FILTER_SIDE:
        return
    if flat.is_weight_grad:
        found = [_hankel_plan(flat, gpu, rows, channels) for rows in (14, 16, 28) for channels in _SLAB_CHANNELS]
    else:
        found = [_toeplitz_plan(flat, gpu, epilogue, rows, size) for rows in (16, 32) for size in _SLAB_CHANNELS]
    yield from sorted(filter(None, found), key=lambda plan: plan.estimate_us)[:_PLAN_COUNT]


def _block(channels: int, units: int, gpu: DeviceProperties) -> Block | None:
    shared_bytes = units * _UNIT_BYTES
    resident = min(2, gpu.blocks_that_fit(shared_bytes))
    return Block(channels, shared_bytes, resident) if resident else None


def _toeplitz_plan(flat: Flat, gpu: DeviceProperties, epilogue: Epilogue, rows: int, channels: int) -> Plan | None:
    y, x = flat.y, flat.x
    widest = max(x.source, x.result)
    columns = 16 if widest <= 16 else 32
    depth, across = rows // 8, columns // 8
    # A patch as wide as the image needs no border, and so no products with the padding.
    whole_rows = widest <= columns
    margin = 0 if whole_rows else x.padding
    shift = x.padding - margin
    low, high = -ceil_div(shift, 8), ceil_div(x.taps - 1 - shift, 8)
    blocks = across if whole_rows else across + high
    units = blocks * depth * ceil_div(rows + y.taps - 1, depth)
    tile_units = max(channels * units + 8, channels // 8 * flat.taps)  # the filters pass through the planes
    block = _block(channels, tile_units + channels // 4 * (y.taps * (x.taps + 2) + 1), gpu)
    if block is None:
        return None
    patches = cut(flat.batch, y.result, x.result, even_share(y.result, rows), even_share(x.result, columns))
    # Early loads need registers, and pay where they cover much of a patch. Otherwise a second wave evens the SMs out.
    has_registers = gpu.architecture >= 90 and not epilogue.is_fused
    early = has_registers and block.turns(units) <= (3 if whole_rows else 2)
    grid = block.grid(flat, gpu, patches, waves=1 if early or epilogue.gathers_statistics else 2)
    shape = (y.taps, x.taps, depth, across, _HEADER.Band(blocks, low, high), channels, block.warps)
    operation = _HEADER.ToeplitzConv(flat.problem.dtype, *shape, block.resident, early, epilogue.type)
    sizes = (flat.flips_filter, y.result, x.result, flat.channels, y.padding, margin, shift)
    launch = Launch(
        Kernel("conv_depthwise_toeplitz", operation),
        grid,
        block.warps * WARP,
        (flat.source_images, WEIGHT, *sizes, patches.arguments, epilogue.params),
        block.shared_bytes,
    )
    products = y.taps * depth * across * min(blocks, high - low + 2) / 4
    estimate_us = block.time_us(flat, gpu, patches, units + rows * across, products)
    return Plan(f"depthwise:toeplitz-{rows}x{columns}x{channels}", (launch,), estimate_us, statistics_slots=grid[1])


def _plane_units(rows: int, blocks: int, period: int) -> int:
    """`RowLayout::UNITS`."""
    packed = ceil_div(rows, period) * blocks
    return packed if period == 1 else period * ((packed + 3) // 8 * 8 + 4)


def _hankel_plan(flat: Flat, gpu: DeviceProperties, rows: int, channels: int) -> Plan | None:
    y, x = flat.y, flat.x
    wide = 1 if x.taps <= 8 else 2 if x.taps <= 16 else 4
    stacked = 2 if wide == 1 else 1
    tall, columns = ceil_div(y.taps + stacked - 1, 8), 16 if x.result <= 16 else 32
    run, tiles = columns // 8, ceil_div(wide, 2) * tall
    planes = (_plane_units(rows, run + wide, stacked), _plane_units(rows + 8 * tall - stacked, run, tall))
    block = _block(channels, channels * sum(planes) + 16, gpu)
    if block is None or (channels > block.warps and channels // block.warps * tiles > 4):  # too many sums for a warp
        return None
    patches = cut(flat.batch, y.source, x.result, even_share(y.source, rows), even_share(x.result, columns))
    grid = block.grid(flat, gpu, patches)
    early = tiles == 1 and block.turns(max(planes)) == 1
    shape = (tall, wide, rows, columns, channels, block.warps, block.resident, early)
    operation = _HANKEL.HankelWeightGrad(flat.problem.dtype, *shape)
    sizes = (flat.channels, y.taps, x.taps, y.padding, x.padding)
    launch = Launch(
        Kernel("conv_depthwise_hankel", operation),
        grid,
        block.warps * WARP,
        (flat.source_images, flat.gradient_images, WORKSPACE, *sizes, patches.arguments),
        block.shared_bytes,
    )
    estimate_us = block.time_us(flat, gpu, patches, sum(planes), rows / stacked * run / 2 * tiles)
    estimate_us *= 1 if early else 1.1 if block.resident > 1 else 1.25  # with less overlap
    plan = Plan(f"depthwise:hankel-{rows}x{columns}x{channels}", (launch,), estimate_us)
    return with_split_k(flat.problem, gpu, plan, grid[1] * stacked, overhangs=True)
