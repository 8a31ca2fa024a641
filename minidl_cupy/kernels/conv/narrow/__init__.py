"""Layers with few channels in a group: each tile of pixels is loaded once, and the filter stays on the chip."""

from collections.abc import Iterator

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.conv.narrow import fprop_dgrad, wgrad
from minidl_cupy.kernels.conv.narrow.schedule import best_schedules
from minidl_cupy.kernels.conv.narrow.walk import walk_of
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

_NARROW_CHANNELS = 64


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    narrower = min(problem.geometry.group_in_channels, problem.geometry.group_out_channels)
    if not gpu.has.cp_async or not problem.allows_tensor_cores or not 2 <= narrower <= _NARROW_CHANNELS:
        return
    if walk := walk_of(problem):
        kernel = wgrad if problem.conv_pass == "weight_grad" else fprop_dgrad
        for schedule in best_schedules(problem, gpu, kernel.workloads(problem, gpu, epilogue, walk)):
            yield kernel.plan(problem, gpu, epilogue, schedule)
