"""Prepares a program's attention for fusion. What the kernels don't take becomes its composition."""

from collections import Counter
from dataclasses import replace
from typing import Any

from minidl.core.dtypes import Number
from minidl.core.primitives import (
    Attention,
    AttentionGrad,
    Concat,
    Pad,
    Permute,
    Pointwise,
    Primitive,
    Reshape,
    Slice,
)
from minidl.core.program import Node, Program, Value, make_node
from minidl.core.spec import Spec
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.attention.dispatch import widest_head
from minidl_cupy.tuning.plan import MAX_COUNT


def has_kernel(primitive: Attention, specs: list[Spec], gpu: DeviceProperties) -> bool:
    query, key, value = specs[:3]
    widest = widest_head(gpu, query.dtype)
    takes_sizes = all(
        x.size and x.shape[3] <= widest and x.size // x.shape[3] <= MAX_COUNT for x in (query, key, value)
    )
    takes_mask = not primitive.masked or specs[3].dtype is query.dtype
    return takes_sizes and takes_mask and 1e-30 < primitive.scale < 1e30


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self.nodes: list[Node] = []
        self.makers: dict[Any, Node] = {value: node for node in program.nodes for value in node.results}
        self.users = {operand: node for node in program.nodes for operand in node.operands}
        self.uses = Counter(operand for node in program.nodes for operand in node.operands)
        self.uses.update([*program.outputs, *(write.source for write in program.writes)])
        self.from_attention: set[Value] = set()  # gradients, and their views
        self.done: set[Value] = set()

    def run(self, primitive: Primitive, *operands: Value | Number) -> tuple[Value, ...]:
        self.nodes.append(make_node(primitive, *operands))
        return self.nodes[-1].results

    def define(self, result: Value, source: Value) -> None:
        self.nodes.append(Node(Reshape(result.spec.shape), (source,), (result,)))

    def with_mask_sum(self, node: Node, primitive: AttentionGrad) -> Node:
        """Takes in the sum over a mask that was broadcast before attention saw it."""
        grad = node.results[-1]
        user = self.users.get(grad) if primitive.mask_grad and self.uses[grad] == 1 else None
        if not user or user.primitive.name != "sum" or user.results[0].spec.dtype is not grad.spec.dtype:
            return node
        self.done.add(total := user.results[0])
        return Node(replace(primitive, mask_grad=total.spec.shape), node.operands, (*node.results[:3], total))

    def unpadded(self, node: Node) -> Any:
        """What a slice takes out of its padding again, if it does. PyTorch pads a mask only to align its rows."""
        pad = self.makers.get(node.operands[0])
        return (
            pad.operands[0]
            if pad and isinstance(pad.primitive, Pad) and pad.primitive.region == node.primitive
            else None
        )

    def terms(self, value: Value, is_root: bool = False) -> list[Value]:
        node = self.makers.get(value)
        if not node or node.primitive != Pointwise("add", value.spec.dtype) or (self.uses[value] > 1 and not is_root):
            return [value]
        alike = [operand for operand in node.operands if isinstance(operand, Value) and operand.spec == value.spec]
        return [term for operand in alike for term in self.terms(operand)] if len(alike) == 2 else [value]

    def join_parts(self, total: Value) -> bool:
        """The gradients of the parts of a packed array are each padded to the whole, and added. That is a Concat."""
        parts, all_views = [], set()
        for term in self.terms(total, is_root=True):
            views, node = [], self.makers.get(term)
            while node and isinstance(node.primitive, Reshape | Permute):
                views.append(node.primitive)
                node = self.makers.get(node.operands[0])
            if not node or not isinstance(node.primitive, Pad) or node.primitive.value != 0:
                return False
            parts.append((node.primitive.region, node.operands[0]))
            all_views.add((node.primitive.shape, tuple(views)))
        ((shape, shared_views), *others), parts = all_views, sorted(parts, key=lambda part: part[0].start)
        axes = {axis for region, _ in parts for axis, size in enumerate(shape) if region.shape[axis] != size}
        if others or len(axes) != 1 or any(set(region.step) != {1} for region, _ in parts):
            return False
        (axis,) = axes
        ends = [region.start[axis] + region.shape[axis] for region, _ in parts]
        if [*(region.start[axis] for region, _ in parts), shape[axis]] != [0, *ends]:
            return False
        (joined,) = self.run(Concat(axis), *[source for _, source in parts])
        for view in reversed(shared_views):
            (joined,) = self.run(view, joined)
        self.define(total, joined)
        return True

    def visit(self, node: Node, gpu: DeviceProperties) -> None:
        primitive = node.primitive
        if node.results[0] in self.done:
            return
        if isinstance(primitive, Attention | AttentionGrad):
            specs = [operand.spec for operand in node.operands if isinstance(operand, Value)]
            forward = primitive if isinstance(primitive, Attention) else primitive.forward
            if not has_kernel(forward, specs[0 if forward is primitive else 3 :], gpu):
                for result, value in zip(node.results, primitive.compose(self.run, specs, node.operands), strict=True):
                    self.define(result, value)
                return
            if isinstance(primitive, AttentionGrad):
                node = self.with_mask_sum(node, primitive)
                self.from_attention.update(node.results)
        elif isinstance(primitive, Slice) and (source := self.unpadded(node)):
            return self.define(node.results[0], source)
        elif not self.from_attention.isdisjoint(node.operands):
            if primitive.name == "add" and self.join_parts(node.results[0]):
                return
            if primitive.name in ("add", "Pad", "Permute", "Reshape") and node.results[0].spec.size:
                self.from_attention.update(node.results)
        self.nodes.append(node)


def with_attention_prepared(program: Program, gpu: DeviceProperties) -> Program:
    if not any(isinstance(node.primitive, Attention | AttentionGrad) for node in program.nodes):
        return program
    rewriter = _Rewriter(program)
    for node in program.nodes:
        rewriter.visit(node, gpu)
    return replace(program, nodes=tuple(rewriter.nodes))
