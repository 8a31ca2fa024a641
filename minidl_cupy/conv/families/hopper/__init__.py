"""The `wgmma` family: Hopper's copy engine and warpgroup products, for layers with tens of channels or more."""

from collections.abc import Iterator
from dataclasses import replace

from minidl.core.geometry import Window
from minidl_cupy.conv.families.hopper import gather, weight_grad
from minidl_cupy.conv.plan import Plan
from minidl_cupy.conv.problem import Epilogue, Problem, store_epilogue
from minidl_cupy.runtime.device import DeviceFacts


def _folded(problem: Problem) -> Problem:
    """The same memory as an easier problem, where windows tile the image as in a patch embedding.

    A filter row is then one pixel with more channels, and each row of windows is a sample of its own.
    """
    geometry = problem.geometry
    axes = geometry.window.axes
    tiles = all((a.stride, a.dilation, a.before, a.input) == (a.kernel, 1, 0, a.kernel * a.output) for a in axes)
    if not tiles or geometry.groups > 1 or len(axes) != 2 or axes[1].kernel == 1:
        return problem
    rows, columns = axes
    window = Window((rows.kernel, columns.output), (rows.kernel, 1), (rows.kernel, 1), ((0, 0), (0, 0)), (1, 1))
    channels = geometry.in_channels * columns.kernel
    return replace(
        problem, geometry=replace(geometry, batch=geometry.batch * rows.output, in_channels=channels, window=window)
    )


def plans(problem: Problem, facts: DeviceFacts, epilogue: Epilogue) -> Iterator[Plan]:
    if facts.architecture != 90 or not problem.allows_tensor_cores:
        return
    if problem.conv_pass != "input_grad":
        problem = _folded(problem)
    elif epilogue == store_epilogue(problem):  # any other would see the folded pixels and channels
        problem = _folded(problem)
        epilogue = store_epilogue(problem)
    geometry = problem.geometry
    if any(count * problem.dtype.itemsize % 16 for count in (geometry.group_in_channels, geometry.group_out_channels)):
        return
    if problem.conv_pass == "weight_grad":
        yield from weight_grad.plans(problem, facts)
    else:
        yield from gather.plans(problem, facts, epilogue)
