"""What the three passes share: the problem in two dimensions, and how blocks fill the card."""

import math
from dataclasses import dataclass

from minidl.core.geometry import Axis
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, ceil_div, round_up
from minidl_cupy.tuning.plan import CYCLES_PER_US, LAUNCH_US, longest, memory_us
from minidl_cupy.tuning.problem import Epilogue, Problem

MAX_IN_CHANNELS = 8
MAX_OUT_CHANNELS = 4096
MAX_ROW_BYTES = 1 << 28  # offsets within a row are 32-bit

_REGISTERS_PER_FILE = 1 << 14


@dataclass(frozen=True)
class Layer:
    problem: Problem
    gpu: DeviceProperties
    epilogue: Epilogue
    batch: int
    vertical: Axis
    horizontal: Axis
    in_channels: int
    out_channels: int
    itemsize: int

    @staticmethod
    def of(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> "Layer | None":
        """None if the family does not serve the problem. The samples of a 1-D problem become the rows of one image."""
        geometry, itemsize = problem.geometry, problem.dtype.itemsize
        axes, channels = geometry.window.axes, (geometry.in_channels, geometry.out_channels)
        if (
            gpu.architecture < 80
            or not problem.allows_tensor_cores
            or geometry.groups > 1
            or len(axes) > 2
            or geometry.in_channels > MAX_IN_CHANNELS
            or geometry.out_channels > MAX_OUT_CHANNELS
            or any(
                (axis.input + axis.before + abs(axis.after) + axis.stride) * geometry.in_channels * itemsize
                > MAX_ROW_BYTES
                for axis in axes
            )
        ):
            return None
        batch, vertical = (geometry.batch, axes[0]) if len(axes) == 2 else (1, Axis(geometry.batch, 1, 1, 0, 0, 1))
        vertical, horizontal = (axis if axis.kernel > 1 else axis._replace(dilation=1) for axis in (vertical, axes[-1]))
        return Layer(problem, gpu, epilogue, batch, vertical, horizontal, *channels, itemsize)

    @property
    def pixel_bytes(self) -> int:
        return self.in_channels * self.itemsize

    @property
    def gradient_unit(self) -> int:
        """The widest copy that every pixel of the output is aligned to."""
        return math.gcd(self.out_channels * self.itemsize, 16)

    def kernel_us(self, serial: float, throughput: float, latency: float) -> float:
        """A launch's time, from counts of cycles whose weights were fitted to an H200's timings.

        Nothing overlaps the `serial` ones, half a launch's usual cost among them. Memory's time overlaps the busiest
        SM's `throughput` and one block's `latency`.
        """
        memory = memory_us(self.problem.nbytes, self.gpu) * CYCLES_PER_US
        return LAUNCH_US / 2 + (serial + longest(throughput, latency, memory)) / CYCLES_PER_US

    def resident_blocks(self, by_registers: int, shared_bytes: int) -> int:
        """On one SM."""
        return max(1, min(self.gpu.blocks_that_fit(shared_bytes), by_registers))


def blocks_by_registers(warps: int, registers: int) -> int:
    """How many blocks an SM holds if a thread needs about so many registers. It has four register files."""
    return max(1, 4 * (_REGISTERS_PER_FILE // (WARP * round_up(min(registers, 255), 8))) // warps)


def even_parts(length: int, largest: int, multiple: int = 1) -> int:
    """The size of the fewest parts, as equal as `multiple` allows, that cover `length` and are at most `largest`."""
    return ceil_div(length, ceil_div(length, largest) * multiple) * multiple
