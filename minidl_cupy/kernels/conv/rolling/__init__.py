"""The `rolling` family: narrow layers at stride 1, whose sums roll down a strip. README.md explains it."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Kernel, ceil_div, round_up
from minidl_cupy.kernels.conv.rolling.blocks import Block, blocks, layer_of
from minidl_cupy.kernels.conv.sizing import MAX_REGISTERS, SCHEDULERS, warps_that_fit
from minidl_cupy.kernels.conv.strips import Cut, Stack, stack_of
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

_FPROP_DGRAD, _WGRAD = (header(f"kernels/conv/rolling/{name}.cuh") for name in ("fprop_dgrad", "wgrad"))
_FEWEST_STAGES, _MOST_STAGES, _BYTES_IN_FLIGHT = 3, 8, 40 << 10
_FEWEST_WARPS, _MOST_WARPS = 8, 16  # in an SM
_OFFERED = 4


class Schedule(NamedTuple):
    block: Block
    stages: int
    cut: Cut
    cost: Cost


def _cost(stack: Stack, gpu: DeviceProperties, epilogue: Epilogue, block: Block, cut: Cut) -> Cost:
    """A row takes the longest of its MMAs, its instructions, its use of shared memory and one warp's latency."""
    cost = CostModel("rolling_wgrad" if stack.is_wgrad else "rolling", gpu)
    (planes, r, s, sources, results, group), fragments, sm_blocks = block.layer, block.fragments, cut.sm_blocks(gpu)
    planes, together = 1 if stack.is_wgrad else planes, min(cut.resident, sm_blocks)
    reads, sums = planes * sources * (fragments + s - 1), fragments * r * block.own
    work = cost(row=planes, loaded_piece=planes * block.pieces(sources), read=reads, result_piece=block.pieces(results))
    if stack.is_wgrad:
        tensor = cost(mma=fragments * s * sources * round_up(r * block.own, 2) / 2)
        work += tensor + cost(moved_sum=sums)
        ends = cost(filter_byte=sm_blocks * block.filter_bytes / block.layer.planes)
        ends += cost(handed_sum=(block.stretches - 1) * s * sources * r * block.own)
    else:
        mmas = planes * s * sources * sums / 2
        tensor = cost(wgmma=mmas) if block.uses_wgmma else cost(mma=mmas)
        work += cost(watched_sum=sums * (group > 0))
        work += block.pieces(results) * epilogue.cost(cost)
        work += cost(moved_sum=sums) if block.uses_wgmma else tensor
        ends = cost(filter_byte=sm_blocks * block.filter_bytes, reordering=block.uses_wgmma)
    lines = (planes * block.row_bytes(sources) + block.row_bytes(results)) / 128
    shared = together * cost(line=lines, read_matrix=block.warps * reads)
    chain = cost(barrier=planes, lone_work=work, lone_tensor=tensor * ceil_div(block.warps, SCHEDULERS))
    if not stack.is_wgrad:  # an epilogue's loads are only one row ahead
        chain += cost(fetch_latency=epilogue.fetches, fetched_line=epilogue.fetches * together * lines)
    warps = ceil_div(together * block.warps, SCHEDULERS)
    step = longest(warps * tensor, warps * work, shared, chain, sharpness=3)
    busy = sm_blocks / together * (cut.block_rows + r - 1) * step
    ends += cost(launch=1, warp=sm_blocks * block.warps, last_row=step)
    return ends + longest(busy, stack.memory_cost(cost, cut))


def _schedules(
    stack: Stack, gpu: DeviceProperties, epilogue: Epilogue, block: Block, bundles: int
) -> Iterator[Schedule]:
    layer, registers = block.layer, block.registers(stack.is_wgrad, epilogue)
    stage, other = block.row_bytes(layer.sources), block.row_bytes(layer.results)
    if registers > MAX_REGISTERS or layer.planes * block.pieces(layer.sources) > 32:
        return
    if stack.is_wgrad:
        stage, fixed, least = stage + other, 0, block.handed_bytes
    else:
        fixed, least = 2 * other + block.uses_wgmma * block.filter_bytes, block.filter_bytes
    most_warps = min(warps_that_fit(registers), _MOST_WARPS)
    for resident in range(ceil_div(_FEWEST_WARPS, block.warps), most_warps // block.warps + 1):
        room = gpu.room_of(resident)
        stages = min((room - fixed) // stage, _MOST_STAGES, max(ceil_div(_BYTES_IN_FLIGHT, resident * stage) + 1, 4))
        if stages >= _FEWEST_STAGES and least <= room:
            cuts = stack.cuts(gpu, block.columns, ceil_div(bundles, block.bundles), resident)
            yield from (Schedule(block, stages, cut, _cost(stack, gpu, epilogue, block, cut)) for cut in cuts)


def _plan(stack: Stack, gpu: DeviceProperties, epilogue: Epilogue, schedule: Schedule) -> Plan:
    (block, stages, cut, cost), dtype = schedule, stack.problem.dtype
    code, layer = _WGRAD if stack.is_wgrad else _FPROP_DGRAD, block.layer
    shape = code.Block(code.Layer(stack.window, layer.sources, layer.results, layer.group), *block.shape)
    if stack.is_wgrad:
        operation = code.Wgrad(dtype, shape, stages, cut.resident)
    else:
        filter_type = (code.SharedFilter if block.uses_wgmma else code.HeldFilter)(dtype, shape)
        early = (gpu.room_of(cut.resident) - block.filter_bytes) // block.row_bytes(block.layer.sources)
        options = stages, min(early, stages - 1), cut.resident, epilogue.type
        operation = code.FpropDgrad(dtype, shape, filter_type, *options)
    kernel = Kernel("conv_rolling" + "_weight_grad" * stack.is_wgrad, operation, waits_itself=True)
    name = f"rolling:{'x'.join(map(str, block.shape))}-{cut.resident}" + "-wgmma" * block.uses_wgmma
    return stack.plan(gpu, name, kernel, cut, cost, epilogue)


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    stack = stack_of(problem, gpu)
    if not stack or not (found := layer_of(stack)):
        return
    (layer, bundles), best = found, dict[tuple[Block, int], Schedule]()
    choices = blocks(layer, bundles, gpu.has.wgmma and not stack.is_wgrad)
    schedules = (each for block in choices for each in _schedules(stack, gpu, epilogue, block, bundles))
    for schedule in sorted(schedules, key=lambda each: stack.total_cycles(gpu, each.cut, each.cost)):
        best.setdefault((schedule.block, schedule.cut.resident), schedule)
    yield from (_plan(stack, gpu, epilogue, schedule) for schedule in list(best.values())[:_OFFERED])
