"""Plans for mma_sync.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, ceil_div
from minidl_cupy.kernels.attention.passes import Choice, Pass, padded_width, params_of, pass_of, roles, unit_size
from minidl_cupy.kernels.attention.problem import AttentionProblem, Heads
from minidl_cupy.tuning.cost import Cost, CostModel, longest

_HEADER = header("kernels/attention/mma_sync.cuh")
_MOST_BLOCKS = 1 << 16  # a block's next unit lies so many further on, which must not overflow


class Schedule(NamedTuple):
    warps: int
    fragments: int  # of 16 rows, in each warp
    tile_n: int
    is_tight: bool = False  # it has no registers to spare for a mask, for dropout, or on a card that needs more


# By the widest head that they take. A thread holds 128 sums and 64 scores at most.
_NARROW = Schedule(4, 1, 64), Schedule(4, 1, 32)
_WIDE = Schedule(8, 1, 32), Schedule(4, 1, 32)
SCHEDULES: dict[tuple[Pass, int], tuple[Schedule, ...]] = {
    ("forward", 64): (Schedule(4, 2, 64, is_tight=True), Schedule(4, 2, 32), *_NARROW),
    ("forward", 128): (Schedule(4, 2, 32, is_tight=True), Schedule(8, 1, 64), *_NARROW),
    ("query_grad", 64): (Schedule(4, 2, 32, is_tight=True), *_NARROW),
    ("query_grad", 128): (Schedule(8, 1, 64, is_tight=True), *_WIDE),
    ("key_grad", 64): (Schedule(4, 2, 32, is_tight=True), *_NARROW),
    ("key_grad", 128): _WIDE,
}


def _source(array: Heads, *_: int) -> Fields:
    batch, head, row = (stride * array.dtype.itemsize for stride in array.strides[:3])
    params = Fields(data=array.pointer, batch_stride=batch, head_stride=head, row_stride=row, row_step=bool(row))
    return Fields(params, rows=array.shape[2] if row else 1, row_bytes=array.shape[3] * array.dtype.itemsize)


def _cost(gpu: DeviceProperties, kind: Pass, own: Scope, params: Fields, together: int) -> Cost:
    cost, tile, warps = CostModel("attention_mma", gpu), own.Tile, own.Tile.Team.COUNT
    squares = warps * tile.K_STEPS * tile.TILE_N // 16 * (own.RESIDENT + own.SUMS)  # of the streamed tiles
    mmas, ldmatrices = 2 * tile.FRAGMENTS * squares, squares + warps * tile.FRAGMENTS * tile.K_STEPS * own.RESIDENT
    # A warp's other instructions, as counted in the machine code.
    arithmetic = tile.SCORES * (5 + 3 * tile.MASKED + 11 * tile.DROPS) + tile.SUMS * (kind == "forward") + 150
    issue = cost(instruction=mmas + ldmatrices + warps * arithmetic)
    parts = cost(mma=mmas), cost(ldmatrix=ldmatrices + tile.STAGE_BYTES / 512), cost(loaded_byte=tile.STAGE_BYTES)
    tiles, steps = unit_size(params, tile)
    ends = cost(loaded_byte=(own.RESIDENT + own.READS_OUTPUT + own.SUMS) * tile.RESIDENT_BYTES)
    unit = steps * longest(*parts, issue, sharpness=3) + tiles * ends
    alone = (cost(lone_warps=unit) if warps < 8 else unit) + cost(load_latency=tiles)
    on_an_sm = ceil_div(params["scheduler"]["work_tiles"], gpu.sm_count)
    return longest(on_an_sm * unit, ceil_div(on_an_sm, together) * alone)


def choices(problem: AttentionProblem, gpu: DeviceProperties, kind: Pass) -> Iterator[Choice]:
    is_cramped = not gpu.has.cp_async or gpu.has.extra_registers > 8
    for warps, fragments, tile_n, is_tight in SCHEDULES[kind, 64 if padded_width(problem) <= 64 else 128]:
        own = pass_of(_HEADER, problem, kind, _HEADER.MmaTeams(warps, fragments), tile_n)
        operation, tile = _HEADER.MmaBlock(own, gpu.has.cp_async), own.Tile
        if gpu.shared_bytes < operation.SHARED_BYTES or (is_tight and (tile.MASKED or tile.DROPS or is_cramped)):
            continue
        params = params_of(problem, kind, tile, _source, _source, _MOST_BLOCKS)
        params["results"] = [_source(array) for array in roles(problem, kind)[2]]
        grid, together = (params["scheduler"]["blocks"],), min(gpu.blocks_that_fit(operation.SHARED_BYTES), 8 // warps)
        launch = Launch(Kernel(f"attention_{kind}", operation), grid, operation.THREADS, params, operation.SHARED_BYTES)
        name = f"mma:{tile.TILE_M}x{tile_n}" + "-warps8" * (warps == 8)
        yield Choice(_cost(gpu, kind, own, params, together).us, name, together, launch)
