"""Plans for the three passes in passes.cuh."""

from typing import Any, Literal, NamedTuple

from minidl.core.dtypes import float32
from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Packed, Pointer, TensorMap, ceil_div, round_up
from minidl_cupy.kernels.attention.problem import AttentionProblem, Heads

_HEADER = header("kernels/attention/passes.cuh")

Pass = Literal["forward", "query_grad", "key_grad"]


class Schedule(NamedTuple):
    consumers: int
    tile_n: int
    blocks: int = 1  # on each SM
    overlap: bool = False

    @property
    def name(self) -> str:
        options = "-overlap" * self.overlap + f"-blocks{self.blocks}" * (self.blocks > 1)
        return f"wgmma:{64 * self.consumers}x{self.tile_n}{options}"


def _source(array: Heads, rows: int, columns: int) -> Fields:
    sizes = [size if stride else 1 for size, stride in zip(array.shape[:3], array.strides, strict=False)]
    byte_strides = tuple(2 * stride or 16 for stride in array.strides[2::-1])
    extents, box = (array.shape[3], *sizes[::-1]), (columns, rows, 1, 1)
    batch_step, head_step, row_step = map(bool, array.strides[:3])
    tensor_map = TensorMap(array.pointer, array.dtype, extents, byte_strides, box, (1,) * 4, 2 * columns)
    return Fields(map=tensor_map, row_step=row_step, head_step=head_step, batch_step=batch_step)


def _target(array: Heads) -> Fields:
    batch, head, row, column = array.strides
    return Fields(data=array.pointer, batch_stride=batch, head_stride=head, row_stride=row, column_stride=column)


def padded_width(problem: AttentionProblem) -> int:
    return round_up(max(problem.query.shape[3], problem.value.shape[3]), 32)


def _own(problem: AttentionProblem, kind: Pass, tile: Any) -> tuple[Any, Fields]:
    """The pass, and its parameters."""
    if kind == "forward":
        return _HEADER.Forward(tile), Fields(logsumexp=_target(problem.logsumexp))
    assert problem.gradients
    *_, mask_grad, statistics = problem.gradients
    (batch, heads, count, queries), pitch = statistics.shape, statistics.strides[2]
    if kind == "key_grad":
        sizes, box = (queries, count, batch * heads), (tile.TILE_N, count, 1)
        tensor_map = TensorMap(statistics.pointer, float32, sizes, (4 * pitch, 4 * count * pitch), box, (1,) * 3, 0)
        return _HEADER.KeyGrad(tile), Fields(statistics=tensor_map)
    params = Fields(output=_source(problem.output, tile.TILE_M, tile.PANEL))
    params.update(logsumexp=_target(problem.logsumexp), statistics=_target(statistics))
    params.update(mask_grad=_target(mask_grad or statistics), slots=(mask_grad or statistics).shape[0])
    return _HEADER.QueryGrad(tile, mask_grad.dtype if mask_grad else _HEADER.Nothing), params


def units_of(rows: int, schedule: Schedule, causal: bool) -> int:
    """Into how many pieces of work a head is cut."""
    return ceil_div(rows, 64 * schedule.consumers * (1 + causal))


def launch_of(problem: AttentionProblem, gpu: DeviceProperties, kind: Pass, schedule: Schedule) -> Launch | None:
    """None if the stages don't fit."""
    query, key, value, mask = problem[:4]
    by_keys, drops = kind == "key_grad", problem.seeds != Pointer(None)
    tile = _HEADER.Tiles(query.dtype, padded_width(problem), *schedule[:2], by_keys, bool(mask), drops)
    own, own_params = _own(problem, kind, tile)
    operation = _HEADER.Block(own, *schedule[2:])
    resident, streamed, results = [query], [key, value], [problem.output]
    if (grads := problem.gradients) and kind != "forward":
        resident, results = [query, grads.output], [grads.key, grads.value] if by_keys else [grads.query]
    if by_keys:
        resident, streamed = streamed, resident
    (batch, heads, rows, _), columns = resident[0].shape, streamed[0].shape[2]

    offset, resident_bytes = operation.SharedStorage.size, operation.RESIDENT_BYTES
    stage_bytes = max(tile.STAGE_BYTES, tile.RESIDENT_BYTES * own.READS_OUTPUT)
    room, least = (gpu.shared_bytes + 1024) // schedule.blocks - 1024 - offset, 2 + schedule.overlap
    # The next work tile's rows come early if there is room, and where a head is short, those of several.
    steps = ceil_div(columns, tile.TILE_N) + own.READS_OUTPUT
    tiles_ahead = max(room // (resident_bytes + steps * stage_bytes), 2)
    resident_stages = min(tiles_ahead, (room - least * stage_bytes) // resident_bytes, own.MOST_STAGES)
    if resident_stages < 1:
        return None
    stages = min((room - resident_stages * resident_bytes) // stage_bytes, own.MOST_STAGES)
    streamed_at = offset + resident_stages * resident_bytes

    units = units_of(rows, schedule, problem.causal)
    blocks = min(batch * heads * units, gpu.sm_count * schedule.blocks)
    if kind == "query_grad" and own_params["slots"] < batch:  # a block then keeps to its own part of one slot
        blocks = own_params["slots"] * heads * units
    operands = Fields(
        resident=[_source(array, tile.TILE_M, tile.PANEL) for array in resident],
        streamed=[_source(array, tile.TILE_N, tile.PANEL) for array in streamed],
        mask=_source(mask, tile.MASK_ROWS, 64) if mask else Packed(b"", ()),
    )
    operands.update(seeds=problem.seeds, rows=rows, columns=columns, query_heads=query.shape[1], causal=problem.causal)
    operands.update(group=query.shape[1] // key.shape[1], scale=problem.scale, kept_scale=problem.kept_scale)
    operands.update(dropped_below=problem.dropped_below)
    params = Fields(
        operands=operands,
        own=own_params,
        results=[_source(array, tile.TILE_M, tile.PANEL)["map"] for array in results],
        scheduler=Fields(work_tiles=batch * heads * units, blocks=blocks),
        resident=Fields(offset=offset, stage_bytes=resident_bytes, stages=resident_stages),
        streamed=Fields(offset=streamed_at, stage_bytes=stage_bytes, stages=stages),
    )
    params.update(units=units, heads=heads, last_tile=(rows - 1) // tile.TILE_M)
    kernel = Kernel(f"attention_{kind}", operation, waits_itself=True)
    return Launch(kernel, (blocks,), operation.THREADS, params, streamed_at + stages * stage_bytes)
