"""Convolutions and matrix products, as plans of their kernels with their group as the epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.core.primitives import Conv, ConvInputGrad, ConvPass, ConvWeightGrad, Matmul
from minidl.core.program import Value
from minidl.fusion import Access, FusedProgram, Group, Step
from minidl.fusion.ir import Unit
from minidl.fusion.ordering import MOST_EARLY_BYTES
from minidl_cupy.compiler.codegen.launches import launch_alone
from minidl_cupy.compiler.codegen.sweeps import (
    costly_ops,
    fused_epilogue,
    merging_sweep,
    operation_count,
    partials_bytes,
)
from minidl_cupy.compiler.layout import Order, channels_last, row_major
from minidl_cupy.compiler.lowering.matmul import fusing_pays, place_matmul
from minidl_cupy.compiler.lowering.tasks import Builder
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Pointer, rebind
from minidl_cupy.kernels.conv.dispatch import candidate_plans, plan_conv
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.kernels.matmul.dispatch import matmul_plans
from minidl_cupy.kernels.matmul.problem import MatmulProblem
from minidl_cupy.tuning.cost import CostModel
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import BIAS, WORKSPACE, Epilogue, Pass, Problem

_PASSES: dict[type, Pass] = {Conv: "forward", ConvInputGrad: "input_grad", ConvWeightGrad: "weight_grad"}
_MOST_COSTLY_OPS = 1
_PARTIALS = Pointer("partials")


class Product(NamedTuple):
    """A problem whose operands are in place. `order` is that of the result's axes in memory."""

    problem: Problem | MatmulProblem
    places: dict[Any, Pointer]
    order: Order
    is_weight_grad: bool


def conv_problem(step: Step) -> Problem:
    primitive, dtype = step.primitive, step.operands[0].value.spec.dtype
    assert isinstance(primitive, ConvPass)
    return Problem(_PASSES[type(primitive)], primitive.geometry, dtype, primitive.precision)


def estimated_plan(gpu: DeviceProperties, problem: Problem | MatmulProblem, epilogue: Epilogue) -> Plan:
    if isinstance(problem, MatmulProblem):
        return matmul_plans(problem, gpu, epilogue, 1)[0]
    return plan_conv(problem, gpu, epilogue)


def _stand_in(problem: Problem, group: Group) -> Epilogue:
    """Costs what the group's epilogue would."""
    fetches = any(access.rank > 1 for access in group.body.loads)
    return store_epilogue(problem)._replace(operations=bool(group.body.nodes) * operation_count(group), fetches=fetches)


def sums_by_sample(gpu: DeviceProperties, group: Group, summing: Group) -> bool:
    """Whether a convolution's group had better grow to `summing` than leave each sample's sums to another pass."""
    assert group.anchor is not None
    problem = conv_problem(group.anchor)
    if problem.is_empty or costly_ops(summing) > _MOST_COSTLY_OPS:
        return False
    by_sample = _stand_in(problem, summing)._replace(gathers_statistics=True, samples=problem.geometry.batch)
    plans, cost = candidate_plans(problem, gpu, by_sample), CostModel("matmul_pass", gpu)
    read = [group.anchor.results[0], *(load.value for load in summing.body.loads if load not in group.body.loads)]
    reading = cost(memory=cost.streaming(sum(value.spec.nbytes for value in read)))
    apart = plan_conv(problem, gpu, _stand_in(problem, group)).cost + reading  # merging the slots takes a launch too
    return bool(plans) and plans[0].cost.cycles < apart.cycles


def repack_filters(builder: Builder, program: FusedProgram) -> None:
    """Copies the filters that are inputs, and are not channels-last, in one launch for all."""
    jobs, room = [], MOST_EARLY_BYTES
    steps = (unit.anchor if isinstance(unit, Group) else unit for unit in program.units)
    for step in (step for step in steps if step and isinstance(step.primitive, Conv | ConvInputGrad)):
        if step.operands[1].value not in builder.arrays:
            continue
        weight = builder.locate(step.operands[1])
        nbytes = weight.layout.spec.nbytes
        if nbytes <= room and (job := builder.conversion_job(weight, channels_last(len(weight.shape)))):
            jobs.append(job)
            room -= nbytes
    builder.run(jobs)


def prepare_product(builder: Builder, step: Step) -> Product:
    primitive, operands = step.primitive, [builder.locate(operand) for operand in step.operands]
    if isinstance(primitive, Matmul):
        matmul, places = place_matmul(builder, primitive, *operands)
        is_weight_grad = matmul.a.transposed and matmul.b.transposed and not matmul.batch
        return Product(matmul, places, row_major(len(operands[0].shape)), is_weight_grad)
    problem, order = conv_problem(step), channels_last(len(operands[0].shape))
    named = zip((*problem.operands, BIAS), operands, (order, order, (0,)), strict=False)
    places = {name.buffer: builder.dense(array, own_order).pointer for name, array, own_order in named}
    return Product(problem, places, order, problem.conv_pass == "weight_grad")


def _launch(builder: Builder, unit: Unit, product: Product, epilogue: Epilogue, places: dict[Any, Pointer]) -> int:
    """Returns how many slots each sum is published in."""
    plan = builder.planner(product.problem, epilogue)
    slots = plan.statistics_slots // epilogue.samples
    places.update(product.places)
    places[WORKSPACE.buffer] = builder.scratch(plan.workspace_bytes)
    if isinstance(unit, Group) and epilogue.gathers_statistics:
        places[_PARTIALS.buffer] = builder.scratch(partials_bytes(unit, slots))
    builder.add(
        [rebind(launch, places) for launch in plan.launches], unit, plan.algorithm, aside=product.is_weight_grad
    )
    return slots


def lower_plain(builder: Builder, step: Step, product: Product) -> None:
    (result,) = step.results
    array = builder.arrays[result] = builder.new_array(result.spec, product.order)
    problem, has_bias = product.problem, BIAS.buffer in product.places
    epilogue = problem.plain_epilogue if isinstance(problem, MatmulProblem) else store_epilogue(problem, has_bias)
    _launch(builder, step, product, epilogue, {problem.result.buffer: array.pointer})


def takes_epilogue(builder: Builder, group: Group, product: Product) -> bool:
    """An epilogue has few warps to hide long arithmetic behind, so a pass of its own may be quicker."""
    problem = product.problem
    if problem.is_empty or not (group.body.nodes or group.reductions):
        return False
    is_light = costly_ops(group) <= _MOST_COSTLY_OPS
    if isinstance(problem, Problem):
        return is_light and not product.is_weight_grad
    sums = bool(group.reductions)
    return (is_light and not sums) or fusing_pays(problem, builder.gpu, operation_count(group), sums)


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
    epilogue = fused_epilogue(group, named, product.order, BIAS if BIAS.buffer in product.places else None, _PARTIALS)
    slots = _launch(builder, group, product, epilogue, places)
    if group.reductions:
        merge = merging_sweep(group, builder.arrays, product.order, places[_PARTIALS.buffer], slots)
        builder.add_sweep(launch_alone(merge), (group,), merges=True)
