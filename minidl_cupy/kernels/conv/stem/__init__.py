"""Layers with 1 to 8 input channels, which is to say a network's first."""

from collections.abc import Iterator

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.conv.stem import forward, input_grad, weight_grad
from minidl_cupy.kernels.conv.stem.layer import Layer
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

PASSES = {"forward": forward, "input_grad": input_grad, "weight_grad": weight_grad}
OFFERED_PLANS = 3


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    layer = Layer.of(problem, gpu, epilogue)
    if layer:
        module = PASSES[problem.conv_pass]
        fitting = [tiling for tiling in module.tilings(layer) if tiling.shared_bytes <= gpu.shared_bytes]
        for tiling in sorted(fitting, key=lambda tiling: tiling.estimate_us)[:OFFERED_PLANS]:
            yield tiling.plan()
