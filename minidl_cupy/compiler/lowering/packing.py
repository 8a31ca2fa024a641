"""Has attention write the gradients of query, key and value straight into the array that packs them."""

from collections import Counter

from minidl.core.primitives import Concat, Reshape
from minidl.core.program import Value
from minidl.fusion import FusedProgram, Step
from minidl_cupy.compiler.codegen.body import locate
from minidl_cupy.compiler.layout import Array, Order, dense_layout, order_of, view_layout
from minidl_cupy.compiler.lowering.attention import suits_tma
from minidl_cupy.compiler.lowering.placement import as_value, join_views
from minidl_cupy.compiler.lowering.tasks import Builder
from minidl_cupy.device.kernel import Pointer


class Packing:
    def __init__(self, program: FusedProgram, builder: Builder) -> None:
        self.builder = builder
        uses = Counter(value for unit in program.units for value in unit.reads)
        uses.update(operand.value for operand in program.outputs)
        steps = (unit for unit in program.units if isinstance(unit, Step))
        self.only_uses = {
            operand.value: (step, at)
            for step in steps
            if isinstance(step.primitive, Concat | Reshape)
            for at, operand in enumerate(step.operands)
            if uses[operand.value] == 1
            and operand.value.spec.size == operand.value.spec._replace(shape=operand.shape).size
        }

    def place_of(self, grad: Value, order: Order) -> Array | None:
        """Its part of the concatenation that is its only use, if that can be written as attention writes."""
        usual = Array(Pointer(None), dense_layout(grad.spec, order))
        place = self._place(grad, usual, grad.spec.shape[1] * grad.spec.shape[3])
        return place if place and suits_tma(place) else None

    def _place(self, value: Value, usual: Array, row_size: int) -> Array | None:
        if value not in self.only_uses:
            return None
        step, at = self.only_uses[value]
        operand, primitive, (result,), arrays = step.operands[at], step.primitive, step.results, self.builder.arrays
        seen = locate({value: usual}, operand)
        if isinstance(primitive, Reshape):
            place = self._place(result, seen.view(primitive), row_size) if view_layout(primitive, seen.layout) else None
            back = Reshape(operand.shape)
            return as_value(operand, place.view(back)) if place and view_layout(back, place.layout) else None
        assert isinstance(primitive, Concat)
        if result not in arrays:  # a new axis goes between the rows and the heads, as a linear layer makes it
            ranks = [2 * stride for stride in seen.layout.strides]
            ranks[primitive.axis] = ranks[primitive.axis] or 2 * row_size - 1
            arrays[result] = self.builder.new_array(result.spec, order_of(result.spec.shape, tuple(ranks)))
        return as_value(operand, arrays[result].view(join_views(step)[at]))
