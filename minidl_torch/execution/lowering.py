"""A program as launches whose outputs have the strides that PyTorch expects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from minidl.core.dtypes import uint8
from minidl.core.primitives import Gather, MaxPool, MaxPoolGrad, Permute, Pointwise, Reduce, Scatter
from minidl.core.program import Program, Value, Write
from minidl.core.spec import Spec
from minidl_cupy.compiler.layout import Array, Layout, default_order, dense_layout, make_layout
from minidl_cupy.compiler.lowering.products import estimated_plan
from minidl_cupy.compiler.lowering.program import Lowered
from minidl_cupy.compiler.lowering.tasks import Builder, Task
from minidl_cupy.device.interface import DeviceProperties, Prepare
from minidl_cupy.device.kernel import Launch, Pointer, rebind
from minidl_cupy.executor.engine import Engine
from minidl_cupy.executor.executable import written_positions
from minidl_torch.execution.tensors import Strides

# PyTorch keeps allocations of up to this size in a pool apart. Any tensor that a user keeps, such as each step's loss,
# moves all the later ones there, while the addresses in the pool of larger ones soon repeat.
SMALL_BYTES = 1 << 20

_GENERATED = (Pointwise, Reduce, Gather, Scatter, MaxPool, MaxPoolGrad)  # whose kernels store in any strides


class Launches(NamedTuple):
    """`lowered.sizes` has every slot but the inputs', and each output begins a slot of its own."""

    lowered: Lowered
    body: range  # the tasks before it and after it are the copies of `staged`


def _stored_as_wanted(program: Program, wanted: Mapping[int, Layout]) -> list[int]:
    """The outputs that a generated kernel should store in the wanted layout, as a write to one more input.

    That is free for a value that nothing else reads. The others are left to lowering, if it is likely to agree.
    """
    makers = {value: node for node in program.nodes for value in node.results}
    read = {operand for node in program.nodes for operand in node.operands}
    chosen = []
    for at, layout in wanted.items():
        value, rank = program.outputs[at], len(layout.strides)
        maker = makers.get(value)
        while maker and isinstance(maker.primitive, Permute):
            maker = makers.get(maker.operands[0])  # type: ignore[arg-type]
        is_generated = maker is None or isinstance(maker.primitive, _GENERATED)
        is_likely = layout.is_dense(default_order(rank)) and (value in read or rank - value.spec.shape.count(1) < 2)
        if is_generated and not is_likely:
            chosen.append(at)
    return chosen


def _copies(gpu: DeviceProperties, pairs: Sequence[tuple[Array, Array]]) -> list[Task]:
    builder = Builder(gpu, partial(estimated_plan, gpu), 0)
    builder.run([builder.copy_job(source, target) for source, target in pairs])
    return builder.tasks


def _new_slot(lowered: Lowered, nbytes: int) -> Pointer:
    slot = len(lowered.inputs) + len(lowered.sizes)
    lowered.sizes[slot] = nbytes
    return Pointer(slot)


def _in_layouts(gpu: DeviceProperties, lowered: Lowered, wanted: Mapping[int, Layout]) -> Lowered:
    """Ends with copies of the outputs that came out otherwise. One that may have any layout must still be dense."""
    outputs, pairs = list(lowered.outputs), []
    for at, (pointer, found, _) in enumerate(lowered.outputs):
        layout = wanted.get(at) or dense_layout(found.spec, found.order)
        if layout.spec.size and (pointer.offset or found.strides != layout.strides):
            outputs[at] = Array(_new_slot(lowered, layout.extent[1]), layout)
            pairs.append((lowered.outputs[at], outputs[at]))
    return lowered._replace(tasks=[*lowered.tasks, *_copies(gpu, pairs)], outputs=tuple(outputs))


def _staged(gpu: DeviceProperties, lowered: Lowered, inputs: Mapping[int, Layout]) -> Launches:
    """Has the small ones of these inputs, and the small outputs, pass through scratch memory.

    One launch copies them in, and one out. The tasks between know no address from the pool of small allocations.
    """
    places: dict[int, Pointer] = {}

    def detours(layouts: Mapping[int, Layout]) -> Iterator[tuple[Array, Array]]:
        for slot, layout in layouts.items():
            nbytes = layout.extent[1]
            if 0 < nbytes <= SMALL_BYTES and not layout.misalignment:
                places[slot], raw = _new_slot(lowered, nbytes), dense_layout(Spec((nbytes,), uint8), (0,))
                yield Array(Pointer(slot), raw), Array(places[slot], raw)

    before = _copies(gpu, list(detours(inputs)))
    outputs = {array.pointer.buffer: array.layout for array in lowered.outputs}
    after = _copies(gpu, [(scratch, output) for output, scratch in detours(outputs)])
    body = [
        task._replace(work=rebind(task.work, places)) if isinstance(task.work, Launch) else task
        for task in lowered.tasks
    ]
    arrays = {
        value: array._replace(pointer=Pointer(places[slot].buffer, array.pointer.offset)) if slot in places else array
        for value, array in lowered.arrays.items()
        for slot in [array.pointer.buffer]
    }
    lowered = lowered._replace(tasks=[*before, *body, *after], arrays=arrays)
    return Launches(lowered, range(len(before), len(before) + len(body)))


def start_lowering(
    engine: Engine,
    prepare: Prepare,
    program: Program,
    layouts: Sequence[Layout],
    strides: Sequence[Strides | None],
    in_place: bool,
    staged: bool,
) -> Launches:
    """Their kernels have been given to `prepare`."""
    pairs = enumerate(zip(program.outputs, strides, strict=True))
    wanted = {at: make_layout(value.spec, given) for at, (value, given) in pairs if given is not None}
    targets = {at: Value(wanted[at].spec) for at in _stored_as_wanted(program, wanted)}
    writing = replace(
        program,
        inputs=(*program.inputs, *targets.values()),
        outputs=tuple(value for at, value in enumerate(program.outputs) if at not in targets),
        writes=(*program.writes, *(Write(target, program.outputs[at]) for at, target in targets.items())),
    )
    gpu = engine.device.properties
    lowered = engine.start_lowering(prepare, writing, [*layouts, *(wanted[at] for at in targets)], in_place)
    others = iter(lowered.outputs)
    outputs = [lowered.arrays[targets[at]] if at in targets else next(others) for at in range(len(strides))]
    sizes = {outputs[at].pointer.buffer: wanted[at].extent[1] for at in targets} | lowered.sizes
    whole = _in_layouts(gpu, lowered._replace(inputs=program.inputs, sizes=sizes, outputs=tuple(outputs)), wanted)
    launches = Launches(whole, range(len(whole.tasks)))
    if staged:
        used, written = set().union(*(task.slots for task in whole.tasks)), written_positions(program)
        moving = [at for at, value in enumerate(program.inputs) if value not in program.resident]
        launches = _staged(gpu, whole, {at: layouts[at] for at in moving if at in used and at not in written})
    prepare(task.work.kernel for task in launches.lowered.tasks if isinstance(task.work, Launch))
    return launches
