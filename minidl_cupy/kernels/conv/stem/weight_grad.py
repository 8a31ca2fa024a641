"""Plans for weight_grad.cuh."""

from collections.abc import Iterator

from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import WARP, Kernel, Launch, ceil_div, round_up
from minidl_cupy.kernels.conv.split_k import partial_bytes, split_count, with_split_k
from minidl_cupy.kernels.conv.stem.layer import Layer, blocks_by_registers, even_parts
from minidl_cupy.kernels.conv.stem.patches import Patches, Slots, patch_choices
from minidl_cupy.tuning.plan import Plan, memory_us
from minidl_cupy.tuning.problem import OUTPUT, WORKSPACE

_HEADER = header("kernels/conv/stem/weight_grad.cuh")
_MAX_GROUPS = 5


class Tiling:
    """A warp sums 16 `tiles` channels by 16 `groups` slots, and `slices` warps cover all the slots."""

    def __init__(self, layer: Layer, patches: Patches, warps: int, tiles: int, groups: int, stages: int) -> None:
        self.layer, self.patches = layer, patches
        self.warps, self.tiles, self.groups, self.stages = warps, tiles, groups, stages
        self.slices = ceil_div(patches.slots.count, 16 * groups)
        self.sharers = warps // self.slices
        self.slabs = ceil_div(layer.out_channels, 16 * tiles)
        self.tile_pixels = round_up(patches.pixels, 32 // layer.itemsize)
        stage_bytes = self.tile_pixels * (16 * tiles + 8) * layer.itemsize + patches.nbytes
        shares_bytes = 4 * self.sharers * 16 * tiles * (16 * groups * self.slices | 16)
        self.shared_bytes = max(4 * self.tile_pixels + stages * stage_bytes, shares_bytes)
        self.min_blocks = blocks_by_registers(warps, 8 * tiles * groups + 4 * tiles + 4 * groups + 56)
        resident = layer.resident_blocks(self.min_blocks, self.shared_bytes) * layer.gpu.sm_count
        self.splits = split_count(layer.problem, min(patches.tiles, resident // self.slabs))

    @property
    def kernel_us(self) -> float:
        layer, patches, sm_count = self.layer, self.patches, self.layer.gpu.sm_count
        steps = self.tile_pixels * layer.itemsize // 32
        reads = self.groups * (4 if patches.slots.whole_words else 8)
        step = 2 * reads + 4 * self.tiles + 0.64 * self.groups * self.tiles + 1.9
        copies = 9.2 * patches.copies + 16 * steps * self.tiles / layer.gradient_unit + 38 * self.warps
        throughput = ceil_div(patches.tiles * self.slabs, sm_count) * (steps * self.slices * step + copies)
        chain = ceil_div(steps, self.sharers) * (3.2 * step + 33) + 11 * copies / self.warps
        latency = ceil_div(patches.tiles, self.splits) * (chain + 39 / (self.stages - 1))
        # Nothing overlaps the first tile's arrival, the work on the last one, or the adding up.
        blocks = ceil_div(self.splits * self.slabs, sm_count)
        finish = (
            0.13 * chain + 21 * steps * self.tiles * blocks + self.groups * self.tiles * (27 * self.warps * blocks + 26)
        )
        # Memory idles at each barrier, unless other tiles are on their way.
        idle = ceil_div(patches.tiles, self.splits) * 220 / (blocks * (self.stages - 1)) ** 2
        return layer.kernel_us(810 + finish + idle + 0.4 * latency, throughput, latency)

    @property
    def estimate_us(self) -> float:
        return self.kernel_us + memory_us(1.5 * self.splits * partial_bytes(self.layer.problem), self.layer.gpu)

    def plan(self) -> Plan:
        layer, problem = self.layer, self.layer.problem
        shape = (self.patches.layout, layer.gradient_unit, self.warps, self.tiles, self.groups, self.stages)
        operation = _HEADER.StemWeightGrad(problem.dtype, *shape, self.min_blocks)
        kernel = Kernel("conv_stem_weight_grad", operation)
        sizes = (layer.out_channels, self.slices, self.sharers, self.tile_pixels)
        arguments = (self.patches.arguments, OUTPUT, WORKSPACE, *sizes)
        launch = Launch(kernel, (self.splits, self.slabs), self.warps * WARP, arguments, self.shared_bytes)
        name = f"stem:{self.patches.name}-{self.warps}x{16 * self.tiles}x{16 * self.groups}-{self.stages}"
        return with_split_k(problem, layer.gpu, Plan(name, (launch,), self.kernel_us), self.splits)


def tilings(layer: Layer) -> Iterator[Tiling]:
    slots = Slots(layer)
    all_tiles, all_groups = ceil_div(layer.out_channels, 16), ceil_div(slots.count, 16)
    for patches in patch_choices(layer, slots):
        for tiles in dict.fromkeys(even_parts(all_tiles, most) for most in (4, 2)):
            for warps in (4, 8):
                for groups in dict.fromkeys(ceil_div(all_groups, slices) for slices in (1, 2, 4, warps)):
                    if groups <= _MAX_GROUPS:
                        for stages in (2, 4):
                            yield Tiling(layer, patches, warps, tiles, groups, stages)
