"""Plans for dgrad.cuh."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.kernel import WARP, Fields, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.sizing import even_part
from minidl_cupy.kernels.conv.stem.layer import Layer, blocks_by_registers
from minidl_cupy.tuning.cost import Cost, CostModel
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import OUTPUT, WEIGHT

_HEADER = header("kernels/conv/stem/dgrad.cuh")
_MAX_WARPS, _MAX_K_STEPS = 8, 16
_MAX_EXTENT = 16  # of the filter's width and of the strides, over which the kernel is unrolled
_MAX_OWN_RESULTS = 64  # that a thread stores for one stage
_MAX_HELD_REGISTERS, _OTHER_REGISTERS = 168, 56  # the held ones are weights and accumulators
_PIPELINES = ((2, 4), (2, 3), (4, 2), (1, 4), (2, 2))  # the rows in a stage, and the stages


class Block(NamedTuple):
    """The template's arguments, in its order."""

    k_steps: int
    warp_n: int
    warps_n: int
    warps_m: int
    rows: int
    stages: int

    def held_registers(self, shape: Scope) -> int:
        return self.warp_n // _HEADER.MMA_N * shape.DEPTH * (2 * self.k_steps + 4)


class Tiling:
    """`shape` is a FilterShape."""

    def __init__(self, layer: Layer, shape: Scope, block: Block, blocks_per_sm: int) -> None:
        y, x = layer.y, layer.x
        self.layer, self.shape, self.block = layer, shape, block
        self.warps, self.tile_m = block.warps_m * block.warps_n, _HEADER.MMA_M * block.warps_m
        # A tile that is not the whole row may start anywhere within a stride.
        widest = self.tile_m * x.stride if x.output <= self.tile_m else (self.tile_m - shape.TAPS) * x.stride + 1
        self.tile_width = even_part(x.input, widest)
        self.tiles_across = ceil_div(x.input, self.tile_width)
        tile_n = block.warp_n * block.warps_n
        storage = _HEADER.DgradStorage(self.tile_m, tile_n, block.k_steps, block.rows, block.stages)
        targets = ceil_div(self.tile_m * x.stride, self.warps * WARP // layer.in_channels)
        self.shared_bytes, self.own_results = storage.size, targets * block.rows * y.stride
        registers = block.held_registers(shape) + 4 * targets + 2 * block.rows * y.stride + _OTHER_REGISTERS
        self.min_blocks = min(blocks_by_registers(self.warps, registers), layer.gpu.has.blocks_of(self.warps * WARP))
        resident = min(blocks_per_sm, layer.resident_blocks(self.min_blocks, self.shared_bytes)) * layer.gpu.sm_count
        self.first_row, self.end_row = y.before // y.stride, ceil_div(y.input + y.before, y.stride)
        rows = self.end_row - self.first_row
        self.tile_rows = ceil_div(rows, max(1, resident // (layer.batch * self.tiles_across)))
        self.tiles_down = ceil_div(rows, self.tile_rows)
        self.tiles = layer.batch * self.tiles_down * self.tiles_across
        self.blocks = min(self.tiles, resident)

    def cost(self) -> Cost:
        layer, shape, block, sm_count, warps = self.layer, self.shape, self.block, self.layer.gpu.sm_count, self.warps
        cost, n_fragments = CostModel("stem_dgrad", layer.gpu), block.warp_n // _HEADER.MMA_N
        trips, mmas = ceil_div(self.tile_rows + shape.DEPTH - 1, block.rows), shape.DEPTH * n_fragments * block.k_steps
        stores, a_fragments = layer.y.stride * self.tile_width * layer.in_channels / WARP, block.warps_m * block.k_steps
        row = warps * cost(mma=mmas, a_fragment=block.k_steps, finished_fragment=n_fragments)
        row += cost(store=stores, overlap=stores * shape.TAPS, copy=a_fragments / layer.gradient_alignment)
        trip = block.rows * row + cost(warp=warps)
        throughput = ceil_div(self.tiles, sm_count) * trips * trip
        chain = cost(lone_warp=trip / warps, load_latency=1 / (block.stages - 1), barrier=1)
        latency = ceil_div(self.tiles, self.blocks) * (trips + 1) * chain
        filters = cost(filter_fragment=mmas * warps * ceil_div(self.blocks, sm_count), filter_latency=mmas)
        # Memory idles at each barrier, unless other rows are on their way.
        waiting = cost(idle=trips * block.rows * a_fragments / (block.stages - 1) ** 2, exposed_latency=latency)
        return layer.launch_cost(cost, filters + waiting, throughput, latency)

    def plan(self) -> Plan:
        layer, block, epilogue, y, x = self.layer, self.block, self.layer.epilogue, self.layer.y, self.layer.x
        shape = (self.shape, layer.gradient_alignment, *block)
        operation = _HEADER.Dgrad(layer.problem.dtype, *shape, BLOCKS=self.min_blocks, Epilogue=epilogue.type)
        params = Fields(gradient=OUTPUT, weight=WEIGHT, out_channels=layer.out_channels, epilogue=epilogue.params)
        params.update(height=y.input, width=x.input, out_height=y.output, out_width=x.output)
        params.update(pad_top=y.before, pad_left=x.before, first_row=self.first_row, end_row=self.end_row)
        params.update(tiles=self.tiles, tiles_down=self.tiles_down, tiles_across=self.tiles_across)
        params.update(tile_rows=self.tile_rows, tile_width=self.tile_width)
        kernel = Kernel("conv_stem_input_grad", operation, waits_itself=True)
        launch = Launch(kernel, (self.blocks,), operation.THREADS, params, self.shared_bytes)
        name = f"stem:{self.tile_rows}x{self.tile_m}-{block.warps_n}x{block.warp_n}-{block.stages}x{block.rows}"
        return Plan(name, (launch,), self.cost(), statistics_slots=self.blocks * epilogue.gathers_statistics)


def tilings(layer: Layer) -> Iterator[Tiling]:
    y, x, k_steps = layer.y, layer.x, ceil_div(layer.out_channels * layer.itemsize, _HEADER.K_STEP_BYTES)
    if max(y.dilation, x.dilation) > 1 or k_steps > _MAX_K_STEPS or max(x.kernel, x.stride, y.stride) > _MAX_EXTENT:
        return
    shape, mma_n = _HEADER.FilterShape(layer.in_channels, y.kernel, x.kernel, y.stride, x.stride), _HEADER.MMA_N
    widths = dict.fromkeys(mma_n * ceil_div(shape.LAYER_SIZE, mma_n * warps) for warps in range(1, _MAX_WARPS + 1))
    for warp_n, warps_m, pipeline in itertools.product(widths, (1, 2, 4, 8), _PIPELINES):
        block = Block(k_steps, warp_n, ceil_div(shape.LAYER_SIZE, warp_n), warps_m, *pipeline)
        needed = warps_m == 1 or 8 * warps_m < x.output
        if needed and warps_m * block.warps_n <= _MAX_WARPS and block.held_registers(shape) <= _MAX_HELD_REGISTERS:
            choices = (Tiling(layer, shape, block, blocks_per_sm) for blocks_per_sm in (1, 2, 4, 8, 16))
            distinct = {tiling.tile_rows: tiling for tiling in choices}.values()
            yield from (tiling for tiling in distinct if tiling.own_results <= _MAX_OWN_RESULTS)
