"""The `wgmma` family: TMA and warpgroup MMAs, for layers with tens of channels or more."""

from collections.abc import Iterator

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.conv.fold import folded
from minidl_cupy.kernels.conv.hopper import fprop_dgrad, wgrad, wgrad_shifted
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    if not gpu.has.wgmma or not problem.allows_tensor_cores:
        return
    problem, epilogue = folded(problem, epilogue)
    geometry = problem.geometry
    if any(count * problem.dtype.itemsize % 16 for count in (geometry.group_in_channels, geometry.group_out_channels)):
        return
    if problem.conv_pass == "weight_grad":
        yield from wgrad.plans(problem, gpu)
        yield from wgrad_shifted.plans(problem, gpu)
    else:
        yield from fprop_dgrad.plans(problem, gpu, epilogue)
