"""Plans for input_grad.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import WARP, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.stem.layer import Layer, blocks_by_registers, even_parts
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import OUTPUT, WEIGHT

_HEADER = header("kernels/conv/stem/input_grad.cuh")
_MAX_WARPS = 8
_MAX_STEPS = 16
_MAX_EXTENT = 16  # of the filter's width and of the strides, over which the kernel is unrolled
_MAX_OWN_RESULTS = 64  # that a thread writes for one group of rows
_MAX_HELD_REGISTERS = 168  # of weights and sums
_OTHER_REGISTERS = 56


class Filter:
    """The filter as `depth` layers of `layer_cells` columns, each `steps` multiplications long."""

    def __init__(self, layer: Layer) -> None:
        vertical, horizontal = layer.vertical, layer.horizontal
        self.depth = ceil_div(vertical.kernel, vertical.stride)
        self.taps = ceil_div(horizontal.kernel, horizontal.stride)
        self.layer_cells = vertical.stride * horizontal.kernel * layer.in_channels
        self.steps = ceil_div(layer.out_channels * layer.itemsize, 32)
        self.tile_registers = self.depth * (2 * self.steps + 4)


class Block(NamedTuple):
    """`slices` x `strips` warps, each with 8 `tiles` columns by 16 pixels, and a pipeline of `stages` x `rows` rows."""

    tiles: int
    slices: int
    strips: int
    rows: int
    stages: int


class Tiling:
    def __init__(self, layer: Layer, weights: Filter, block: Block, blocks_per_sm: int) -> None:
        vertical, horizontal = layer.vertical, layer.horizontal
        self.layer, self.weights, self.block = layer, weights, block
        self.warps, pixels = block.slices * block.strips, 16 * block.strips
        # A segment that is not the whole row may start anywhere within a stride.
        whole_row = horizontal.output <= pixels
        widest = pixels * horizontal.stride if whole_row else (pixels - weights.taps) * horizontal.stride + 1
        self.segment_width = even_parts(horizontal.input, widest)
        self.segments = ceil_div(horizontal.input, self.segment_width)
        self.targets = vertical.stride * self.segment_width * layer.in_channels
        gradient_bytes = block.stages * pixels * (32 * weights.steps + 16)
        sums_bytes = 2 * 4 * 8 * block.tiles * block.slices * (pixels + 12)
        self.shared_bytes = block.rows * (gradient_bytes + sums_bytes)
        own_targets = ceil_div(pixels * horizontal.stride, self.warps * WARP // layer.in_channels)
        self.own_results = own_targets * block.rows * vertical.stride
        registers = block.tiles * weights.tile_registers + 4 * own_targets + 2 * block.rows * vertical.stride
        self.min_blocks = blocks_by_registers(self.warps, registers + _OTHER_REGISTERS)
        self.resident = min(blocks_per_sm, layer.resident_blocks(self.min_blocks, self.shared_bytes))
        self.first_row = vertical.before // vertical.stride
        self.end_row = ceil_div(vertical.input + vertical.before, vertical.stride)
        rows, slots = self.end_row - self.first_row, self.resident * layer.gpu.sm_count
        self.band_rows = ceil_div(rows, max(1, slots // (layer.batch * self.segments)))
        self.bands = ceil_div(rows, self.band_rows)
        self.tiles = layer.batch * self.bands * self.segments
        self.blocks = min(self.tiles, slots)

    @property
    def estimate_us(self) -> float:
        layer, weights, block, sm_count = self.layer, self.weights, self.block, self.layer.gpu.sm_count
        trips = ceil_div(self.band_rows + weights.depth - 1, block.rows)
        products = weights.depth * block.tiles * weights.steps
        multiplying = self.warps * (0.66 * products + 1.2 * weights.steps + 1.3 * block.tiles)
        writing = self.targets / WARP * (5.5 + 0.72 * weights.taps)
        copying = 26 * block.strips * weights.steps / layer.gradient_unit
        trip = block.rows * (multiplying + writing + copying) + 20 * self.warps
        throughput = ceil_div(self.tiles, sm_count) * trips * trip
        chain = 2.4 * trip / self.warps + 67 / (block.stages - 1) + 52
        latency = ceil_div(self.tiles, self.blocks) * (trips + 1) * chain
        blocks = ceil_div(self.blocks, sm_count)
        filters = products * (13 * blocks * self.warps + 7.2)
        # Memory idles at each barrier, unless other rows are on their way.
        idle = trips * 5.2 * block.rows * block.strips * weights.steps / (block.stages - 1) ** 2
        return layer.kernel_us(720 + filters + idle + 1.7 * latency, throughput, latency)

    def plan(self) -> Plan:
        layer, weights, block, epilogue = self.layer, self.weights, self.block, self.layer.epilogue
        vertical, horizontal = layer.vertical, layer.horizontal
        sizes = (layer.in_channels, vertical.kernel, horizontal.kernel, vertical.stride, horizontal.stride)
        shape = (_HEADER.FilterShape(*sizes), layer.gradient_unit, weights.steps, *block, self.min_blocks)
        operation = _HEADER.StemInputGrad(layer.problem.dtype, *shape, epilogue.type)
        kernel = Kernel("conv_stem_input_grad", operation)
        arguments = (
            *(OUTPUT, WEIGHT),
            *(vertical.input, horizontal.input, vertical.output, horizontal.output, layer.out_channels),
            *(vertical.before, horizontal.before),
            *(self.tiles, self.first_row, self.end_row, self.band_rows),
            *(self.bands, self.segments, self.segment_width),
            epilogue.params,
        )
        launch = Launch(kernel, (self.blocks,), self.warps * WARP, arguments, self.shared_bytes)
        name = f"stem:{self.band_rows}x{16 * block.strips}-{block.slices}x{8 * block.tiles}-{block.stages}x{block.rows}"
        slots = self.blocks if epilogue.gathers_statistics else 0
        return Plan(name, (launch,), self.estimate_us, statistics_slots=slots)


def _blocks(layer: Layer, weights: Filter) -> Iterator[Block]:
    all_tiles = ceil_div(weights.layer_cells, 8)
    for tiles in dict.fromkeys(ceil_div(all_tiles, slices) for slices in range(1, _MAX_WARPS + 1)):
        slices = ceil_div(all_tiles, tiles)
        if tiles * weights.tile_registers <= _MAX_HELD_REGISTERS:
            for strips in (1, 2, 4, 8):
                needed = strips == 1 or 8 * strips < layer.horizontal.output
                if needed and slices * strips <= _MAX_WARPS:
                    for rows, stages in ((2, 4), (2, 3), (4, 2)):
                        yield Block(tiles, slices, strips, rows, stages)


def tilings(layer: Layer) -> Iterator[Tiling]:
    weights = Filter(layer)
    vertical, horizontal = layer.vertical, layer.horizontal
    extent = max(horizontal.kernel, horizontal.stride, vertical.stride)
    if vertical.dilation == horizontal.dilation == 1 and weights.steps <= _MAX_STEPS and extent <= _MAX_EXTENT:
        for block in _blocks(layer, weights):
            choices = (Tiling(layer, weights, block, blocks_per_sm) for blocks_per_sm in (1, 2, 4, 8, 16))
            distinct = {tiling.band_rows: tiling for tiling in choices}.values()
            yield from (tiling for tiling in distinct if tiling.own_results <= _MAX_OWN_RESULTS)
