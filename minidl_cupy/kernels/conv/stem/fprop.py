"""Plans for fprop.cuh."""

import itertools
import math
from collections.abc import Iterator

from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import WARP, Fields, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.stem.layer import Layer, blocks_by_registers
from minidl_cupy.kernels.conv.stem.patches import Patches, patch_choices
from minidl_cupy.tuning.cost import Cost, CostModel
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import WEIGHT

_HEADER = header("kernels/conv/stem/fprop.cuh")
_WARP_TILES = ((32, 16), (32, 32), (64, 32), (32, 64), (64, 64))
_STATISTICS_BYTES = 4096  # enough for publish_statistics


class Tiling:
    def __init__(self, layer: Layer, patches: Patches, warps: int, warp_m: int, tile_n: int) -> None:
        self.layer, self.patches, self.warps, self.warp_m, self.tile_n = layer, patches, warps, warp_m, tile_n
        self.k_steps = ceil_div(patches.entries * layer.itemsize, _HEADER.K_STEP_BYTES)
        self.n_tiles = ceil_div(layer.out_channels, tile_n)
        registers = max((warp_m + _HEADER.MMA_M) * tile_n // WARP + 48, 96)
        registers += 4 * (layer.itemsize == 4 and warp_m == 64)  # as ptxas reports
        registers += layer.gpu.has.extra_registers * min(tile_n // 16, 2)
        registers += min(layer.epilogue.operations // 2, 8)  # what long arithmetic holds on the way
        self.min_blocks = blocks_by_registers(warps, registers + tile_n * layer.epilogue.gathers_statistics)
        # Where every tile can have a block of its own, nothing needs a second stage.
        for stages in (1, 2):
            stages_end = _HEADER.FpropStorage(tile_n, self.k_steps).size + stages * patches.nbytes
            self.shared_bytes = max(stages_end, _STATISTICS_BYTES)
            resident = layer.resident_blocks(self.min_blocks, self.shared_bytes) * layer.gpu.sm_count
            self.blocks = min(patches.tiles, max(resident // self.n_tiles, 1))  # for each N tile
            if self.blocks == patches.tiles:
                break

    def cost(self) -> Cost:
        layer, patches, sm_count, k_steps = self.layer, self.patches, self.layer.gpu.sm_count, self.k_steps
        cost, m, n = CostModel("stem_fprop", layer.gpu), self.warp_m // _HEADER.MMA_M, self.tile_n // _HEADER.MMA_N
        warp_tiles, block_tiles = ceil_div(patches.pixels, self.warp_m), ceil_div(patches.tiles, self.blocks)
        sm_blocks = ceil_div(self.blocks * self.n_tiles, sm_count)
        k_step = cost(gather=m * patches.fragment_reads, b_fragment=n, mma=m * n)
        warp_tile = cost(warp_tile=1, stored_fragment_byte=m * n * layer.itemsize) + k_steps * k_step
        warp_tile += m * n * layer.epilogue.cost(cost)
        copies = cost(patch_copy=patches.warp_copies, warp=self.warps)
        throughput = ceil_div(patches.tiles * self.n_tiles, sm_count) * (warp_tiles * warp_tile + copies)
        trips = ceil_div(warp_tiles, self.warps)
        chain = cost(lone_warp=trips * warp_tile, warp_tile_latency=trips, lone_copy=copies / self.warps, barrier=1)
        filters = cost(filter_fragment=k_steps * n * sm_blocks, filter_latency=k_steps * n / self.warps)
        # While a block waits for its patch, only other blocks keep the SM busy.
        waiting = cost(idle=block_tiles / sm_blocks**2, first_copy=patches.warp_copies * sm_blocks)
        return layer.launch_cost(cost, filters + waiting, throughput, block_tiles * chain)

    def plan(self) -> Plan:
        layer, patches, epilogue = self.layer, self.patches, self.layer.epilogue
        tile = {"WARPS": self.warps, "WARP_M": self.warp_m, "TILE_N": self.tile_n}
        width = min(layer.gradient_alignment // layer.itemsize, self.tile_n // 4)
        options = {"K_STEPS": self.k_steps, "WIDTH": width, "BLOCKS": self.min_blocks}
        operation = _HEADER.Fprop(layer.problem.dtype, patches.layout, **tile, **options, Epilogue=epilogue.type)
        params = Fields(patches=patches.params(), weight=WEIGHT, epilogue=epilogue.params)
        params.update(out_channels=layer.out_channels, n_tiles=self.n_tiles)
        kernel, grid = Kernel("conv_stem_forward", operation, waits_itself=True), (self.blocks * self.n_tiles,)
        launch = Launch(kernel, grid, operation.THREADS, params, self.shared_bytes)
        name = f"stem:{patches.name}-{self.warps}x{self.warp_m}x{self.tile_n}"
        return Plan(name, (launch,), self.cost(), statistics_slots=self.blocks * epilogue.gathers_statistics)


def tilings(layer: Layer) -> Iterator[Tiling]:
    # Unaligned channels are stored through many small epilogue fragments, each with registers of its own.
    widest = 16 * math.gcd(layer.out_channels, 4)
    for patches, (warp_m, tile_n), warps in itertools.product(patch_choices(layer), _WARP_TILES, (4, 8)):
        fits = warp_m * tile_n <= 2048 or not layer.epilogue.gathers_statistics
        if fits and (tile_n == 16 or (tile_n <= widest and tile_n < 2 * layer.out_channels)):
            yield Tiling(layer, patches, warps, warp_m, tile_n)
