"""Plans for wgrad.cuh."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import Fields, Kernel, Launch, ceil_div, round_up
from minidl_cupy.kernels.conv.sizing import even_part
from minidl_cupy.kernels.conv.split_k import partial_bytes, split_count, with_split_k
from minidl_cupy.kernels.conv.stem.layer import Layer, blocks_by_registers
from minidl_cupy.kernels.conv.stem.patches import Patches, patch_choices
from minidl_cupy.kernels.kit.split_k import reduction_cost
from minidl_cupy.tuning.cost import Cost, CostModel
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import OUTPUT, WORKSPACE

_HEADER = header("kernels/conv/stem/wgrad.cuh")
_MAX_WARP_N, _MAX_WGMMA_WARP_N = 80, 48
_SWIZZLE_BYTES = 1024


class Block(NamedTuple):
    warps: int
    tile_m: int
    warp_n: int
    stages: int
    wgmma: bool


class Tiling:
    def __init__(self, layer: Layer, patches: Patches, block: Block) -> None:
        self.layer, self.patches = layer, patches
        warps, tile_m, warp_n, stages, wgmma = self.warps, self.tile_m, self.warp_n, self.stages, self.wgmma = block
        self.m_tiles = ceil_div(layer.out_channels, tile_m)
        self.warps_n = round_up(ceil_div(patches.entries, warp_n), 4 if wgmma else 1)
        self.warps_k = warps // self.warps_n
        at_once = _HEADER.BATCH_STEPS(warp_n, wgmma) * _HEADER.K_STEP_BYTES // layer.itemsize
        self.tile_pixels = round_up(patches.pixels, at_once)
        stage_bytes = self.tile_pixels * _HEADER.GRADIENT_PITCH(layer.problem.dtype, tile_m, wgmma) + patches.nbytes
        self.stage_bytes = stage_bytes = round_up(stage_bytes, _SWIZZLE_BYTES if wgmma else 1)
        staging_bytes = 4 * self.warps_k * tile_m * (warp_n * self.warps_n | _HEADER.STAGING_SKEW)
        self.shared_bytes = max(4 * self.tile_pixels + stages * stage_bytes, staging_bytes)
        operands = warp_n * at_once // 64 if wgmma else (tile_m + warp_n) // 4 + 16
        self.min_blocks = blocks_by_registers(warps, tile_m * warp_n // 32 + operands + 40)
        resident = layer.resident_blocks(self.min_blocks, self.shared_bytes) * layer.gpu.sm_count
        self.splits = split_count(layer.problem, min(patches.tiles, resident // self.m_tiles))

    def kernel_cost(self) -> Cost:
        layer, patches, sm_count, warps = self.layer, self.patches, self.layer.gpu.sm_count, self.warps
        cost, m, n_pairs = CostModel("stem_wgrad", layer.gpu), self.tile_m // 16, self.warp_n // 16
        k_steps, ahead = self.tile_pixels * layer.itemsize // _HEADER.K_STEP_BYTES, self.stages - 1
        block_tiles, sm_blocks = ceil_div(patches.tiles, self.splits), ceil_div(self.splits * self.m_tiles, sm_count)
        k_step = cost(k_step=1, gather=n_pairs * patches.fragment_reads, a_fragment=m, mma=2 * m * n_pairs)
        if self.wgmma:
            k_step = cost(k_step=1, gather=n_pairs * patches.fragment_reads, wgmma=2 * m * n_pairs)
        copies = cost(patch_copy=patches.warp_copies, copy=k_steps * m / layer.gradient_alignment, warp=warps)
        throughput = ceil_div(patches.tiles * self.m_tiles, sm_count) * (k_steps * self.warps_n * k_step + copies)
        trips = ceil_div(k_steps, self.warps_k)
        chain = cost(lone_warp=trips * k_step, k_step_latency=trips, lone_copy=copies / warps)
        latency = block_tiles * (chain + cost(load_latency=1 / ahead))
        # Nothing overlaps the first tile's arrival, the work on the last one, or the adding up.
        ends = cost(first_copy=k_steps * m * sm_blocks, last_tile=chain)
        ends += cost(staged_pair=m * n_pairs * warps * sm_blocks, staging_latency=m * n_pairs)
        # Memory idles at each barrier, unless other tiles are on their way.
        waiting = cost(idle=block_tiles / (sm_blocks * ahead) ** 2, exposed_latency=latency)
        return layer.launch_cost(cost, ends + waiting, throughput, latency)

    def cost(self) -> Cost:
        return self.kernel_cost() + reduction_cost(self.splits * partial_bytes(self.layer.problem), self.layer.gpu)

    def plan(self) -> Plan:
        layer, problem, patches = self.layer, self.layer.problem, self.patches
        tile = {"WARPS": self.warps, "TILE_M": self.tile_m, "WARP_N": self.warp_n, "STAGES": self.stages}
        layouts = {"Layout": patches.layout, "ALIGNMENT": layer.gradient_alignment}
        operation = _HEADER.Wgrad(problem.dtype, **layouts, **tile, BLOCKS=self.min_blocks, WGMMA=self.wgmma)
        params = Fields(patches=patches.params(), gradient=OUTPUT, workspace=WORKSPACE, out_channels=layer.out_channels)
        params.update(
            warps_n=self.warps_n, warps_k=self.warps_k, tile_pixels=self.tile_pixels, stage_bytes=self.stage_bytes
        )
        kernel = Kernel("conv_stem_weight_grad", operation, waits_itself=True)
        launch = Launch(kernel, (self.splits, self.m_tiles), operation.THREADS, params, self.shared_bytes)
        name = f"stem:{patches.name}-{self.warps}x{self.tile_m}x{self.warp_n}-{self.stages}" + "-wgmma" * self.wgmma
        return with_split_k(problem, layer.gpu, Plan(name, (launch,), self.kernel_cost()), self.splits)


def _warp_widths(patches: Patches, warp_counts: tuple[int, ...], most: int) -> list[int]:
    """A warp's entries, if so many warps share them out."""
    widths = dict.fromkeys(16 * ceil_div(patches.entries, 16 * count) for count in warp_counts)
    return [width for width in widths if width <= most]


def tilings(layer: Layer) -> Iterator[Tiling]:
    heights = dict.fromkeys(even_part(layer.out_channels, most, _HEADER.MMA_M) for most in (64, 32))
    for patches, tile_m, warps in itertools.product(patch_choices(layer), heights, (4, 8)):
        for warp_n, stages in itertools.product(_warp_widths(patches, (1, 2, 4, warps), _MAX_WARP_N), (2, 4)):
            yield Tiling(layer, patches, Block(warps, tile_m, warp_n, stages, False))
    if layer.gpu.has.wgmma and layer.itemsize == 2 and layer.gradient_alignment == 16:
        tile_m = 64 if layer.out_channels > 32 else 32
        for patches, warps, stages in itertools.product(patch_choices(layer), (4, 8, 12), (2, 3)):
            for warp_n in _warp_widths(patches, (4, warps), _MAX_WGMMA_WARP_N):
                yield Tiling(layer, patches, Block(warps, tile_m, warp_n, stages, True))
