"""A group, with a place for each of its tensors, as sweeps of sweeps.cuh or as a product's epilogue."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from minidl.core.dtypes import compute_dtype
from minidl.core.primitives import MaxPoolGrad, Resample
from minidl.fusion import Access, Expression, Group, Reduction
from minidl.fusion.cut import COSTLY_OPS, pool_overlap
from minidl_cupy.compiler.codegen import indexed, tiling
from minidl_cupy.compiler.codegen.body import Arrays, BodyWriter, Struct, locate, prologue_strides, reducer_type
from minidl_cupy.compiler.codegen.domain import Domain, is_aligned, merge_axes, needs_wide_indices
from minidl_cupy.compiler.layout import VECTOR_BYTES, Order, Strides
from minidl_cupy.device.headers import declarations, include
from minidl_cupy.device.kernel import Fields, Pointer, ceil_div, round_up
from minidl_cupy.tuning.problem import Epilogue

MAX_LANES = 8
BYTES_IN_FLIGHT = 64  # for each thread: enough to cover memory's latency with two blocks on an SM
_MOST_HELD_BYTES = 144  # of a pipelined sweep's turn: two longer ones would spill
_COSTLY_INSTRUCTIONS = 10


class Sweep(NamedTuple):
    """`template` spells its C++ type, with a `{}` for each of `structs`."""

    template: str
    structs: tuple[Struct, ...]
    params: Fields
    blocks: int
    shared_bytes: int = 0


def expression_strides(expression: Expression, arrays: Arrays, rank: int) -> set[Strides]:
    found = {arrays[access.value].strides_in(access.axes, rank) for access in (*expression.loads, *expression.stores)}
    for node in expression.nodes:
        found.update(indexed.node_strides(node, partial(locate, arrays), rank))
    return found


def _pool_positions(group: Group) -> list[Strides]:
    results = [node.result for node in group.body.nodes if isinstance(node.primitive, MaxPoolGrad)]
    if group.anchor and group.prologue:
        results.append(Access.of(group.anchor.results[0]))
    found = [strides for result in results for strides in indexed.pool_positions(result, len(group.shape))]
    for node in group.body.nodes:
        if isinstance(node.primitive, Resample):
            found += [indexed.position_on(node.result, axis, len(group.shape)) for axis in node.primitive.axes]
    return found


def is_wide(group: Group, arrays: Arrays) -> bool:
    values = (*(group.prologue.reads if group.prologue else ()), *group.body.reads, *group.finale.reads, *group.stores)
    return needs_wide_indices(group.shape, [arrays[value] for value in values])


def lane_count(group: Group, arrays: Arrays, domain: Domain) -> int:
    """As many lanes as fill 16 bytes of the narrowest tensor, if the domain and the stores allow."""
    axis, rank = domain.lane_axis, domain.rank
    if axis is None or any(strides[axis] for strides in _pool_positions(group)):
        return 1
    accesses = (*group.body.loads, *group.body.stores, *(group.prologue.loads if group.prologue else ()))
    sizes = [access.value.spec.dtype.itemsize for access in accesses if axis in access.axes] or [4]
    widest = max(
        *sizes, *[summary_bytes([reduction], 2) - summary_bytes([reduction], 1) for reduction in group.reductions], 1
    )
    count = min(MAX_LANES, VECTOR_BYTES // min(sizes), 2 * VECTOR_BYTES // max(sizes), 4 * VECTOR_BYTES // widest)
    count = math.gcd(count, (domain.swept if domain.lanes_are_swept else domain.fixed)[0].size)
    for access in group.body.stores:
        array = arrays[access.value]
        strides = array.strides_in(access.axes, rank)
        others = [strides[dim.axis] for dim in (*domain.fixed, *domain.swept) if dim.axis != axis]
        while count > 1 and not (strides[axis] == 1 and is_aligned(array, others, count)):
            count //= 2
    return count


def _body_domain(group: Group, arrays: Arrays, order: Order) -> Domain:
    rank, shape = len(group.shape), group.shape
    loads = [arrays[access.value].strides_in(access.axes, rank) for access in group.body.loads]
    if group.prologue:
        loads += [prologue_strides(arrays[access.value], access, rank)[0] for access in group.prologue.loads]
    strides = {*expression_strides(group.body, arrays, rank), *loads, *_pool_positions(group)}
    if group.reductions:
        fixed = merge_axes(shape, [axis for axis in order if axis not in group.reduced_axes], strides)
        swept = merge_axes(shape, [axis for axis in order if axis in group.reduced_axes], strides)
        lanes_are_swept = not fixed or (bool(swept) and order.index(swept[0].axis) > order.index(fixed[0].axis))
    else:
        dims = merge_axes(shape, order, strides)
        per_channel = len(dims) > 1 and any([dim for dim in dims if load[dim.axis]] == dims[:1] for load in loads)
        fixed, swept = (dims[:1], dims[1:]) if per_channel else ([], dims)
        lanes_are_swept = not per_channel
    domain = Domain(rank, fixed, swept, lanes_are_swept, 1, is_wide(group, arrays))
    return domain._replace(lanes=lane_count(group, arrays, domain))


def can_pack_masks(group: Group, arrays: Arrays, order: Order) -> bool:
    """Whether each of its threads would store whole bytes of a mask that has one bit an element."""
    return _body_domain(group, arrays, order).lanes == 8


def costly_ops(group: Group) -> int:
    return sum(node.primitive.name in COSTLY_OPS for node in group.body.nodes)


def _step_bytes(group: Group, arrays: Arrays, domain: Domain) -> int:
    """That a thread loads."""
    loads = [(arrays[access.value], access.axes) for access in group.body.loads]
    moving = sum(array.dtype.itemsize for array, axes in loads if domain.varies(array.strides_in(axes, domain.rank)))
    for node in group.body.nodes:
        if isinstance(node.primitive, MaxPoolGrad):
            moving += pool_overlap(node.primitive) * sum(table.value.spec.dtype.itemsize for table in node.tables)
    return moving * domain.lanes


def _is_pipelined(group: Group, turn_bytes: int) -> bool:
    """Reductions and a pool's gradient take many registers. It gains nothing where fetching is most of the work."""
    primitives = [node.primitive for node in group.body.nodes]
    pools = [primitive for primitive in primitives if isinstance(primitive, MaxPoolGrad)]
    if group.prologue or any(isinstance(primitive, Resample) for primitive in primitives):
        return False
    return bool(pools or group.reductions) and turn_bytes <= _MOST_HELD_BYTES and all(map(indexed.holds_claims, pools))


def _unroll(group: Group, arrays: Arrays, domain: Domain) -> int:
    overlaps = [pool_overlap(node.primitive) for node in group.body.nodes if isinstance(node.primitive, MaxPoolGrad)]
    if not group.prologue and any(isinstance(node.primitive, Resample) for node in group.body.nodes):
        return 1 if group.reductions else max(4 // domain.lanes, 1)
    if group.prologue or overlaps:
        return 2 if overlaps == [1] else 1  # a window's loads are many already
    steps = BYTES_IN_FLIGHT // max(_step_bytes(group, arrays, domain), 1)
    return 4 if steps >= 4 and len(group.body.nodes) < 12 else 2 if steps >= 2 else 1


def summary_bytes(reductions: Sequence[Reduction], count: int) -> int:
    """No less than the size of the summary of `count` lanes."""
    total = 0
    for reduction in reductions:
        op, size = reduction.primitive.op, compute_dtype(reduction.primitive.dtype).itemsize
        lanes = {"moments": (2 * count + 1) * size, "argmax": 16 * count, "argmin": 16 * count}.get(op, count * size)
        total += round_up(lanes, 8)
    return total


def partials_bytes(group: Group, slots: int) -> int:
    return slots * group.reductions[0].results[0].value.spec.size * summary_bytes(group.reductions, 1)


def _finale(group: Group, arrays: Arrays, order: Order) -> tuple[Struct, Domain]:
    rank = len(group.shape)
    kept = [axis for axis in order if axis not in group.reduced_axes]
    dims = merge_axes(group.shape, kept, expression_strides(group.finale, arrays, rank))
    domain = Domain(rank, dims, [], False, 1, is_wide(group, arrays))
    writer = BodyWriter(domain, arrays)
    writer.take_summaries(group.reductions)
    writer.evaluate(group.finale)
    return writer.finish(), domain


def _partials(summaries: Pointer, outputs: int) -> Fields:
    return Fields(summaries=summaries, outputs=outputs)


def merging_sweep(group: Group, arrays: Arrays, order: Order, partials: Pointer, slots: int) -> Sweep:
    finale, domain = _finale(group, arrays, order)
    tiles = tiling.tile_merge(domain.fixed_size, slots)
    tiling_params = Fields(tiles.params(domain), swept_size=slots)
    params = Fields(partials=_partials(partials, domain.fixed_size), finale=finale.params, tiling=tiling_params)
    template = f"Merging<{reducer_type(group.reductions, '1')}, {{}}>"
    return Sweep(template, (finale,), params, tiles.blocks, tiling.THREADS * summary_bytes(group.reductions, 1))


def group_sweeps(
    group: Group, arrays: Arrays, order: Order, sm_count: int, scratch: Callable[[int], Pointer]
) -> list[Sweep]:
    """The sweeps that run a group with no product, one after the other. `order` is that of its axes in memory."""
    if not math.prod(size for axis, size in enumerate(group.shape) if axis not in group.reduced_axes):
        return []
    domain = _body_domain(group, arrays, order)
    writer, unroll = BodyWriter(domain, arrays), _unroll(group, arrays, domain)
    pipelined = _is_pipelined(group, unroll * _step_bytes(group, arrays, domain))
    if group.anchor and group.prologue:
        writer.pool(group.anchor, group.prologue)
    writer.evaluate(group.body)
    writer.reduce(group.reductions)
    body = writer.finish(f"COUNT = {domain.lanes}", f"UNROLL = {unroll}", f"PIPELINED = {int(pipelined)}")
    if not group.reductions and not domain.fixed:
        blocks = ceil_div(domain.swept_size, tiling.THREADS * domain.lanes * unroll)
        return [Sweep("Flat<{}>", (body,), Fields(body=body.params, size=domain.swept_size), blocks)]
    if not group.reductions:
        tiles = tiling.tile_map(domain, sm_count, unroll, pipelined)
        params = Fields(body=body.params, tiling=tiles.params(domain), last_block=tiles.blocks - 1)
        return [Sweep("Tiled<{}>", (body,), params, tiles.blocks)]
    tiles = tiling.tile_reduction(domain, sm_count, unroll)
    shared_bytes = tiling.THREADS * summary_bytes(group.reductions, 1 if domain.lanes_are_swept else domain.lanes)

    def reducing(sink: str, structs: tuple[Struct, ...], sink_params: Fields) -> Sweep:
        template = f"Reducing<{{}}, {sink}, {str(domain.lanes_are_swept).lower()}>"
        params = Fields(body=body.params, sink=sink_params, tiling=tiles.params(domain))
        return Sweep(template, (body, *structs), params, tiles.blocks, shared_bytes)

    if tiles.splits == 1:
        finale, _ = _finale(group, arrays, order)
        return [reducing("Finishing<{}>", (finale,), Fields(finale=finale.params))]
    partials = scratch(partials_bytes(group, tiles.splits))
    return [
        reducing("Partials", (), _partials(partials, domain.fixed_size)),
        merging_sweep(group, arrays, order, partials, tiles.splits),
    ]


def operation_count(group: Group) -> int:
    """About how many instructions its body spends on an element."""
    return (
        len(group.body.nodes)
        + _COSTLY_INSTRUCTIONS * costly_ops(group)
        + len(group.body.loads)
        + len(group.body.stores)
        + 1
    )


def fused_epilogue(group: Group, arrays: Arrays, order: Order, bias: Pointer | None, partials: Pointer) -> Epilogue:
    """A product's group as the functor that its kernel calls. `order` ends with the channels."""
    assert group.anchor is not None
    rank, channels, (result,) = len(group.shape), group.shape[order[-1]], group.anchor.results
    strides = expression_strides(group.body, arrays, rank)
    fixed, swept = merge_axes(group.shape, order[-1:], strides), merge_axes(group.shape, order[:-1], strides)
    # The kernel chooses the lanes; this is the most that it can.
    domain = Domain(rank, fixed, swept, False, math.gcd(channels, VECTOR_BYTES), is_wide(group, arrays))
    writer = BodyWriter(domain, arrays)
    writer.take_result(Access.of(result))
    writer.evaluate(group.body)
    writer.reduce(group.reductions)
    body, reduces = writer.finish(), bool(group.reductions)
    code = declarations(include("compiler/codegen/fused_epilogue.cuh") + body.text.replace("SELF", "EpilogueBody"))
    functor = code.FusedEpilogue(result.spec.dtype, code.EpilogueBody, HAS_BIAS=bias is not None, REDUCES=reduces)
    params = Fields(body=body.params, bias_values=bias or Pointer(None))
    params.update(partials=_partials(partials if reduces else Pointer(None), channels))
    samples = group.reductions[0].results[0].value.spec.size // channels if reduces else 1
    return Epilogue(functor, params, reduces, operation_count(group), bool(writer.fetched), samples)
