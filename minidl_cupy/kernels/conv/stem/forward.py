"""Plans for forward.cuh."""

import math
from collections.abc import Iterator

from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import WARP, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.stem.layer import Layer, blocks_by_registers
from minidl_cupy.kernels.conv.stem.patches import Patches, Slots, patch_choices
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import WEIGHT

_HEADER = header("kernels/conv/stem/forward.cuh")
_STATISTICS_BYTES = 4096  # enough for publish_statistics


class Tiling:
    """A warp multiplies 16 `strips` pixels by the block's 8 `tiles` channels."""

    def __init__(self, layer: Layer, patches: Patches, warps: int, strips: int, tiles: int) -> None:
        self.layer, self.patches, self.warps, self.strips, self.tiles = layer, patches, warps, strips, tiles
        self.steps = ceil_div(patches.slots.count * layer.itemsize, 32)
        self.slabs = ceil_div(layer.out_channels, 8 * tiles)
        fixed_bytes = 8 * tiles * (4 + 32 * self.steps + 16) + 8 * self.steps * 16
        statistics_registers = 8 * tiles if layer.epilogue.gathers_statistics else 0
        spare = 48 if layer.gpu.architecture < 120 else 64  # the compiler needs more for sm_120
        self.min_blocks = blocks_by_registers(warps, max(4 * (strips + 1) * tiles + spare, 96) + statistics_registers)
        # Where every tile can have a block of its own, nothing needs a second patch.
        for stages in (1, 2):
            self.shared_bytes = max(fixed_bytes + stages * patches.nbytes, _STATISTICS_BYTES)
            resident = layer.resident_blocks(self.min_blocks, self.shared_bytes) * layer.gpu.sm_count
            self.workers = min(patches.tiles, max(resident // self.slabs, 1))
            if self.workers == patches.tiles:
                break

    @property
    def estimate_us(self) -> float:
        layer, patches, sm_count = self.layer, self.patches, self.layer.gpu.sm_count
        turns = ceil_div(patches.pixels, 16 * self.strips)
        reads = self.strips * (4 if patches.slots.whole_words else 8)
        step = 1 * reads + 0.75 * self.tiles + 1.5 * self.strips * self.tiles
        turn = self.steps * step + 2.9 * self.strips * self.tiles * layer.itemsize + 17
        copies = 15 * patches.copies + 31 * self.warps
        throughput = ceil_div(patches.tiles * self.slabs, sm_count) * (turns * turn + copies)
        chain = ceil_div(turns, self.warps) * (3.5 * turn + 110) + 7.2 * copies / self.warps + 100
        latency = ceil_div(patches.tiles, self.workers) * chain
        blocks = ceil_div(self.workers * self.slabs, sm_count)
        filters = self.steps * self.tiles * (15 * blocks + 37 / self.warps)
        # While a block waits for its patch, only other blocks keep the SM busy.
        waiting = ceil_div(patches.tiles, self.workers) * 87 / blocks**2 + 0.62 * patches.copies * blocks
        return layer.kernel_us(1600 + filters + waiting, throughput, latency)

    def plan(self) -> Plan:
        layer, epilogue = self.layer, self.layer.epilogue
        width = min(layer.gradient_unit // layer.itemsize, 2 * self.tiles)
        shape = (self.patches.layout, self.steps, self.warps, self.strips, self.tiles, width, self.min_blocks)
        operation = _HEADER.StemForward(layer.problem.dtype, *shape, epilogue.type)
        kernel = Kernel("conv_stem_forward", operation)
        sizes = (layer.out_channels, self.slabs)
        arguments = (self.patches.arguments, WEIGHT, *sizes, epilogue.params)
        launch = Launch(kernel, (self.workers * self.slabs,), self.warps * WARP, arguments, self.shared_bytes)
        name = f"stem:{self.patches.name}-{self.warps}x{16 * self.strips}x{8 * self.tiles}"
        slots = self.workers if epilogue.gathers_statistics else 0
        return Plan(name, (launch,), self.estimate_us, statistics_slots=slots)


def tilings(layer: Layer) -> Iterator[Tiling]:
    # Unaligned channels are stored in many small columns, each with registers of its own.
    most_tiles = min(8, max(2, 2 * math.gcd(layer.out_channels, 4)))
    for patches in patch_choices(layer, Slots(layer)):
        for strips, tiles in ((2, 2), (2, 4), (4, 4), (2, 8), (4, 8)):
            fits = strips * tiles <= 16 or not layer.epilogue.gathers_statistics
            if fits and (tiles == 2 or (tiles <= most_tiles and 4 * tiles < layer.out_channels)):
                for warps in (4, 8):
                    yield Tiling(layer, patches, warps, strips, tiles)
