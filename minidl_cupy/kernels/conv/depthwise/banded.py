"""Plans for banded.cuh: filters up to 8 wide at stride 1, in 16-bit types, on tensor cores."""

from collections.abc import Iterator

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.split_k import with_split_k
from minidl_cupy.kernels.conv.strips import Cut, Stack, stack_of
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

_HEADER = header("kernels/conv/depthwise/banded.cuh")
_MIN_TAPS, _MAX_PLANES, _MOST_STAGES = 9, 7, 6
_REGISTERS = 256  # of a thread, if a block has its SM to itself


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    geometry, stack = problem.geometry, stack_of(problem, gpu)
    if not stack or geometry.group_out_channels > 1 or geometry.in_channels % _HEADER.WARP_CHANNELS:
        return
    if geometry.window.taps >= _MIN_TAPS and stack.x.taps <= _HEADER.SEGMENT and stack.z.taps <= _MAX_PLANES:
        fitting = _REGISTERS // _registers(stack, epilogue)
        yield from (_plan(stack, gpu, epilogue, resident) for resident in (1, 2) if resident <= fitting)


def _registers(stack: Stack, epilogue: Epilogue) -> int:
    if stack.is_wgrad:
        return 56 + 24 * stack.y.taps
    return 68 + (16 + 4 * stack.z.taps) * stack.y.taps + 30 * epilogue.is_fused


def _cost(stack: Stack, gpu: DeviceProperties, epilogue: Epilogue, resident: int, blocks: int, rows: int) -> Cost:
    cost, (problem, z, y, _), is_wgrad = CostModel("depthwise_banded", gpu), stack, stack.is_wgrad
    is_fine = problem.geometry.in_channels % 8 > 0
    planes, sm_blocks = 1 if is_wgrad else z.taps, ceil_div(blocks, gpu.sm_count)
    loaded = 2 if is_wgrad else planes
    row = cost(mma=planes * y.taps, loaded_row=loaded, fine_row=loaded * is_fine, stored_row=not is_wgrad)
    row += cost(operation=epilogue.operations)
    start = cost(filter_row=planes * y.taps * (not is_wgrad), summed_row=y.taps * is_wgrad)
    busy = sm_blocks * (rows + y.taps) * row
    memory = cost(memory=cost.streaming(problem.nbytes))
    busy = busy if resident == 1 else cost(paired_blocks=busy)
    return cost(launch=1, wave=ceil_div(sm_blocks, resident)) + sm_blocks * start + longest(busy, memory, sharpness=3)


def _plan(stack: Stack, gpu: DeviceProperties, epilogue: Epilogue, resident: int) -> Plan:
    (problem, z, y, _), channels = stack, stack.problem.geometry.in_channels
    row = _HEADER.BandedRow(piece := 4 if channels % 8 else 8)
    channel_tiles = ceil_div(channels, row.CHANNELS)

    def cost_of(cut: Cut) -> Cost:
        return _cost(stack, gpu, epilogue, resident, cut.parts * channel_tiles * stack.grid_planes, cut.block_rows)

    cut = min(stack.cuts(row.COLUMNS, channel_tiles, resident * gpu.sm_count), key=lambda cut: cost_of(cut).cycles)
    room, params = gpu.room_of(resident) // row.BYTES, stack.params(cut, epilogue)
    shape = (piece, min(room // 2 if stack.is_wgrad else room - 2, _MOST_STAGES), resident)
    if stack.is_wgrad:
        operation = _HEADER.BandedWgrad(problem.dtype, stack.window, *shape)
    else:
        compact = _registers(stack, epilogue) + 4 * z.taps * y.taps > _REGISTERS // resident
        operation = _HEADER.BandedFpropDgrad(problem.dtype, stack.window, *shape, compact, epilogue.type)
    kernel = Kernel("conv_depthwise_banded" + "_weight_grad" * stack.is_wgrad, operation, waits_itself=True)
    grid = channel_tiles, cut.parts, stack.grid_planes
    launch = Launch(
        kernel, grid, operation.THREADS, params, max(operation.SharedStorage.size, gpu.room_of(resident + 1) + 1)
    )
    plan = Plan("depthwise:banded" + "-pair" * (resident > 1), (launch,), cost_of(cut))
    if stack.is_wgrad:
        return with_split_k(problem, gpu, plan, cut.parts, overhangs=True)
    return plan._replace(statistics_slots=cut.parts)
