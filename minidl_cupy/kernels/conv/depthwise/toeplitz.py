"""Plans for toeplitz.cuh and hankel.cuh: large filters at stride 1, in 16-bit types, on tensor cores."""

from collections.abc import Iterator

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Fields, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.depthwise.images import ImagePass
from minidl_cupy.kernels.conv.sizing import MAX_GRID_Y, even_part
from minidl_cupy.kernels.conv.split_k import with_split_k
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import WEIGHT, WORKSPACE, Epilogue

_TOEPLITZ, _HANKEL = header("kernels/conv/depthwise/toeplitz.cuh"), header("kernels/conv/depthwise/hankel.cuh")
_MIN_TAPS, _MAX_FILTER_SIDE = 25, 31
_OFFERED = 2
_TILE_CHANNELS = (32, 16, 8)


class Block:
    """An SM runs 16 warps: as two blocks if their planes fit, so that one's barriers hide behind the other's work."""

    def __init__(self, images: ImagePass, gpu: DeviceProperties, storage: Scope, rows: int, columns: int) -> None:
        self.images, self.gpu, self.channels = images, gpu, storage.CHANNELS
        self.resident = min(2, gpu.blocks_that_fit(storage.size))
        self.warps = min(16 // max(self.resident, 1), self.channels)
        height = images.y.source if images.is_wgrad else images.y.result
        self.tiling = images.tiling(height, even_part(height, rows), even_part(images.x.result, columns))

    def thread_loads(self, layout: Scope) -> int:
        """How many of a plane's vectors each thread moves."""
        return ceil_div(layout.VECTORS * self.channels // 8, self.warps * WARP)

    def grid(self, waves: int = 1) -> tuple[int, int]:
        channel_tiles = ceil_div(self.images.channels, self.channels)
        most = max(waves * self.resident * self.gpu.sm_count // channel_tiles, 1)
        return channel_tiles, even_part(self.tiling.tiles, min(most, MAX_GRID_Y))

    def cost(self, vectors: int, mmas: float, early: bool = True) -> Cost:
        """`vectors` are moved and `mmas` issued for each channel of a tile. Without `early` loads, less overlaps."""
        cost, (channel_tiles, blocks) = CostModel("depthwise_toeplitz", self.gpu), self.grid()
        sm_tiles = ceil_div(channel_tiles * blocks, self.gpu.sm_count) * ceil_div(self.tiling.tiles, blocks)
        tile = cost(tile=1, plane_vector=vectors) + self.channels * cost(mma=mmas, vector=vectors)
        total = cost(launch=1) + longest(cost(memory=cost.streaming(self.images.nbytes)), sm_tiles * tile)
        return total if early else cost(late_loads=total) if self.resident > 1 else cost(lone_late_loads=total)


def plans(images: ImagePass, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    y, x = images.y, images.x
    if not gpu.has.mma_k16 or images.itemsize != 2 or images.channels % 8 or images.problem.splits:
        return
    if max(y.down, y.up, x.down, x.up) > 1 or images.taps < _MIN_TAPS or max(y.taps, x.taps) > _MAX_FILTER_SIDE:
        return
    if images.is_wgrad:
        found = [_hankel(images, gpu, rows, channels) for rows in (14, 16, 28) for channels in _TILE_CHANNELS]
    else:
        found = [_toeplitz(images, gpu, epilogue, rows, channels) for rows in (16, 32) for channels in _TILE_CHANNELS]
    yield from sorted(filter(None, found), key=lambda plan: plan.estimate_us)[:_OFFERED]


def _toeplitz(images: ImagePass, gpu: DeviceProperties, epilogue: Epilogue, rows: int, channels: int) -> Plan | None:
    y, x, widest = images.y, images.x, max(images.x.source, images.x.result)
    columns = 16 if widest <= 16 else 32
    depth, across = rows // 8, columns // 8
    whole_rows = widest <= columns  # then a tile needs no halo across, and so no MMAs on the padding
    margin, shift = (0, x.padding) if whole_rows else (x.padding, 0)
    low, high = -ceil_div(shift, 8), ceil_div(x.taps - 1 - shift, 8)
    panels = across if whole_rows else across + high
    storage = _TOEPLITZ.ToeplitzStorage(y.taps, x.taps, depth, panels, channels)
    if not (block := Block(images, gpu, storage, rows, columns)).resident:
        return None
    # Early loads need registers, and pay where they cover much of a tile. Otherwise a second wave evens the SMs out.
    has_registers = gpu.has.tma and not (gpu.has.extra_registers or epilogue.is_fused)  # before TMA they spill too
    early = has_registers and block.thread_loads(storage.Layout) <= (3 if whole_rows else 2)
    grid = block.grid(waves=1 if early or epilogue.gathers_statistics else 2)
    shape = {"R": y.taps, "S": x.taps, "DEPTH": depth, "ACROSS": across, "Band": _TOEPLITZ.Band(panels, low, high)}
    options = {"CHANNELS": channels, "WARPS": block.warps, "BLOCKS": block.resident, "EARLY": early}
    operation = _TOEPLITZ.ToeplitzFpropDgrad(images.problem.dtype, **shape, **options, Epilogue=epilogue.type)
    params = Fields(source=images.source, weight=WEIGHT, flip=images.is_dgrad, epilogue=epilogue.params)
    params.update(height=y.result, width=x.result, channels=images.channels, tiling=block.tiling)
    params.update(pad_top=y.padding, margin=margin, shift=shift)
    launch = Launch(Kernel("conv_depthwise_toeplitz", operation), grid, operation.THREADS, params, storage.size)
    mmas = y.taps * depth * across * min(panels, high - low + 2) / 4
    cost = block.cost(storage.Layout.VECTORS + rows * across, mmas, early)
    cost += images.nbytes / gpu.sm_count * epilogue.cost(CostModel("depthwise_toeplitz", gpu))
    return Plan(f"depthwise:toeplitz-{rows}x{columns}x{channels}", (launch,), cost, statistics_slots=grid[1])


def _hankel(images: ImagePass, gpu: DeviceProperties, rows: int, channels: int) -> Plan | None:
    y, x = images.y, images.x
    wide, columns = 1 if x.taps <= 8 else 2 if x.taps <= 16 else 4, 16 if x.result <= 16 else 32
    stacked = _HANKEL.STACKED_ROWS(wide)
    storage = _HANKEL.HankelStorage(ceil_div(y.taps + stacked - 1, _HANKEL.MMA_N), wide, rows, columns, channels)
    block, fragments = Block(images, gpu, storage, rows, columns), storage.M_FRAGMENTS * storage.N_FRAGMENTS
    too_many_accumulators = channels > block.warps and channels // block.warps * fragments > 4
    too_many_loads = gpu.has.extra_registers and channels > block.warps
    if not block.resident or too_many_accumulators or too_many_loads:
        return None
    layouts, grid = (storage.InputLayout, storage.GradientLayout), block.grid()
    early = fragments == 1 and max(map(block.thread_loads, layouts)) == 1
    operation = _HANKEL.HankelWgrad(images.problem.dtype, storage, block.warps, BLOCKS=block.resident, EARLY=early)
    params = Fields(input=images.source, gradient=images.gradient, workspace=WORKSPACE, channels=images.channels)
    params.update(filter_height=y.taps, filter_width=x.taps, pad_top=y.padding, pad_left=x.padding, tiling=block.tiling)
    launch = Launch(Kernel("conv_depthwise_hankel", operation), grid, operation.THREADS, params, storage.size)
    mmas = rows / stacked * storage.K_WORDS / 2 * fragments
    cost = block.cost(sum(layout.VECTORS for layout in layouts), mmas, early)
    plan = Plan(f"depthwise:hankel-{rows}x{columns}x{channels}", (launch,), cost)
    return with_split_k(images.problem, gpu, plan, grid[1] * stacked, overhangs=True)
