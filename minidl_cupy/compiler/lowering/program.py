"""Gives every value of a fused program a layout and a slot, and every unit its launches."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from minidl.core import dtypes
from minidl.core.errors import IndexRangeError
from minidl.core.primitives import (
    Attention,
    AttentionGrad,
    ConvPass,
    Gather,
    Matmul,
    MaxPoolGrad,
    Nonzero,
    PackBits,
    Pad,
    Resample,
    Reshape,
    Scatter,
    Sort,
    UnpackBits,
    View,
)
from minidl.core.program import Value
from minidl.fusion import Access, FusedProgram, Group, Step
from minidl.fusion.ir import Unit
from minidl_cupy.compiler.codegen.indexed import in_domain
from minidl_cupy.compiler.codegen.sweeps import can_pack_masks
from minidl_cupy.compiler.layout import (
    VECTOR_BYTES,
    Array,
    Layout,
    Order,
    Strides,
    channels_last,
    dense_layout,
    order_of,
)
from minidl_cupy.compiler.lowering import attention, products, steps
from minidl_cupy.compiler.lowering.packing import Packing
from minidl_cupy.compiler.lowering.placement import Placement, is_join, reshaped_order
from minidl_cupy.compiler.lowering.tasks import Builder, Job, Planner, Task
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Pointer


class Lowered(NamedTuple):
    inputs: tuple[Value, ...]
    tasks: list[Task]
    sizes: dict[int, int]  # of the slots that are not the caller's
    outputs: tuple[Array, ...]
    arrays: dict[Value, Array]

    @property
    def can_fail(self) -> bool:
        return any(task.can_fail for task in self.tasks)

    def slots_written(self, task: Task) -> set[int]:
        arrays = (self.arrays.get(value) for unit in task.units for value in unit.stores)
        return {array.pointer.buffer for array in arrays if array}


def _own_order(access: Access, order: Order) -> Order:
    """The order of a value's axes that follows the domain's."""
    varying = [axis for axis, outer in enumerate(access.axes) if outer is not None]
    unit = [axis for axis in range(len(access.axes)) if axis not in varying]
    return (*unit, *sorted(varying, key=lambda axis: order.index(access.axes[axis])))


def _wanted_orders(program: FusedProgram, output_orders: Mapping[int, Order]) -> dict[Value, Order]:
    """The operands of convolutions are best made channels-last. A reshape that copies can give an output its order."""
    wanted: dict[Value, Order] = {}
    for unit in program.units:
        step = unit.anchor if isinstance(unit, Group) else unit
        if step and isinstance(step.primitive, ConvPass):
            for access, shape in step.operands[:2]:
                wanted.setdefault(access.value, _own_order(access, channels_last(len(shape))))
    nodes = (node for unit in program.units for node in (unit.body.nodes if isinstance(unit, Group) else [unit]))
    reshaped = {node.stores[0] for node in nodes if isinstance(node.primitive, Reshape)}
    for at, order in output_orders.items():
        if (access := program.outputs[at].access).value in reshaped:
            wanted.setdefault(access.value, _own_order(access, order))
    return wanted


def _private_masks(program: FusedProgram) -> set[Value]:
    """The bool values that only the expressions of groups read, and `PackBits`."""
    masks: set[Value] = set()
    public = {*(operand.value for operand in program.outputs), *(write.source for write in program.writes)}
    for unit in program.units:
        if isinstance(unit, Group):
            masks.update(value for value in unit.stores if value.spec.dtype is dtypes.bool_)
            public.update(table.value for table in (*unit.body.tables, *unit.finale.tables))
        elif isinstance(unit.primitive, UnpackBits):
            masks.update(unit.stores)
        elif not isinstance(unit.primitive, PackBits):
            public.update(unit.reads)
    return masks - public


def _refuse_scatter_into_nothing(group: Group) -> None:
    """No thread would run, so none could report the index."""
    for node in group.body.nodes:
        shape = node.result.value.spec.shape
        if isinstance(node.primitive, Scatter) and 0 in shape and 0 not in node.tables[1].shape:
            raise IndexRangeError(f"scatter: no index is in range for an axis of size 0, in {shape}")


class _Lowering:
    def __init__(self, program: FusedProgram, builder: Builder, output_orders: Mapping[int, Order]) -> None:
        self.program, self.builder, self.arrays = program, builder, builder.arrays
        self.packable = _private_masks(program)
        self.wanted = _wanted_orders(program, output_orders)
        self.arrays.update({source: self.arrays[target] for target, source in program.writes})
        self.placement = Placement(program, builder, self.wanted)

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.program, self.builder)

    def memory_order(self, group: Group) -> Order:
        """Follows a store whose layout is settled, or else the load that spans the most of the domain."""
        rank = len(group.shape)
        for access in group.body.stores:
            if access.value in self.wanted and access.value not in self.arrays:
                self.arrays[access.value] = self.builder.new_array(access.value.spec, self.wanted[access.value])
        accesses = [*group.body.stores, *group.body.loads, *(group.prologue.loads if group.prologue else ())]
        candidates: list[Strides] = [
            self.arrays[access.value].strides_in(access.axes, rank)
            for access in accesses
            if access.value in self.arrays
        ]
        for node in group.body.nodes:
            if isinstance(node.primitive, Gather | Scatter | MaxPoolGrad | Resample):
                table = node.tables[isinstance(node.primitive, Scatter)]
                candidates.append(in_domain(node.result, self.builder.locate(table).layout.strides, rank))
            elif isinstance(node.primitive, Reshape):
                spec = node.result.value.spec
                order = reshaped_order(self.builder.locate(node.tables[0]).layout, spec.shape)
                candidates.append(in_domain(node.result, dense_layout(spec, order).strides, rank))
        return order_of(group.shape, max(candidates, key=lambda strides: -strides.count(0), default=(0,) * rank))

    def allocate(self, group: Group, order: Order) -> Group:
        body, finale = (
            self.placement.with_homes(part, [_own_order(access, order) for access in part.stores])
            for part in (group.body, group.finale)
        )
        return group._replace(body=body, finale=finale)

    def stores_in_a_join(self, group: Group, product: products.Product) -> bool:
        """Whether a product that needs no other epilogue should have one for that. Odd channels would slow it."""
        if group.body.nodes or group.reductions or not group.stores or product.is_weight_grad:
            return False
        (result,) = group.stores
        if product.problem.is_empty or group.shape[product.order[-1]] * result.spec.dtype.itemsize % VECTOR_BYTES:
            return False
        return bool(self.placement.regions(result, dense_layout(result.spec, product.order))[0])

    def group(self, group: Group) -> list[Job]:
        if group.anchor and not group.prologue:
            product = products.prepare_product(self.builder, group.anchor)
            if products.takes_epilogue(self.builder, group, product) or self.stores_in_a_join(group, product):
                products.lower_fused(self.builder, self.allocate(group, product.order), product)
                return []
            products.lower_plain(self.builder, group.anchor, product)
            group = products.without_anchor(group)
        if not group.stores and not group.can_fail:
            return []
        _refuse_scatter_into_nothing(group)
        order = self.memory_order(group)
        group = self.allocate(group, order)
        masks = [access.value for access in group.body.stores if access.value in self.packable]
        for value in masks if masks and can_pack_masks(group, self.arrays, order) else ():
            self.arrays[value] = self.arrays[value]._replace(is_packed=True)
            self.builder.sizes[self.arrays[value].pointer.buffer] //= 8
        return [self.builder.job(group, self.arrays, order)]

    def step(self, step: Step) -> list[Job]:
        builder, primitive = self.builder, step.primitive
        if is_join(primitive):
            return self.placement.join(step)
        if isinstance(primitive, View):
            self.arrays[step.results[0]] = builder.locate(step.operands[0]).view(primitive)
        elif isinstance(primitive, ConvPass | Matmul):
            products.lower_plain(builder, step, products.prepare_product(builder, step))
        elif isinstance(primitive, Attention):
            attention.lower_attention(builder, step, primitive)
        elif isinstance(primitive, AttentionGrad):
            attention.lower_gradient(builder, step, primitive, self.packing.place_of)
        elif isinstance(primitive, Pad):
            steps.lower_spread_pad(builder, step, primitive)
        elif isinstance(primitive, PackBits):
            steps.lower_packing(builder, step)
        elif isinstance(primitive, UnpackBits):
            steps.lower_unpacking(builder, step, step.results[0] in self.packable)
        elif isinstance(primitive, Sort):
            steps.lower_sort(builder, step, primitive)
        elif isinstance(primitive, Nonzero):
            steps.lower_nonzero(builder, step, primitive)
        else:
            steps.lower_call(builder, step)
        return []

    def stage(self, units: Sequence[Unit]) -> None:
        self.builder.run(
            [job for unit in units for job in (self.group(unit) if isinstance(unit, Group) else self.step(unit))]
        )


def lower(
    program: FusedProgram,
    layouts: Sequence[Layout],
    gpu: DeviceProperties,
    planner: Planner | None = None,
    numbers: int = 0,
    output_orders: Mapping[int, Order] | None = None,
) -> Lowered:
    """Input i is in slot i. The next `numbers` slots are those of late numbers. `output_orders` are hints."""
    builder = Builder(gpu, planner or partial(products.estimated_plan, gpu), len(layouts) + numbers)
    for slot, (value, layout) in enumerate(zip(program.inputs, layouts, strict=True)):
        builder.arrays[value] = Array(Pointer(slot), layout)
    products.repack_filters(builder, program)
    lowering = _Lowering(program, builder, output_orders or {})
    for stage in program.stages:
        lowering.stage(stage)
    lowering.placement.finish()
    outputs = tuple(map(builder.locate, program.outputs))
    return Lowered(program.inputs, builder.tasks, builder.sizes, outputs, builder.arrays)
