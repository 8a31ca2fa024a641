"""Attention on its operands as they lie. Results have their heads side by side, as a linear layer takes them."""

from collections.abc import Callable

from minidl.core.dtypes import float32
from minidl.core.primitives import Attention, AttentionGrad, Broadcast, Reduce, Slice
from minidl.core.program import Value
from minidl.core.spec import Spec
from minidl.fusion import Access, Expression, Group, Step
from minidl.fusion.ir import Reduction
from minidl_cupy.compiler.layout import VECTOR_BYTES, Array, Order, row_major
from minidl_cupy.compiler.lowering.tasks import Builder
from minidl_cupy.device.kernel import Pointer, round_up
from minidl_cupy.kernels.attention.dispatch import best_choice, mask_grad_slots
from minidl_cupy.kernels.attention.passes import Pass
from minidl_cupy.kernels.attention.problem import AttentionProblem, Gradients, Heads

_ROW_MAJOR = row_major(4)
_LINE_BYTES = 128


def _result_order(query: Array) -> Order:
    """Samples and tokens keep the query's order."""
    batch, _, row, _ = query.layout.strides
    return (2, 0, 1, 3) if row > batch > 0 else (0, 2, 1, 3)


def _corner(array: Array, shape: tuple[int, ...]) -> Array:
    return array.view(Slice((0,) * 4, (1,) * 4, shape))


def _with_aligned_rows(builder: Builder, spec: Spec, order: Order = _ROW_MAJOR, alignment: int = VECTOR_BYTES) -> Array:
    whole = (*spec.shape[:3], round_up(spec.shape[3], alignment // spec.dtype.itemsize))
    return _corner(builder.new_array(spec._replace(shape=whole), order), spec.shape)


def suits_tma(array: Array, broadcast_axes: int = 2) -> bool:
    """Only so many of its first axes may be broadcast."""
    (*outer, inner), itemsize = array.layout.strides, array.dtype.itemsize
    aligned = not array.layout.misalignment and all(step >= 0 and step * itemsize % VECTOR_BYTES == 0 for step in outer)
    return (
        aligned and (inner == 1 or array.shape[3] == 1) and (outer[2] > 0 or array.shape[2] == 1 or broadcast_axes > 2)
    )


def _readable(builder: Builder, array: Array, broadcast_axes: int = 2) -> Array:
    # The mma.sync kernels fetch a row's last vector whole, so it must not end the caller's memory halfway.
    is_whole = builder.gpu.has.wgmma or array.shape[3] * array.dtype.itemsize % VECTOR_BYTES == 0
    if is_whole and suits_tma(array, broadcast_axes):
        return array
    pairs = enumerate(zip(array.shape, array.layout.strides, strict=True))
    distinct = _corner(array, tuple(size if stride or axis >= broadcast_axes else 1 for axis, (size, stride) in pairs))
    key = (distinct, ())  # the gradient reads the same copy
    if key not in builder.converted:
        # All blocks read the few lines of a broadcast operand, so its rows should not straddle them.
        alignment = VECTOR_BYTES if distinct.shape == array.shape else _LINE_BYTES
        builder.converted[key] = _with_aligned_rows(builder, distinct.layout.spec, alignment=alignment)
        builder.run([builder.copy_job(distinct, builder.converted[key])])
    return builder.converted[key].view(Broadcast(array.shape))


def _heads(array: Array) -> Heads:
    return Heads(array.pointer, array.dtype, array.shape, array.layout.strides)


def _problem(builder: Builder, primitive: Attention, operands: list[Array], *results: Array) -> AttentionProblem:
    query, key, value = (_heads(_readable(builder, operand)) for operand in operands[:3])
    mask, scores = None, (*query.shape[:3], key.shape[2])
    if primitive.masked:
        mask = _heads(_readable(builder, operands[3].view(Broadcast(scores)), 3))
    seeds = builder.dense(operands[-1], (0, 1)).pointer if primitive.dropout else Pointer(None)
    output, logsumexp = map(_heads, results)
    settings = primitive.scale, primitive.causal, primitive.dropped_below, primitive.kept_scale
    return AttentionProblem(query, key, value, mask, seeds, output, logsumexp, *settings)


def _launch(builder: Builder, step: Step, problem: AttentionProblem, kind: Pass) -> None:
    choice = best_choice(problem, builder.gpu, kind)
    builder.add([choice.launch], step, f"{kind} {choice.name}")


def lower_attention(builder: Builder, step: Step, primitive: Attention) -> None:
    (output, logsumexp), operands = step.results, list(map(builder.locate, step.operands))
    order = _result_order(operands[0])
    target = _with_aligned_rows(builder, output.spec, order)
    builder.arrays[logsumexp] = builder.new_array(logsumexp.spec, _ROW_MAJOR)
    problem = _problem(builder, primitive, operands, target, builder.arrays[logsumexp])
    _launch(builder, step, problem, "forward")
    builder.arrays[output] = builder.dense(target, order)


def _summed(builder: Builder, parts: Array, spec: Spec) -> Array:
    axes = tuple(axis for axis in range(4) if parts.shape[axis] != spec.shape[axis])
    source, total, result = Value(parts.layout.spec), Value(spec), builder.new_array(spec, _ROW_MAJOR)
    if not axes:
        builder.run([builder.copy_job(parts, result)])
        return result
    sums = (Reduction(Reduce("sum", axes, spec.dtype), Access.of(source), (Access.of(total),)),)
    group = Group(parts.shape, Expression((Access.of(source),)), reduced_axes=axes, reductions=sums)
    group = group._replace(finale=Expression(stores=(Access.of(total),)))
    builder.run([builder.job(group, {source: parts, total: result}, _ROW_MAJOR)])
    return result


def lower_gradient(
    builder: Builder, step: Step, primitive: AttentionGrad, place_of: Callable[[Value, Order], Array | None]
) -> None:
    """`place_of` may give a result its place in a larger array."""
    grad, output, logsumexp, *operands = map(builder.locate, step.operands)
    problem = _problem(builder, primitive.forward, operands, _readable(builder, output), logsumexp)
    scores = (*grad.shape[:3], operands[1].shape[2])
    order = _result_order(operands[0])
    places = [place_of(result, order) for result in step.results[:3]]
    targets = [
        place or _with_aligned_rows(builder, result.spec, order)
        for place, result in zip(places, step.results, strict=False)
    ]
    statistics = _heads(
        _with_aligned_rows(builder, Spec((*scores[:2], 2 + primitive.forward.masked, scores[2]), float32))
    )
    query, key, value = map(_heads, targets)
    grads = Gradients(_heads(_readable(builder, grad)), query, key, value, None, statistics)
    if primitive.mask_grad:
        dtype, slots = grad.dtype if primitive.mask_grad == scores else float32, scores[0]
        if primitive.mask_grad[0] < slots:
            trial = grads._replace(mask=statistics)  # of the same type and batch
            slots = mask_grad_slots(problem._replace(gradients=trial), builder.gpu)
        parts = _with_aligned_rows(builder, Spec((slots, *scores[1:]), dtype))
        if problem.causal:  # the kernel visits no tile of the future
            builder.run([builder.fill_job(parts, 0)])
        grads = grads._replace(mask=_heads(parts))
    _launch(builder, step, problem._replace(gradients=grads), "query_grad")
    _launch(builder, step, problem._replace(gradients=grads), "key_grad")
    for result, place, target in zip(step.results, places, targets, strict=False):
        builder.arrays[result] = place or builder.dense(target, order)
    for result in step.results[3:]:
        is_done = parts.layout.spec == result.spec and parts.layout.is_dense(_ROW_MAJOR)
        builder.arrays[result] = parts if is_done else _summed(builder, parts, result.spec)
