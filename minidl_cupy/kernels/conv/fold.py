"""The same memory as an easier problem, where windows tile the image as in a patch embedding."""

from dataclasses import replace

from minidl.core.geometry import ConvGeometry, Window
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.tuning.problem import Epilogue, Problem


def has_patches(geometry: ConvGeometry) -> bool:
    """Whether it is 2-D, with one group, and its windows tile the image."""
    axes = geometry.window.axes
    tiles = all((a.stride, a.dilation, a.before, a.input) == (a.kernel, 1, 0, a.kernel * a.output) for a in axes)
    return tiles and len(axes) == 2 and geometry.groups == 1


def folded(problem: Problem, epilogue: Epilogue) -> tuple[Problem, Epilogue]:
    """Makes a filter row one pixel with more channels, and each row of windows a sample. Others pass through."""
    geometry = problem.geometry
    axes = geometry.window.axes
    # Any other epilogue or order of partials would see the folded pixels and channels.
    plain = problem.conv_pass != "input_grad" or epilogue == store_epilogue(problem)
    plain = plain and problem.partial_order == "channels_last"
    if not (has_patches(geometry) and plain and axes[1].kernel > 1):
        return problem, epilogue
    rows, columns = axes
    window = Window((rows.kernel, columns.output), (rows.kernel, 1), (rows.kernel, 1), ((0, 0), (0, 0)), (1, 1))
    batch, channels = geometry.batch * rows.output, geometry.in_channels * columns.kernel
    problem = replace(problem, geometry=replace(geometry, batch=batch, in_channels=channels, window=window))
    return problem, store_epilogue(problem) if problem.conv_pass == "input_grad" else epilogue
