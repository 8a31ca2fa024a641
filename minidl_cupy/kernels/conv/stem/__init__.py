"""Layers with 1 to 8 input channels, which is to say a network's first."""

from collections.abc import Iterator

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.conv.stem import dgrad, fprop, wgrad
from minidl_cupy.kernels.conv.stem.layer import layer_of
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

_KERNELS = {"forward": fprop, "input_grad": dgrad, "weight_grad": wgrad}
_OFFERED = 3


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    if layer := layer_of(problem, gpu, epilogue):
        tilings = _KERNELS[problem.conv_pass].tilings(layer)
        fitting = [tiling for tiling in tilings if tiling.shared_bytes <= gpu.shared_bytes]
        for tiling in sorted(fitting, key=lambda tiling: tiling.cost().cycles)[:_OFFERED]:
            yield tiling.plan()
