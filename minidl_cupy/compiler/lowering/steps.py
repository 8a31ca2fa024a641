"""The primitives that join no group: a Pad with gaps, packed masks, Sort, Nonzero, and those that are not ours."""

from minidl.core.dtypes import compute_dtype
from minidl.core.primitives import Nonzero, Pad, Sort
from minidl.fusion import Step
from minidl_cupy.compiler.layout import Array, dense_layout, row_major
from minidl_cupy.compiler.lowering.tasks import Builder, Call, Task
from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, ceil_div

_ORDERING = header("compiler/codegen/ordering.cuh")
_NONZERO_BLOCKS = 8192


def lower_spread_pad(builder: Builder, step: Step, primitive: Pad) -> None:
    source, (result,) = builder.locate(step.operands[0]), step.results
    target = builder.arrays[result] = builder.new_array(result.spec, source.layout.order)
    builder.run([builder.fill_job(target, primitive.value)])
    builder.run([builder.copy_job(source, target.view(primitive.region))])


def lower_packing(builder: Builder, step: Step) -> None:
    """Free if the mask's maker has stored bits already, and in this order."""
    (operand,), (result,) = step.operands, step.results
    order = row_major(len(operand.shape))
    mask = builder.locate(operand)._replace(is_packed=builder.arrays[operand.value].is_packed)
    if mask.is_packed and mask.layout.is_dense(order) and mask.pointer.buffer >= builder.given_slots:
        builder.arrays[result] = Array(mask.pointer, dense_layout(result.spec, order))
        return
    target = builder.arrays[result] = builder.new_array(result.spec, order)
    builder.run([builder.copy_job(mask, Array(target.pointer, dense_layout(mask.layout.spec, order), is_packed=True))])


def lower_unpacking(builder: Builder, step: Step, stays_packed: bool) -> None:
    (result,) = step.results
    order = row_major(len(result.spec.shape))
    packed = builder.dense(builder.locate(step.operands[0]), order)
    builder.arrays[result] = bits = Array(packed.pointer, dense_layout(result.spec, order), is_packed=True)
    if not stays_packed:
        builder.arrays[result] = builder.new_array(result.spec, order)
        builder.run([builder.copy_job(bits, builder.arrays[result])])


def lower_sort(builder: Builder, step: Step, primitive: Sort) -> None:
    source, (result,) = builder.locate(step.operands[0]), step.results
    order = (*(axis for axis in source.layout.order if axis != primitive.axis), primitive.axis)
    target = builder.arrays[result] = builder.new_array(result.spec, order)
    if not result.spec.size:
        return
    keys, length = builder.dense(source, order), source.shape[primitive.axis]
    rows, tiles, threads = result.spec.size // length, ceil_div(length, _ORDERING.SORT_TILE), _ORDERING.SORT_THREADS
    team, merges = min(1 << ((length - 1) // _ORDERING.SORT_ITEMS).bit_length(), threads), (tiles - 1).bit_length()
    key_dtype, params = compute_dtype(source.dtype), Fields(length=length, descending=primitive.descending)
    spare_keys = [builder.scratch(result.spec.size * key_dtype.itemsize * (merges > side)) for side in range(2)]
    positions = (target.pointer, builder.scratch(result.spec.nbytes if merges else 0))

    def runs(merges_left: int) -> Fields:
        stored_keys = spare_keys[1 - merges_left % 2] if merges_left else Pointer(None)
        return Fields(keys=stored_keys, positions=positions[merges_left % 2])

    sort, grid = Kernel("sort_tiles", _ORDERING.SortTiles(source.dtype)), (ceil_div(rows * tiles * team, threads),)
    launches = [
        Launch(sort, grid, threads, Fields(params, keys=keys.pointer, target=runs(merges), rows=rows, team=team))
    ]
    for level in range(merges):
        merge, left = Kernel("merge_runs", _ORDERING.MergeRuns(source.dtype)), merges - level
        own = Fields(params, source=runs(left), target=runs(left - 1), run=_ORDERING.SORT_TILE << level)
        launches.append(Launch(merge, (rows * tiles,), threads, own))
    builder.add(launches, step)


def lower_nonzero(builder: Builder, step: Step, primitive: Nonzero) -> None:
    target = builder.arrays[step.results[0]] = builder.new_array(step.results[0].spec, (0,))
    if not primitive.count:
        return
    mask = builder.dense(builder.locate(step.operands[0]), (0,))
    (size,), kernel, threads = mask.shape, Kernel("nonzero", _ORDERING.Nonzero), _ORDERING.Nonzero.THREADS
    run = max(16, ceil_div(size, _NONZERO_BLOCKS * threads))
    blocks = ceil_div(size, run * threads)
    params = Fields(mask=mask.pointer, block_counts=builder.scratch(8 * blocks), size=size, run=run)
    passes = [Fields(params, count=primitive.count, positions=to) for to in (Pointer(None), target.pointer)]
    builder.add([Launch(kernel, (blocks,), threads, each) for each in passes], step)


def lower_call(builder: Builder, step: Step) -> None:
    operands: list[Array] = [builder.dense(builder.locate(item), row_major(len(item.shape))) for item in step.operands]
    results = [builder.new_array(result.spec, row_major(len(result.spec.shape))) for result in step.results]
    builder.arrays.update(zip(step.results, results, strict=True))
    builder.tasks.append(Task(Call(step.primitive, tuple(operands), tuple(results)), (step,)))
