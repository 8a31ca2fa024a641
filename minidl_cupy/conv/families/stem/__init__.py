"""Layers with 1 to 8 input channels, which is to say a network's first. The kernels are in cuda/conv/stem."""

from collections.abc import Iterator

from minidl_cupy.conv.families.stem import forward, input_grad, weight_grad
from minidl_cupy.conv.families.stem.layer import Layer
from minidl_cupy.conv.plan import Plan
from minidl_cupy.conv.problem import Epilogue, Problem
from minidl_cupy.runtime.device import DeviceFacts

PASSES = {"forward": forward, "input_grad": input_grad, "weight_grad": weight_grad}
OFFERED_PLANS = 3


def plans(problem: Problem, facts: DeviceFacts, epilogue: Epilogue) -> Iterator[Plan]:
    layer = Layer.of(problem, facts, epilogue)
    if layer:
        module = PASSES[problem.conv_pass]
        fitting = [tiling for tiling in module.tilings(layer) if tiling.shared_bytes <= facts.shared_bytes]
        for tiling in sorted(fitting, key=lambda tiling: tiling.estimate_us)[:OFFERED_PLANS]:
            yield tiling.plan()
