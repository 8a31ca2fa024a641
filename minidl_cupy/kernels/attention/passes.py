"""The parameters of passes.cuh, which both kinds of block share."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from minidl_cupy.device.headers import Scope
from minidl_cupy.device.kernel import Fields, Launch, Packed, Pointer, ceil_div, round_up
from minidl_cupy.kernels.attention.problem import AttentionProblem, Heads

Pass = Literal["forward", "query_grad", "key_grad"]
PASSES: tuple[Pass, ...] = ("forward", "query_grad", "key_grad")
# Gives the `Source` of an array that is loaded in boxes of so many rows and columns.
Describe = Callable[[Heads, int, int], Any]


class Choice(NamedTuple):
    estimate_us: float
    name: str
    blocks: int  # on each SM
    launch: Launch


def padded_width(problem: AttentionProblem) -> int:
    return round_up(max(problem.query.shape[3], problem.value.shape[3]), 32)


def pass_of(code: Scope, problem: AttentionProblem, kind: Pass, teams: Scope, tile_n: int) -> Scope:
    options = kind == "key_grad", bool(problem.mask), problem.seeds != Pointer(None)
    tile = code.Tiles(problem.query.dtype, padded_width(problem), teams, tile_n, *options)
    if kind == "query_grad":
        mask_grad = problem.gradients and problem.gradients.mask
        return code.QueryGrad(tile, mask_grad.dtype if mask_grad else code.Nothing)
    return code.Forward(tile) if kind == "forward" else code.KeyGrad(tile)


def roles(problem: AttentionProblem, kind: Pass) -> tuple[list[Heads], list[Heads], list[Heads]]:
    """The resident operands, the streamed ones, and the results."""
    query, key, value = problem[:3]
    if kind == "forward":
        return [query], [key, value], [problem.output]
    grads = problem.gradients
    assert grads
    if kind == "query_grad":
        return [query, grads.output], [key, value], [grads.query]
    return [key, value], [query, grads.output], [grads.key, grads.value]


def _target(array: Heads) -> Fields:
    batch, head, row, column = array.strides
    return Fields(data=array.pointer, batch_stride=batch, head_stride=head, row_stride=row, column_stride=column)


def _own(problem: AttentionProblem, kind: Pass, tile: Scope, source: Describe, statistics_of: Describe) -> Fields:
    if kind == "forward":
        return Fields(logsumexp=_target(problem.logsumexp))
    assert problem.gradients
    *_, mask_grad, statistics = problem.gradients
    if kind == "key_grad":
        return Fields(statistics=statistics_of(statistics, statistics.shape[2], tile.TILE_N))
    params = Fields(output=source(problem.output, tile.TILE_M, tile.PANEL))
    params.update(logsumexp=_target(problem.logsumexp), statistics=_target(statistics))
    params.update(mask_grad=_target(mask_grad or statistics), slots=(mask_grad or statistics).shape[0])
    return params


def params_of(
    problem: AttentionProblem, kind: Pass, tile: Scope, source: Describe, statistics_of: Describe, most_blocks: int
) -> Fields:
    """All but the results, and the block's own."""
    query, key, _, mask = problem[:4]
    resident, streamed, _ = roles(problem, kind)
    (batch, heads, rows, _), own = resident[0].shape, _own(problem, kind, tile, source, statistics_of)
    units = ceil_div(rows, tile.TILE_M * (1 + problem.causal))
    blocks = min(batch * heads * units, most_blocks)
    if own.get("slots", batch) < batch:  # a block then keeps to its own part of one slot
        blocks = own["slots"] * heads * units
    operands = Fields(
        resident=[source(array, tile.TILE_M, tile.PANEL) for array in resident],
        streamed=[source(array, tile.TILE_N, tile.PANEL) for array in streamed],
        mask=source(mask, tile.MASK_ROWS, 64) if mask else Packed(b"", ()),
    )
    operands.update(seeds=problem.seeds, rows=rows, columns=streamed[0].shape[2], query_heads=query.shape[1])
    operands.update(causal=problem.causal, group=query.shape[1] // key.shape[1], scale=problem.scale)
    operands.update(kept_scale=problem.kept_scale, dropped_below=problem.dropped_below)
    scheduler = Fields(work_tiles=batch * heads * units, blocks=blocks)
    last_tile = (rows - 1) // tile.TILE_M
    return Fields(operands=operands, own=own, scheduler=scheduler, units=units, heads=heads, last_tile=last_tile)


def unit_size(params: Fields, tile: Scope) -> tuple[int, float]:
    """A unit's work tiles, and about how many steps they take together."""
    operands = params["operands"]
    tiles = 1 + (operands["causal"] and params["last_tile"] > 0)
    steps = ceil_div(operands["columns"] + (tiles - 1) * tile.TILE_M, tile.TILE_N) + (tiles - 1) / 2
    return tiles, steps * (operands["group"] if tile.BY_KEYS else 1)
