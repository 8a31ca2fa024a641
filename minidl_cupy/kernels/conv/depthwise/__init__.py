"""Convolutions whose groups have one input channel each. README.md compares the kernels."""

from collections.abc import Iterator

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.conv.depthwise import banded, direct, sliding, toeplitz
from minidl_cupy.kernels.conv.depthwise.images import image_pass
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem


def plans_by_sample(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    """Those that can keep each sample's statistics apart."""
    if problem.geometry.group_in_channels == 1 and (images := image_pass(problem)):
        yield from sliding.plans(images, gpu, epilogue)


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    if problem.geometry.group_in_channels != 1:
        return
    yield from direct.plans(problem, gpu, epilogue)
    yield from banded.plans(problem, gpu, epilogue)
    if images := image_pass(problem):
        yield from toeplitz.plans(images, gpu, epilogue)
        yield from sliding.plans(images, gpu, epilogue)
