"""Arithmetic that the planners of the narrow, stem and depthwise families share."""

from minidl.core.geometry import Axis, ConvGeometry
from minidl_cupy.device.kernel import WARP, ceil_div, round_up
from minidl_cupy.kernels.conv.walk import UNIT_AXIS
from minidl_cupy.tuning.problem import Epilogue

MAX_GRID_Y = 65535
MAX_REGISTERS = 255  # of a thread
SCHEDULERS = 4  # in an SM, each with a register file of its own
_FILE_REGISTERS = 1 << 14


def as_images(geometry: ConvGeometry) -> tuple[int, tuple[Axis, ...]]:
    """The batch and the axes, where a batch of 1-D signals becomes the rows of one image."""
    axes = geometry.window.axes
    return (1, (UNIT_AXIS._replace(input=geometry.batch), *axes)) if len(axes) == 1 else (geometry.batch, axes)


def even_part(size: int, limit: int, multiple: int = 1) -> int:
    """The size of the fewest parts of at most `limit` that cover `size`, as equal as `multiple` allows."""
    return round_up(ceil_div(size, ceil_div(size, limit)), multiple)


def warps_that_fit(registers: int) -> int:
    """How many warps one SM holds if a thread needs about so many registers."""
    return SCHEDULERS * (_FILE_REGISTERS // (WARP * round_up(min(registers, MAX_REGISTERS), 8)))


def statistics_bytes(epilogue: Epilogue, width: int, word_bytes: int = 4) -> int:
    """Room for the Statistics of an epilogue fragment: at most three words for each column, and two counts."""
    return (3 * width + 2) * word_bytes if epilogue.gathers_statistics else 0
