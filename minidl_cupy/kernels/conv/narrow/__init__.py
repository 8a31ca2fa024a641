"""Layers with few channels in a group: each tile of pixels is loaded once, and the filter stays on the chip."""

from collections.abc import Iterator

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.conv.narrow import convolve, weight_grad
from minidl_cupy.kernels.conv.narrow.schedule import best_plans
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

_NARROW_CHANNELS = 64


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    geometry = problem.geometry
    narrower = min(geometry.group_in_channels, geometry.group_out_channels)
    if gpu.architecture < 80 or not problem.allows_tensor_cores or not 2 <= narrower <= _NARROW_CHANNELS:
        return
    module = weight_grad if problem.conv_pass == "weight_grad" else convolve
    yield from best_plans(module.candidates(problem, gpu, epilogue, gpu.architecture == 90), gpu)
