"""Chooses, for one kernel, which values to load and which to compute again.

Costs are bytes of memory traffic for each element of the domain. A value that is in memory costs its size. One that an
earlier kernel has in registers costs twice that, since it must be stored first. Arithmetic is nearly free.
"""

import math
from collections.abc import Container, Mapping
from typing import NamedTuple

from minidl.core.primitives import MaxPoolGrad, Pointwise, Resample, Reshape
from minidl.core.primitives.resampling import tap_count
from minidl.core.program import Value
from minidl.fusion.ir import NORMAL_CDF, Access, Computed

CHEAP = 0.04
COSTLY = 0.6
INDEXED = 1.2
TAP = 0.45
LONE_TAP = 1.8  # where the channels fill no vector, so that lanes share no index
COSTLY_OPS = {"exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf", "pow", "atan2", "mod", NORMAL_CDF}

RECOMPUTE_DEPTH = 16  # how many operations deep to look behind a value that could be loaded

# What a kernel does for each value, in order: the node that computes it, or None to load it, and what that costs.
Choice = dict[Access, tuple[Computed | None, float]]


class Knowledge(NamedTuple):
    """What earlier kernels offer."""

    recipes: Mapping[Value, Computed]  # the values that this kernel may compute
    held: Container[Value]  # those that an earlier kernel has, or that are inputs
    stored: Container[Value]  # those of `held` that are in memory already


def total_cost(choice: Choice) -> float:
    return sum([cost for _, cost in choice.values()])


def loads_of(choice: Choice) -> list[Access]:
    return [access for access, (node, _) in choice.items() if node is None]


def nodes_of(choice: Choice) -> list[Computed]:
    return [node for node, _ in choice.values() if node is not None]


def pool_overlap(primitive: MaxPoolGrad) -> int:
    """How many windows can hold one cell."""
    return math.prod((axis.span - 1) // axis.stride + 1 for axis in primitive.window.axes)


def is_slow(node: Computed) -> bool:
    """Whether it takes about ten instructions or more."""
    return not isinstance(node.primitive, Pointwise) or node.primitive.op in (*COSTLY_OPS, "div", "sqrt")


def _operation_cost(node: Computed) -> float:
    if isinstance(node.primitive, Pointwise):
        return COSTLY if node.primitive.op in COSTLY_OPS else CHEAP
    if isinstance(node.primitive, MaxPoolGrad):
        return INDEXED * pool_overlap(node.primitive)
    if isinstance(node.primitive, Resample):
        source, *tables = node.tables
        read = source.value.spec.nbytes / max(node.result.value.spec.size, 1)
        per_tap = LONE_TAP if math.prod(source.shape[1:2]) % 4 else TAP
        return read + per_tap * tap_count([table.shape for table in tables])
    if isinstance(node.primitive, Reshape):
        return node.result.value.spec.dtype.itemsize + INDEXED
    return INDEXED if node.tables else CHEAP


class _Search:
    def __init__(self, knowledge: Knowledge, rank: int, present: Container[Access]) -> None:
        self.knowledge, self.rank, self.present = knowledge, rank, present
        self.best: dict[Access, Choice] = {}

    def choose(self, access: Access, depth: int | None = None) -> Choice | None:
        """`depth` is None until a loadable value is passed, and then counts down. None means: too deep."""
        if access in self.best:
            return self.best[access]
        if access in self.present:
            return {}
        value = access.value
        if value not in self.knowledge.held:
            choice = None if depth == 0 else self.compute(access, depth and depth - 1)
        elif access.rank < self.rank:
            choice = {access: (None, CHEAP)}
        else:
            cost = value.spec.dtype.itemsize * (1 if value in self.knowledge.stored else 2)
            choice = {access: (None, cost)}
            if depth != 0 and value in self.knowledge.recipes:
                again = self.compute(access, (depth or RECOMPUTE_DEPTH) - 1)
                if again is not None and total_cost(again) < cost:
                    choice = again
        if choice is not None:
            self.best[access] = choice
        return choice

    def compute(self, access: Access, depth: int | None) -> Choice | None:
        node = self.knowledge.recipes[access.value].through(access.axes)
        choice: Choice = {}
        for operand in node.accesses:
            part = self.choose(operand, depth)
            if part is None:
                return None
            choice.update(part)
        choice[access] = (node, _operation_cost(node) if access.rank == self.rank else 0.0)
        return choice


def choose_cut(root: Access, rank: int, knowledge: Knowledge, present: Container[Access] = ()) -> Choice:
    """A cheap way to `root` in a domain of `rank` axes, for a kernel that has the values in `present` anyway."""
    return _Search(knowledge, rank, present).choose(root) or {}
