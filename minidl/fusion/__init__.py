"""Cuts a program into groups that each become one kernel. Pure: it knows shapes and dtypes, and no device."""

from minidl.core.program import Program
from minidl.fusion.casts import with_narrow_copies
from minidl.fusion.grouping import SumsBySample, form_groups
from minidl.fusion.ir import Access, Computed, Expression, FusedProgram, Group, Link, Operand, Reduction, Step
from minidl.fusion.joins import with_shared_joins
from minidl.fusion.normalize import normalize
from minidl.fusion.ordering import order_units

__all__ = ["Access", "Computed", "Expression", "FusedProgram", "Group", "Link", "Operand", "Reduction", "Step", "fuse"]


def fuse(program: Program, in_place: bool = True, sums_by_sample: SumsBySample = lambda *_: False) -> FusedProgram:
    """`in_place=False` holds every write back to the end, for inputs that may share memory."""
    normal = normalize(with_shared_joins(with_narrow_copies(program)))
    return order_units(normal, form_groups(normal, sums_by_sample), in_place)
