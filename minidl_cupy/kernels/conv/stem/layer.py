"""What the three passes share: the problem in two dimensions, and how blocks fill the card."""

import math
from typing import NamedTuple

from minidl.core.geometry import Axis
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.conv.sizing import as_images, warps_that_fit
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.problem import Epilogue, Problem

_MAX_IN_CHANNELS, _MAX_OUT_CHANNELS = 8, 4096
_MAX_ROW_BYTES = 1 << 28  # offsets within a row are 32-bit


class Layer(NamedTuple):
    problem: Problem
    gpu: DeviceProperties
    epilogue: Epilogue
    batch: int
    y: Axis
    x: Axis
    in_channels: int
    out_channels: int
    itemsize: int
    problem_bytes: int

    @property
    def gradient_alignment(self) -> int:
        """The widest copy that every pixel of the output is aligned to."""
        return math.gcd(self.out_channels * self.itemsize, 16)

    def launch_cost(self, cost: CostModel, serial: Cost, throughput: Cost, latency: Cost) -> Cost:
        """Memory overlaps the busiest SM's `throughput` and one block's `latency`, but not what is `serial`."""
        return cost(launch=1) + serial + longest(throughput, latency, cost(memory=cost.streaming(self.problem_bytes)))

    def resident_blocks(self, by_registers: int, shared_bytes: int) -> int:
        """On one SM."""
        return max(1, min(self.gpu.blocks_that_fit(shared_bytes), by_registers))


def layer_of(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Layer | None:
    """None if the family does not serve the problem."""
    geometry, itemsize, axes = problem.geometry, problem.dtype.itemsize, problem.geometry.window.axes
    if not gpu.has.cp_async or not problem.allows_tensor_cores or geometry.groups > 1 or len(axes) > 2:
        return None
    longest_row = max(axis.input + axis.before + abs(axis.after) + axis.stride for axis in axes)
    too_wide = geometry.in_channels > _MAX_IN_CHANNELS or geometry.out_channels > _MAX_OUT_CHANNELS
    if too_wide or longest_row * geometry.in_channels * itemsize > _MAX_ROW_BYTES:
        return None
    batch, axes = as_images(geometry)
    y, x = (axis if axis.kernel > 1 else axis._replace(dilation=1) for axis in axes)
    sizes = (geometry.in_channels, geometry.out_channels, itemsize, problem.nbytes)
    return Layer(problem, gpu, epilogue, batch, y, x, *sizes)


def blocks_by_registers(warps: int, registers: int) -> int:
    return max(1, warps_that_fit(registers) // warps)
