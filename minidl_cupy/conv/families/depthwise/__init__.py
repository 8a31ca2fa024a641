"""Convolutions whose groups have one input channel each. docs/kernels/depthwise.md compares the kernels."""

from collections.abc import Iterator

from minidl_cupy.conv.families.depthwise import direct, sliding, toeplitz
from minidl_cupy.conv.families.depthwise.flat import flatten
from minidl_cupy.conv.plan import Plan
from minidl_cupy.conv.problem import Epilogue, Problem
from minidl_cupy.runtime.device import DeviceFacts


def plans(problem: Problem, facts: DeviceFacts, epilogue: Epilogue) -> Iterator[Plan]:
    if problem.geometry.group_in_channels != 1:
        return
    yield from direct.plans(problem, facts, epilogue)
    flat = flatten(problem)
    if flat is not None:
        yield from sliding.plans(flat, facts, epilogue)
        yield from toeplitz.plans(flat, facts, epilogue)
