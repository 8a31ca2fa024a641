"""The `wgmma` family: Hopper's copy engine and warpgroup products, for layers with tens of channels or more."""

from collections.abc import Iterator

from minidl_cupy.conv.families.hopper import gather, weight_grad
from minidl_cupy.conv.fold import folded
from minidl_cupy.conv.plan import Plan
from minidl_cupy.conv.problem import Epilogue, Problem
from minidl_cupy.runtime.device import DeviceFacts


def plans(problem: Problem, facts: DeviceFacts, epilogue: Epilogue) -> Iterator[Plan]:
    if facts.architecture != 90 or not problem.allows_tensor_cores:
        return
    problem, epilogue = folded(problem, epilogue)
    geometry = problem.geometry
    if any(count * problem.dtype.itemsize % 16 for count in (geometry.group_in_channels, geometry.group_out_channels)):
        return
    if problem.conv_pass == "weight_grad":
        yield from weight_grad.plans(problem, facts)
    else:
        yield from gather.plans(problem, facts, epilogue)
