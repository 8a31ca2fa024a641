"""A chain of groups as the kernel of rows.cuh, if its rows lie along memory and fit in registers."""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from minidl.core.dtypes import compute_dtype
from minidl.fusion import Access, Expression, Group, Link
from minidl_cupy.compiler.codegen import sweeps
from minidl_cupy.compiler.codegen.body import Arrays
from minidl_cupy.compiler.codegen.domain import Domain, merge_axes
from minidl_cupy.compiler.codegen.launches import launch_alone
from minidl_cupy.compiler.codegen.row_body import RowWriter
from minidl_cupy.compiler.layout import Order
from minidl_cupy.device.headers import declarations, header, include
from minidl_cupy.device.kernel import WARP, Fields, Kernel, Launch, Pointer, ceil_div, round_up

_PATH = "compiler/codegen/rows.cuh"
MOST_THREADS: int = header(_PATH).ROW_THREADS
_LONE_ROW_THREADS = 128  # in a block whose teams take one row each
_SUMMING_THREADS = 256  # and many: two such blocks on an SM wait at different times
_SHORTEST_RUN = 16  # adjacent elements, in a row that has gaps
_MOST_STEPS, _MOST_ELEMENTS = 8, 32  # for each thread
_ROW_REGISTERS = 92  # of the 128 that a thread has
_FEWEST_TURNS = 2  # of a block that leaves partial sums


class Teams(NamedTuple):
    width: int  # threads to a row
    steps: int  # vectors to a thread


def choose_teams(vectors: int, most_steps: int) -> Teams | None:
    """For a row of so many vectors. A thread's merges cost about as much as one more step."""
    found = []
    for steps in range(1, most_steps + 1):
        threads = ceil_div(vectors, steps)
        width = round_up(threads, WARP) if threads > WARP else 1 << (threads - 1).bit_length()
        if width <= MOST_THREADS and (width >= 4 or steps == 1):  # fewer would use part of a memory sector
            found.append(Teams(width, steps))
    return min(found, key=lambda teams: teams.width * (teams.steps + 1), default=None)


def _joined(expressions: Sequence[Expression]) -> Expression:
    loads = dict.fromkeys(access for each in expressions for access in each.loads)
    nodes = {node.result: node for each in expressions for node in each.nodes}
    return Expression(tuple(loads), tuple(nodes.values()), tuple(item for each in expressions for item in each.stores))


def _step_registers(whole: Group, domain: Domain, link: Link) -> int:
    """About how many a thread needs for each of its vectors. `whole` has all the loads, and the columns' sums."""
    stored = set(whole.body.stores)
    varying = [access for access in whole.body.loads if not set(access.axes).isdisjoint(link.row_axes)]
    held = [access for access in varying if set(access.axes) - {None, *link.row_axes} or not domain.fixed]

    def words(access: Access) -> int:
        copies = 2 if whole.reductions and access not in stored else 1  # the next row's too
        return copies * ceil_div(domain.lanes * access.value.spec.dtype.itemsize, 4)

    widest = max([4, *(node.result.value.spec.dtype.itemsize for node in whole.body.nodes)])
    sums = sum(compute_dtype(item.primitive.dtype).itemsize for item in whole.reductions)
    computed = widest * (2 if sums else 1) + sums
    addresses = len(held) + sum(access.value not in link.private for access in stored)
    return sum(map(words, held)) + domain.lanes * computed // 4 + addresses


def _runs_along_memory(link: Link, order: Order) -> bool:
    inner = takewhile(lambda axis: axis in link.row_axes or link.shape[axis] == 1, reversed(order))
    length = math.prod(link.shape[axis] for axis in link.row_axes)
    return math.prod(link.shape[axis] for axis in inner) >= min(length, _SHORTEST_RUN)


def chain_launches(
    members: Sequence[tuple[Group, Order]], arrays: Arrays, sm_count: int, scratch: Callable[[int], Pointer]
) -> list[Launch]:
    """No launches if the groups must run one by one. Each comes with the order of its axes in memory."""
    groups, orders = [], []
    for group, own_order in members:
        assert group.link is not None
        link = group.link
        groups.append(group.through(link.axes, link.shape))
        orders.append(tuple(moved for axis in own_order if (moved := link.axes[axis]) is not None))
    if not all(_runs_along_memory(link, order) for order in orders):
        return []
    rank, order = len(link.shape), orders[0]
    other_axes = tuple(axis for axis in order if axis not in link.row_axes)
    across = [group for group in groups if group.reductions and group.reduced_axes != link.row_axes]
    sums = tuple(reduction for group in across for reduction in group.reductions)
    body, finale = _joined([group.body for group in groups]), _joined([group.finale for group in across])
    whole = Group(link.shape, body, reduced_axes=other_axes, reductions=sums, finale=finale)
    every = _joined([body, *(group.finale for group in groups if group.reduced_axes == link.row_axes)])
    strides = sweeps.expression_strides(every, arrays, rank)
    fixed = merge_axes(link.shape, other_axes, strides)
    swept = merge_axes(link.shape, [axis for axis in order if axis in link.row_axes], strides)
    domain = Domain(rank, fixed, swept, True, 1, any(sweeps.is_wide(group, arrays) for group in groups))
    domain = domain._replace(lanes=sweeps.lane_count(whole, arrays, domain))
    if _step_registers(whole, domain, link) > _ROW_REGISTERS:
        domain = domain._replace(lanes=ceil_div(domain.lanes, 2))
    if domain.lanes != 8 and any(arrays[access.value].is_packed for access in body.stores):
        return []
    most_steps = min(
        _MOST_STEPS, _MOST_ELEMENTS // domain.lanes, _ROW_REGISTERS // _step_registers(whole, domain, link)
    )
    if not (chosen := choose_teams(domain.swept_size // domain.lanes, most_steps)):
        return []

    writer = RowWriter(domain, arrays, link.private, sums)
    for group in groups:
        writer.add_group(group, group.reduced_axes == link.row_axes)
    struct = writer.finish(f"COUNT = {domain.lanes}", f"STEPS = {chosen.steps}")
    code = declarations(include(_PATH, *sorted(struct.headers)) + struct.text.replace("SELF", "Body"))
    teams = max(1, (_SUMMING_THREADS if sums else _LONE_ROW_THREADS) // chosen.width)
    blocks = ceil_div(domain.fixed_size, teams)
    shared_bytes = MOST_THREADS // WARP * max(sweeps.summary_bytes(group.reductions, 1) for group in groups)
    partials, merges = Pointer(None), []
    if sums:
        blocks = min(sm_count * (MOST_THREADS // round_up(teams * chosen.width, WARP)), ceil_div(blocks, _FEWEST_TURNS))
        shared_bytes = max(shared_bytes, teams // 2 * chosen.width * sweeps.summary_bytes(sums, domain.lanes))
        partials = scratch(sweeps.partials_bytes(whole, blocks))
        merges.append(launch_alone(sweeps.merging_sweep(whole, arrays, order, partials, blocks)))
    params = Fields(body=struct.params, partials=Fields(summaries=partials, outputs=domain.swept_size))
    params.update(rows=domain.fixed_size, width=chosen.width, length=domain.swept_size, teams=teams)
    kernel = Kernel("fused_rows", code.Rows(code.Body))
    return [Launch(kernel, (blocks,), teams * chosen.width, params, shared_bytes), *merges]
