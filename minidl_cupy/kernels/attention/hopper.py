"""Plans for hopper.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, TensorMap, ceil_div
from minidl_cupy.kernels.attention.passes import Choice, Pass, padded_width, params_of, pass_of, roles, unit_size
from minidl_cupy.kernels.attention.problem import AttentionProblem, Heads

_HEADER = header("kernels/attention/hopper.cuh")
_UNHIDDEN_LOAD_US = 2.7  # of a work tile's resident rows, where they have only one stage


class Schedule(NamedTuple):
    consumers: int
    tile_n: int
    blocks: int = 1  # on each SM
    overlap: bool = False

    @property
    def name(self) -> str:
        options = "-overlap" * self.overlap + f"-blocks{self.blocks}" * (self.blocks > 1)
        return f"wgmma:{64 * self.consumers}x{self.tile_n}{options}"


class Candidate(NamedTuple):
    """The microseconds are those of a full SM of an H200, for a work tile's start and for each of its steps."""

    schedule: Schedule
    start_us: float
    step_us: float
    is_tight: bool = False  # it has no registers to spare for a mask or dropout


# By the widest head that they take.
CANDIDATES: dict[tuple[Pass, int], tuple[Candidate, ...]] = {
    ("forward", 32): (
        Candidate(Schedule(4, 64, overlap=True), 1.4, 0.87),
        Candidate(Schedule(2, 80, blocks=2), 1.3, 1.1),
        Candidate(Schedule(1, 64, blocks=4), 0.8, 1.2),
    ),
    ("forward", 64): (
        Candidate(Schedule(4, 80), 1.77, 1.24),
        Candidate(Schedule(4, 64, overlap=True), 1.75, 1.04),
        Candidate(Schedule(2, 80, blocks=2), 1.64, 1.31),
        Candidate(Schedule(1, 64, blocks=3), 1.6, 1.6),
    ),
    ("forward", 128): (
        Candidate(Schedule(2, 96, overlap=True), 1.76, 1.17),
        Candidate(Schedule(2, 128, overlap=True), 1.95, 1.42, is_tight=True),
        Candidate(Schedule(1, 64, blocks=2), 2.0, 2.0),
    ),
    ("query_grad", 32): (
        Candidate(Schedule(4, 64), 2.0, 0.95, is_tight=True),
        Candidate(Schedule(4, 48), 2.0, 0.78),
        Candidate(Schedule(1, 64, blocks=3), 1.1, 1.1),
    ),
    ("query_grad", 64): (
        Candidate(Schedule(2, 128, overlap=True), 1.62, 1.26, is_tight=True),
        Candidate(Schedule(2, 112), 1.44, 1.19),
        Candidate(Schedule(3, 96), 1.81, 1.31, is_tight=True),
        Candidate(Schedule(3, 64), 1.7, 0.95),
        Candidate(Schedule(1, 64, blocks=2), 1.63, 1.63),
    ),
    ("query_grad", 128): (
        Candidate(Schedule(2, 64, overlap=True), 4.05, 0.97),
        Candidate(Schedule(1, 64, blocks=2), 1.5, 3.0),
    ),
    ("key_grad", 32): (
        Candidate(Schedule(4, 48), 1.2, 0.95),
        Candidate(Schedule(2, 128), 0.8, 1.35),
        Candidate(Schedule(1, 64, blocks=3), 1.05, 1.05),
    ),
    ("key_grad", 64): (
        Candidate(Schedule(2, 128), 0.9, 1.61, is_tight=True),
        Candidate(Schedule(2, 112), 0.84, 1.5),
        Candidate(Schedule(2, 64, overlap=True), 0.7, 0.98),
        Candidate(Schedule(1, 64, blocks=2), 1.65, 1.65),
    ),
    ("key_grad", 128): (
        Candidate(Schedule(2, 64), 1.32, 1.64, is_tight=True),
        Candidate(Schedule(2, 48, overlap=True), 1.87, 1.17, is_tight=True),
        Candidate(Schedule(2, 48), 1.3, 1.3),
    ),
}


def _source(array: Heads, rows: int, columns: int) -> Fields:
    sizes = [size if stride else 1 for size, stride in zip(array.shape[:3], array.strides, strict=False)]
    byte_strides = tuple(2 * stride or 16 for stride in array.strides[2::-1])
    extents, box = (array.shape[3], *sizes[::-1]), (columns, rows, 1, 1)
    batch_step, head_step, row_step = map(bool, array.strides[:3])
    tensor_map = TensorMap(array.pointer, array.dtype, extents, byte_strides, box, (1,) * 4, 2 * columns)
    return Fields(map=tensor_map, row_step=row_step, head_step=head_step, batch_step=batch_step)


def _statistics(array: Heads, rows: int, columns: int) -> TensorMap:
    (batch, heads, count, queries), pitch = array.shape, 4 * array.strides[2]
    sizes, box = (queries, count, batch * heads), (columns, rows, 1)
    return TensorMap(array.pointer, array.dtype, sizes, (pitch, count * pitch), box, (1,) * 3, 0)


def _launch(
    problem: AttentionProblem, gpu: DeviceProperties, kind: Pass, own: Scope, schedule: Schedule
) -> Launch | None:
    """None if the stages don't fit."""
    operation, tile = _HEADER.HopperBlock(own, *schedule[2:]), own.Tile
    _, streamed, results = roles(problem, kind)
    offset, resident_bytes = operation.SharedStorage.size, operation.RESIDENT_BYTES
    stage_bytes = max(tile.STAGE_BYTES, tile.RESIDENT_BYTES * own.READS_OUTPUT)
    room, least = gpu.room_of(schedule.blocks) - offset, 2 + schedule.overlap
    # The next work tile's rows come early if there is room, and where a head is short, those of several.
    steps = ceil_div(streamed[0].shape[2], tile.TILE_N) + own.READS_OUTPUT
    tiles_ahead = max(room // (resident_bytes + steps * stage_bytes), 2)
    resident_stages = min(tiles_ahead, (room - least * stage_bytes) // resident_bytes, own.MOST_STAGES)
    if resident_stages < 1:
        return None
    stages = min((room - resident_stages * resident_bytes) // stage_bytes, own.MOST_STAGES)
    streamed_at = offset + resident_stages * resident_bytes

    params = params_of(problem, kind, tile, _source, _statistics, gpu.sm_count * schedule.blocks)
    params.update(
        results=[_source(array, tile.TILE_M, tile.PANEL)["map"] for array in results],
        resident=Fields(offset=offset, stage_bytes=resident_bytes, stages=resident_stages),
        streamed=Fields(offset=streamed_at, stage_bytes=stage_bytes, stages=stages),
    )
    kernel, blocks = Kernel(f"attention_{kind}", operation, waits_itself=True), params["scheduler"]["blocks"]
    return Launch(kernel, (blocks,), operation.THREADS, params, streamed_at + stages * stage_bytes)


def choices(problem: AttentionProblem, gpu: DeviceProperties, kind: Pass) -> Iterator[Choice]:
    width, is_plain = padded_width(problem), not problem.mask and problem.seeds == Pointer(None)
    for schedule, start_us, step_us, is_tight in CANDIDATES[kind, width if width <= 64 else 128]:
        own = pass_of(_HEADER, problem, kind, _HEADER.WgmmaTeams(schedule.consumers), schedule.tile_n)
        if (is_tight and not is_plain) or not (launch := _launch(problem, gpu, kind, own, schedule)):
            continue
        tiles, steps = unit_size(launch.params, own.Tile)
        start_us += _UNHIDDEN_LOAD_US * (launch.params["resident"]["stages"] == 1)
        # A block that has its SM to itself is quicker, up to a point.
        rounds = max(ceil_div(launch.params["scheduler"]["work_tiles"], gpu.sm_count) / schedule.blocks, 0.5)
        yield Choice(rounds * (tiles * start_us + steps * step_us), schedule.name, schedule.blocks, launch)
