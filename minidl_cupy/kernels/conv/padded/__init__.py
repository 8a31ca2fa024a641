"""The `padded` family: channel counts that fill no whole vector, such as a detector's 255, are padded in the workspace.

The copies cost a pass over memory, but let the layer run on the kernels that load 16 bytes at a time.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from minidl.core.spec import Shape
from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, ceil_div, rebind, round_up
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.tuning.cost import CostModel
from minidl_cupy.tuning.plan import WORKSPACE_LIMIT, Plan
from minidl_cupy.tuning.problem import BIAS, WORKSPACE, Epilogue, Problem

_HEADER = header("kernels/conv/padded/resize.cuh")
Planner = Callable[[Problem, DeviceProperties, Epilogue], tuple[Plan, ...]]
Copy = tuple[Pointer, Shape, Pointer, Shape]  # from a source to a target

_VECTOR_BYTES, _ALIGNMENT = 16, 256
_OFFERED = 2


def _resizing(problem: Problem, copies: list[Copy]) -> Launch:
    """A filter's added output channels are rows past its last, so every array is resized as a matrix."""
    resize, table, blocks = _HEADER.Resize(problem.dtype), [], 0
    for source, (*rows, columns), target, target_shape in copies:
        size = math.prod(target_shape)
        blocks += ceil_div(size, resize.THREADS * resize.COUNT)
        table.append(Fields(source=source, source_rows=math.prod(rows), source_columns=columns, end_block=blocks))
        table[-1].update(target=target, target_size=size, target_columns=target_shape[-1])
    table += table[:1] * (resize.MAX_COPIES - len(table))
    return Launch(Kernel("conv_resize", resize), (blocks,), resize.THREADS, Fields(copies=table))


def _around(plan: Plan, problem: Problem, gpu: DeviceProperties, shapes: dict[Pointer, tuple[Shape, Shape]]) -> Plan:
    """Puts the copies around a plan for the padded problem. `shapes` has each buffer's own and its padded one."""
    places, pads, crops, end = {}, [], [], plan.workspace_bytes
    for buffer, (shape, padded_shape) in shapes.items():
        place = places[buffer.buffer] = Pointer(WORKSPACE.buffer, round_up(end, _ALIGNMENT))
        end = place.offset + math.prod(padded_shape) * problem.dtype.itemsize
        if buffer == problem.result:
            crops.append((place, padded_shape, buffer, shape))
        else:
            pads.append((buffer, shape, place, padded_shape))
    before, after = ([_resizing(problem, copies)] if copies else [] for copies in (pads, crops))
    moved_bytes = sum(math.prod(shape) for pair in shapes.values() for shape in pair) * problem.dtype.itemsize
    cost = CostModel("padded", gpu)
    return plan._replace(
        algorithm=f"padded:{plan.algorithm}",
        launches=(*before, *(rebind(launch, places) for launch in plan.launches), *after),
        cost=plan.cost + cost(launch=len(before + after), memory=cost.streaming(moved_bytes)),
        workspace_bytes=end,
    )


def padded_plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, planner: Planner) -> Iterator[Plan]:
    geometry, vector = problem.geometry, _VECTOR_BYTES // problem.dtype.itemsize
    in_channels, out_channels = round_up(geometry.in_channels, vector), round_up(geometry.out_channels, vector)
    padded = replace(problem, geometry=replace(geometry, in_channels=in_channels, out_channels=out_channels))
    stays_one_launch = problem.conv_pass == "input_grad" and max(geometry.window.stride) > 1
    if padded == problem or geometry.groups > 1 or stays_one_launch or not problem.allows_tensor_cores:
        return
    pairs = {b: (problem.shape_of(b), padded.shape_of(b)) for b in (*problem.operands, problem.result)}
    shapes = {buffer: pair for buffer, pair in pairs.items() if pair[0] != pair[1]}
    if problem.result in shapes:
        if epilogue.is_fused:  # it would see the added channels
            return
        has_bias = epilogue == store_epilogue(problem, bias=True)
        epilogue = store_epilogue(padded, has_bias)
        if has_bias:
            shapes[BIAS] = (pairs[problem.result][0][-1:], pairs[problem.result][1][-1:])
    if sum(math.prod(shape) for _, shape in shapes.values()) * problem.dtype.itemsize <= WORKSPACE_LIMIT:
        for plan in planner(padded, gpu, epilogue)[:_OFFERED]:
            yield _around(plan, problem, gpu, shapes)
