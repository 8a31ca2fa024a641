"""The `rolling` family: narrow layers at stride 1, whose sums roll down a strip. README.md explains it."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Kernel, Launch, ceil_div, round_up
from minidl_cupy.kernels.conv.sizing import MAX_REGISTERS, SCHEDULERS, statistics_bytes, warps_that_fit
from minidl_cupy.kernels.conv.split_k import partial_bytes, with_split_k
from minidl_cupy.kernels.conv.strips import Cut, Stack, stack_of
from minidl_cupy.kernels.kit.split_k import reduction_cost
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

_FPROP_DGRAD, _WGRAD = (header(f"kernels/conv/rolling/{name}.cuh") for name in ("fprop_dgrad", "wgrad"))
_OCTET, _OCTET_BYTES = 8, 16
_MOST_WEIGHTS, _MOST_SHARERS, _MOST_TAPS = 96 * 64, 8, 5
_FEWEST_STAGES, _MOST_STAGES, _BYTES_IN_FLIGHT = 3, 8, 48 << 10
_OFFERED = 1000


class Layer(NamedTuple):
    """As in block.cuh."""

    planes: int
    r: int
    s: int
    sources: int
    results: int
    group: int


class Block(NamedTuple):
    layer: Layer
    bundles: int
    sharers: int
    stretches: int
    fragments: int
    uses_wgmma: bool

    @property
    def warps(self) -> int:
        return self.bundles * self.sharers * self.stretches

    @property
    def own(self) -> int:
        return self.layer.results // self.sharers

    @property
    def columns(self) -> int:
        return 16 * self.stretches * self.fragments

    def row_bytes(self, octets: int) -> int:
        return self.columns * self.bundles * octets * _OCTET_BYTES

    def pieces(self, octets: int) -> int:
        """Of a row, that one thread moves."""
        return ceil_div(self.columns, self.warps * WARP // (self.bundles * octets))

    @property
    def filter_bytes(self) -> int:
        planes, r, s, sources, results, _ = self.layer
        return self.bundles * (planes * r * s * sources * results + max(sources, results)) * _OCTET * _OCTET_BYTES

    def registers(self, is_wgrad: bool, epilogue: Epilogue) -> int:
        planes, r, s, sources, results, group = self.layer
        common = 34 + 2 * sources * (self.fragments + s - 1) + 2 * self.pieces(sources) + 2 * self.pieces(results)
        if is_wgrad:
            return common + 4 * ceil_div(r * self.own, 2) * (s * sources + self.fragments) + 12
        held = 4 * self.fragments * (sources % 2) * s if self.uses_wgmma else planes * r * s * sources * self.own
        drain = 4 * self.pieces(results) * (1 + epilogue.is_fused) + 30 * epilogue.is_fused + 8 * (group > 0)
        return common + held + 4 * self.fragments * r * self.own + 2 * self.own + drain + 10


class Schedule(NamedTuple):
    block: Block
    resident: int
    stages: int
    channel_tiles: int
    cut: Cut
    cost: Cost


def _layer_of(stack: Stack) -> tuple[Layer, int] | None:
    """And its count of bundles."""
    groups, taps = stack.problem.geometry.groups, (stack.z.taps, stack.y.taps, stack.x.taps)
    sources, results = (channels // groups for channels in stack.channels)
    if max(taps) > _MOST_TAPS or sources * results > _MOST_WEIGHTS:
        return None
    if sources == results and sources in (1, 2, 4) and groups * sources % _OCTET == 0:
        return Layer(*taps, 1, 1, sources), groups * sources // _OCTET
    if sources % _OCTET or results % _OCTET:
        return None
    return Layer(*taps, sources // _OCTET, results // _OCTET, 0), groups


def _blocks(layer: Layer, bundles: int, allows_wgmma: bool) -> Iterator[Block]:
    if allows_wgmma and layer.r * layer.results <= 32 and layer.sources * layer.results >= 4:
        for count, stretches, fragments in itertools.product((1, 2, 3, 4), (4, 8, 12), (1, 2)):
            if bundles % count == 0 and count * stretches <= 16:
                yield Block(layer, count, 1, stretches, fragments, True)
    sharings = [count for count in range(1, _MOST_SHARERS + 1) if layer.results % count == 0]
    counts = [count for count in range(1, 13) if bundles % count == 0 or (count == 8 < bundles)]
    for shape in itertools.product(counts, sharings, (1, 2, 4, 8), (1, 2, 4)):
        block = Block(layer, *shape, False)
        is_wide = block.bundles == bundles or block.bundles * min(layer.sources, layer.results) >= 4
        if 4 <= block.warps <= 12 and is_wide and block.columns >= 32:
            yield block


def _cost(
    stack: Stack, gpu: DeviceProperties, epilogue: Epilogue, block: Block, resident: int, blocks: int, rows: int
) -> Cost:
    cost, (planes, r, s, sources, results, _) = CostModel("rolling", gpu), block.layer
    planes, sm_blocks = 1 if stack.is_wgrad else planes, ceil_div(blocks, gpu.sm_count)
    together = min(resident, sm_blocks)
    mmas = (
        planes * block.fragments * s * sources * (round_up(r * block.own, 2) if stack.is_wgrad else r * block.own) / 2
    )
    tensor = ceil_div(together * block.warps, SCHEDULERS) * (cost(wgmma=mmas) if block.uses_wgmma else cost(mma=mmas))
    moved = (planes * block.row_bytes(sources) + block.row_bytes(results)) / 128
    reads = block.warps * planes * sources * (block.fragments + s - 1) * 2
    step = longest(tensor, together * cost(moved_line=moved, read_matrix=reads), sharpness=2) + cost(barrier=planes)
    busy = sm_blocks / together * (rows + r - 1) * step
    memory = cost(memory=cost.streaming(stack.problem.nbytes))
    return cost(launch=1, filter_byte=sm_blocks * block.filter_bytes) + longest(busy, memory, sharpness=3)


def _schedules(
    stack: Stack, gpu: DeviceProperties, epilogue: Epilogue, block: Block, bundles: int
) -> Iterator[Schedule]:
    layer, registers = block.layer, block.registers(stack.is_wgrad, epilogue)
    stage, other = block.row_bytes(layer.sources), block.row_bytes(layer.results)
    if registers > MAX_REGISTERS or layer.planes * block.pieces(layer.sources) > 32:
        return
    if stack.is_wgrad:
        stage, fixed, least = stage + other, 0, 2 * block.filter_bytes * 4 // (3 * layer.planes) * (block.stretches > 1)
    else:
        fixed, least = 2 * other + block.uses_wgmma * (block.filter_bytes + 4096), block.filter_bytes
    channel_tiles = ceil_div(bundles, block.bundles)
    for resident in range(1, min(warps_that_fit(registers), 16) // block.warps + 1):
        room = gpu.room_of(resident)
        stages = min((room - fixed) // stage, _MOST_STAGES, max(ceil_div(_BYTES_IN_FLIGHT, resident * stage) + 1, 4))
        if stages < _FEWEST_STAGES or least > room or resident * block.warps < 8:
            continue
        for cut in stack.cuts(block.columns, channel_tiles, resident * gpu.sm_count):
            blocks = cut.parts * channel_tiles * stack.grid_planes
            cost = _cost(stack, gpu, epilogue, block, resident, blocks, cut.block_rows)
            yield Schedule(block, resident, stages, channel_tiles, cut, cost)


def _plan(stack: Stack, gpu: DeviceProperties, epilogue: Epilogue, schedule: Schedule) -> Plan:
    (block, resident, stages, channel_tiles, cut, cost), dtype = schedule, stack.problem.dtype
    code = _WGRAD if stack.is_wgrad else _FPROP_DGRAD
    shape = code.Block(code.Layer(stack.window, *block.layer[3:]), *block[1:5])
    if stack.is_wgrad:
        operation = code.Wgrad(dtype, shape, stages, resident)
    else:
        filter_type = (code.SharedFilter if block.uses_wgmma else code.HeldFilter)(dtype, shape)
        early = min((gpu.room_of(resident) - block.filter_bytes) // block.row_bytes(block.layer.sources), stages - 1)
        operation = code.FpropDgrad(dtype, shape, filter_type, stages, early, resident, epilogue.type)
    kernel = Kernel("conv_rolling" + "_weight_grad" * stack.is_wgrad, operation, waits_itself=True)
    shared_bytes = max(operation.SHARED_BYTES, operation.THREADS * statistics_bytes(epilogue, _OCTET))
    shared_bytes = max(shared_bytes, gpu.room_of(resident + 1) + 1)
    grid = channel_tiles, cut.parts, stack.grid_planes
    launch = Launch(kernel, grid, operation.THREADS, stack.params(cut, epilogue), shared_bytes)
    name = f"rolling:{block.bundles}x{block.sharers}x{block.stretches}x{block.fragments}-{resident}"
    plan = Plan(name + "-wgmma" * block.uses_wgmma, (launch,), cost)
    if stack.is_wgrad:
        return with_split_k(stack.problem, gpu, plan, cut.parts, overhangs=True)
    return plan._replace(statistics_slots=cut.parts)


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    stack = stack_of(problem, gpu)
    if not stack or not (found := _layer_of(stack)):
        return

    def cycles(schedule: Schedule) -> float:
        reduction = reduction_cost(schedule.cut.parts * partial_bytes(problem), gpu).cycles if stack.is_wgrad else 0
        return schedule.cost.cycles + reduction

    blocks, best = _blocks(*found, gpu.has.wgmma and not stack.is_wgrad), {}
    for schedule in sorted(
        (each for block in blocks for each in _schedules(stack, gpu, epilogue, block, found[1])), key=cycles
    ):
        best.setdefault(schedule[:2], schedule)
    yield from (_plan(stack, gpu, epilogue, schedule) for schedule in list(best.values())[:_OFFERED])
