"""Convolutions and matrix products, as plans of kernels/conv with their group as the epilogue."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.core.geometry import ConvGeometry, Window
from minidl.core.primitives import Conv, ConvInputGrad, ConvPass, ConvWeightGrad, Matmul
from minidl.core.program import Value
from minidl.fusion import Access, Group, Step
from minidl.fusion.cut import COSTLY_OPS
from minidl.fusion.ir import Unit
from minidl_cupy.compiler.codegen.launches import launch_alone
from minidl_cupy.compiler.codegen.sweeps import conv_epilogue, merging_sweep, partials_bytes
from minidl_cupy.compiler.layout import Array, Order, channels_last
from minidl_cupy.compiler.lowering.tasks import FOLLOW_UP, Builder
from minidl_cupy.device.kernel import Pointer, rebind
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.tuning.problem import BIAS, WORKSPACE, Epilogue, Pass, Problem

_PASSES: dict[type, Pass] = {Conv: "forward", ConvInputGrad: "input_grad", ConvWeightGrad: "weight_grad"}
_POINT = Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))
_MOST_COSTLY_OPS = 1
_PARTIALS = Pointer("partials")


class Product(NamedTuple):
    """A problem whose operands are in place. `order` is that of the result's axes in memory."""

    problem: Problem
    places: dict[Any, Pointer]
    order: Order


def _place(builder: Builder, problem: Problem, order: Order, *operands: tuple[Array, Order]) -> Product:
    names = (*problem.operands, BIAS)
    places = {name.buffer: builder.dense(*operand).pointer for name, operand in zip(names, operands, strict=False)}
    return Product(problem, places, order)


def _as_convolution(builder: Builder, primitive: Matmul, left: Array, right: Array) -> Product:
    """A matrix product is a 1x1 convolution, in whichever pass finds the operands as they lie. Batches are groups."""
    *leading, rows, inner = left.shape
    columns, groups = right.shape[-1], math.prod(leading)
    *batch, row, column = range(len(left.shape))
    rows_outside, columns_outside = (row, *batch, column), (column, *batch, row)
    row_major, column_major = (*batch, row, column), (*batch, column, row)

    def problem(conv_pass: Pass, pixels: int, in_channels: int, out_channels: int) -> Problem:
        geometry = ConvGeometry(pixels, groups * in_channels, groups * out_channels, max(groups, 1), _POINT)
        return Problem(conv_pass, geometry, left.dtype, primitive.precision)

    if right.layout.is_dense(column_major):
        forward = problem("forward", rows, inner, columns)
        return _place(builder, forward, rows_outside, (left, rows_outside), (right, column_major))
    if left.layout.is_dense(columns_outside) and not left.layout.is_dense(rows_outside):
        weight_grad = problem("weight_grad", inner, columns, rows)
        return _place(builder, weight_grad, row_major, (right, rows_outside), (left, columns_outside))
    input_grad = problem("input_grad", rows, columns, inner)
    return _place(builder, input_grad, rows_outside, (left, rows_outside), (right, row_major))


def prepare_product(builder: Builder, step: Step) -> Product:
    primitive, operands = step.primitive, [builder.locate(operand) for operand in step.operands]
    if isinstance(primitive, Matmul):
        return _as_convolution(builder, primitive, *operands)
    assert isinstance(primitive, ConvPass)
    problem = Problem(_PASSES[type(primitive)], primitive.geometry, operands[0].dtype, primitive.precision)
    order = channels_last(len(operands[0].shape))
    return _place(builder, problem, order, *zip(operands, (order, order, (0,)), strict=False))


def _launch(builder: Builder, unit: Unit, product: Product, epilogue: Epilogue, places: dict[Any, Pointer]) -> int:
    """Returns how many slots of statistics are published."""
    plan = builder.planner(product.problem, epilogue)
    places.update(product.places)
    places[WORKSPACE.buffer] = builder.scratch(plan.workspace_bytes)
    if isinstance(unit, Group) and epilogue.gathers_statistics:
        places[_PARTIALS.buffer] = builder.scratch(partials_bytes(unit, plan.statistics_slots))
    aside = product.problem.conv_pass == "weight_grad"
    builder.add([rebind(launch, places) for launch in plan.launches], unit, plan.algorithm, aside)
    return plan.statistics_slots


def lower_plain(builder: Builder, step: Step, product: Product) -> None:
    (result,) = step.results
    array = builder.arrays[result] = builder.new_array(result.spec, product.order)
    epilogue = store_epilogue(product.problem, BIAS.buffer in product.places)
    _launch(builder, step, product, epilogue, {product.problem.result.buffer: array.pointer})


def takes_epilogue(group: Group, product: Product) -> bool:
    # An epilogue has few warps to hide long arithmetic behind. GELU's slope is quicker in a pass of its own.
    costly = sum(node.primitive.name in COSTLY_OPS for node in group.body.nodes)
    has_work = bool(group.body.nodes or group.reductions) and costly <= _MOST_COSTLY_OPS
    return has_work and product.problem.conv_pass != "weight_grad" and not product.problem.is_empty


def without_anchor(group: Group) -> Group:
    """What is left to do once the anchor's result is in memory."""
    assert group.anchor is not None
    result = Access.of(group.anchor.results[0])
    stores = tuple(access for access in group.body.stores if access != result)
    return group._replace(anchor=None, body=group.body._replace(loads=(result, *group.body.loads), stores=stores))


def lower_fused(builder: Builder, group: Group, product: Product) -> None:
    # Names in place of slots make the epilogue equal for equal layers, so that plans and tunings are shared.
    values: Sequence[Value] = list(dict.fromkeys([*group.body.reads, *group.stores, *group.finale.reads]))
    named = {value: builder.arrays[value]._replace(pointer=Pointer(f"tensor{at}")) for at, value in enumerate(values)}
    places = {named[value].pointer.buffer: builder.arrays[value].pointer for value in values}
    epilogue = conv_epilogue(group, named, product.order, BIAS if BIAS.buffer in product.places else None, _PARTIALS)
    slots = _launch(builder, group, product, epilogue, places)
    if group.reductions:
        merge = merging_sweep(group, builder.arrays, product.order, places[_PARTIALS.buffer], slots)
        builder.add([launch_alone(merge)], group, FOLLOW_UP)
