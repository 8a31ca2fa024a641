"""The `thin` family: 1x1 layers with few source channels, whose pixels go from memory straight to the MMAs."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl.core.dtypes import float16
from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, ceil_div
from minidl_cupy.kernels.conv.pointwise import is_pointwise
from minidl_cupy.kernels.conv.sizing import SCHEDULERS, even_part, statistics_bytes, warps_that_fit
from minidl_cupy.kernels.conv.walk import Walk, walk_of
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import WEIGHT, Epilogue, Problem

_HEADER = header("kernels/conv/thin/fprop_dgrad.cuh")
_MOST_SOURCES, _MOST_RESULTS = 192, 512  # channels; past them the tiled kernels are always quicker
_FEWEST_WARPS, _MOST_WARPS = 12, 16
_WARP_TILES = ((4, 2), (4, 4), (8, 2), (8, 4))  # a lane's result channels, and fragments of pixels


class Block(NamedTuple):
    """The kernel's template arguments."""

    chunks: int
    vector: int
    steps: int
    across: int
    down: int


def _registers(epilogue: Epilogue, chunks: int, vector: int, steps: int) -> int:
    fused = epilogue.is_fused * (2 * vector + steps * (vector + 4)) + 2 * vector * epilogue.gathers_statistics
    return 40 + vector + 4 * chunks * steps + 2 * vector * steps + max(fused, 4)


def _cost(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, block: Block, sm_tiles: int) -> Cost:
    """`sm_tiles` are those of one warp of each of an SM's blocks."""
    cost, (chunks, vector, steps, across, down) = CostModel("thin", gpu), block
    mmas, scheduler_warps = chunks * vector * steps, ceil_div(across * down, SCHEDULERS)
    issue = scheduler_warps * (cost(mma=mmas, stored_row=steps, tile=1) + vector * steps * epilogue.cost(cost))
    l1 = across * down * cost(loaded_fragment=chunks * steps, stored_fragment=steps, filter_fragment=chunks * vector)
    busy = sm_tiles * longest(issue, l1, cost(tile_latency=1), sharpness=2)
    memory = cost(memory=cost.streaming(problem.nbytes))
    return cost(launch=1, filter_part=across * chunks * vector, first_tile=mmas) + longest(busy, memory, sharpness=3)


def _plan(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, walk: Walk, block: Block) -> Plan:
    operation = _HEADER.FpropDgrad(problem.dtype, problem.conv_pass == "input_grad", *block, epilogue.type)
    pixels = problem.size_of(problem.result) // walk.result_channels
    tiles = ceil_div(pixels, block.down * operation.TILE)
    columns = ceil_div(walk.result_channels, block.across * operation.PANEL)
    blocks = min(tiles, max(gpu.sm_count // columns, 1))
    params = Fields(source=problem.operands[0], weight=WEIGHT, pixels=pixels, epilogue=epilogue.params)
    params.update(source_channels=walk.source_channels, result_channels=walk.result_channels)
    scratch_bytes = block.across * block.down * _HEADER.QUADS * statistics_bytes(epilogue, block.vector)
    kernel, shared_bytes = Kernel("conv_thin", operation), max(operation.SharedStorage.size, scratch_bytes)
    launch = Launch(kernel, (blocks, columns), operation.THREADS, params, shared_bytes)
    cost = _cost(problem, gpu, epilogue, block, ceil_div(tiles, blocks) * ceil_div(columns, gpu.sm_count))
    name = f"thin:{operation.PANEL}x{operation.TILE}-{block.across}x{block.down}"
    return Plan(name, (launch,), cost, statistics_slots=blocks)


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    has_mma = problem.dtype is float16 or (problem.dtype.itemsize == 2 and gpu.has.bfloat16)
    if not has_mma or not is_pointwise(problem.geometry) or problem.conv_pass == "weight_grad":
        return
    walk = walk_of(problem)
    sources, results, unit = walk.source_channels, walk.result_channels, _HEADER.SOURCE_VECTOR
    if sources % unit or results % unit or sources > _MOST_SOURCES or results > _MOST_RESULTS:
        return
    chunks = ceil_div(sources, _HEADER.CHUNK)
    for vector, steps in _WARP_TILES:
        panel = _HEADER.QUADS * vector
        warps = min(warps_that_fit(_registers(epilogue, chunks, vector, steps)), _MOST_WARPS)
        if warps >= _FEWEST_WARPS and panel < max(2 * results, 64):
            fitting = gpu.shared_bytes // (panel * chunks * _HEADER.CHUNK * problem.dtype.itemsize)
            across = even_part(ceil_div(results, panel), min(warps, fitting))
            yield _plan(problem, gpu, epilogue, walk, Block(chunks, vector, steps, across, warps // across))
