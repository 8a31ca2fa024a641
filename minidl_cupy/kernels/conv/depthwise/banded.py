"""Plans for banded.cuh: filters up to 8 wide at stride 1, in 16-bit types, on tensor cores."""

from collections.abc import Iterator

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Kernel, ceil_div
from minidl_cupy.kernels.conv.sizing import MAX_REGISTERS
from minidl_cupy.kernels.conv.strips import Cut, Stack, stack_of
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

_HEADER = header("kernels/conv/depthwise/banded.cuh")
_MIN_TAPS, _MAX_PLANES, _MOST_STAGES = 9, 7, 6


def _registers(stack: Stack, epilogue: Epilogue) -> int:
    if stack.is_wgrad:
        return 76 + 24 * stack.y.taps
    return 72 + (16 + 4 * stack.z.taps) * stack.y.taps + 30 * epilogue.is_fused + 12 * epilogue.fetches


def _cost(stack: Stack, gpu: DeviceProperties, epilogue: Epilogue, cut: Cut) -> Cost:
    cost, (problem, z, y, _), is_wgrad = CostModel("depthwise_banded", gpu), stack, stack.is_wgrad
    planes = 1 if is_wgrad else z.taps
    loaded, is_fine = 2 if is_wgrad else planes, problem.geometry.in_channels % 8 > 0
    row = cost(mma=planes * y.taps, loaded_row=loaded, fine_row=loaded * is_fine, stored_row=not is_wgrad)
    row += epilogue.cost(cost)
    ends = cost(block=1, filter_row=planes * y.taps * (not is_wgrad), summed_row=y.taps * is_wgrad)
    busy = cut.sm_blocks(gpu) * (cut.block_rows + y.taps) * row
    return cost(launch=1) + cut.sm_blocks(gpu) * ends + longest(busy, stack.memory_cost(cost, cut))


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    geometry, stack = problem.geometry, stack_of(problem, gpu)
    if not stack or geometry.group_out_channels > 1 or geometry.in_channels % _HEADER.WARP_CHANNELS:
        return
    (_, z, y, x), registers = stack, _registers(stack, epilogue)
    if (
        geometry.window.taps < _MIN_TAPS
        or x.taps > _HEADER.SEGMENT
        or z.taps > _MAX_PLANES
        or registers > MAX_REGISTERS
    ):
        return
    row = _HEADER.BandedRow(piece := 4 if geometry.in_channels % 8 else 8)
    cuts = stack.cuts(gpu, row.COLUMNS, ceil_div(geometry.in_channels, row.CHANNELS), resident=1)
    cut, cost = min(
        ((cut, _cost(stack, gpu, epilogue, cut)) for cut in cuts), key=lambda pair: stack.total_cycles(gpu, *pair)
    )
    shape, room = (problem.dtype, stack.window, piece), gpu.shared_bytes // row.BYTES
    if stack.is_wgrad:
        operation = _HEADER.BandedWgrad(*shape, min(room // 2, _MOST_STAGES))
    else:
        compact = registers + 4 * z.taps * y.taps > MAX_REGISTERS
        operation = _HEADER.BandedFpropDgrad(*shape, min(room - 2, _MOST_STAGES), compact, epilogue.type)
    kernel = Kernel("conv_depthwise_banded" + "_weight_grad" * stack.is_wgrad, operation, waits_itself=True)
    yield stack.plan(gpu, "depthwise:banded", kernel, cut, cost, epilogue)
