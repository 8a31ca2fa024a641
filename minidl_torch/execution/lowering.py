"""A program as launches whose outputs have the strides that PyTorch expects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from minidl.core.dtypes import uint8
from minidl.core.primitives import Gather, MaxPool, MaxPoolGrad, Permute, Pointwise, Reduce, Resample, Scatter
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
from minidl_torch.execution.request import Request
from minidl_torch.execution.stash import SMALL_BYTES, Stash, pack

_GENERATED = (Pointwise, Reduce, Gather, Scatter, MaxPool, MaxPoolGrad, Resample)  # whose kernels store in any strides


class Launches(NamedTuple):
    """`lowered.sizes` has every slot but the inputs', and each output begins a slot of its own."""

    lowered: Lowered
    stash: Stash | None
    staged: range | None = None  # the tasks between the copies, once `with_staging` has added those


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


def _moved(lowered: Lowered, places: Mapping[int, Pointer]) -> Lowered:
    """With the contents of these slots elsewhere."""
    tasks = [
        task._replace(work=rebind(task.work, places)) if places and isinstance(task.work, Launch) else task
        for task in lowered.tasks
    ]
    arrays = {
        value: array._replace(pointer=Pointer(place.buffer, place.offset + array.pointer.offset)) if place else array
        for value, array in lowered.arrays.items()
        for place in [places.get(array.pointer.buffer)]
    }
    return lowered._replace(tasks=tasks, arrays=arrays)


def _stashed(lowered: Lowered, request: Request) -> tuple[Lowered, Stash]:
    """Has bundles in place of the last outputs."""
    returned, members = lowered.outputs[: request.returned], lowered.outputs[request.returned :]
    makers = {value: at for at, node in enumerate(request.program.nodes) for value in node.results}
    births = [makers.get(value, 0) for value in request.program.outputs[request.returned :]]
    stash = pack([array.layout for array in members], births, request.replay)
    bundles = [Array(_new_slot(lowered, spec.nbytes), dense_layout(spec, (0,))) for spec in stash.bundles]
    places = {
        array.pointer.buffer: Pointer(bundles[holder].pointer.buffer, offset)
        for array, (holder, offset, _) in zip(members, stash.places, strict=True)
    }
    return _moved(lowered, places)._replace(outputs=(*returned, *bundles)), stash


def with_staging(engine: Engine, prepare: Prepare, program: Program, launches: Launches) -> Launches:
    """Has the small outputs, and the small inputs that move, pass through scratch memory.

    One launch copies them in, and one out. The tasks between know no address from the pool of small allocations.
    """
    gpu, lowered = engine.device.properties, launches.lowered._replace(sizes=launches.lowered.sizes.copy())
    read = set().union(*(task.slots for task in lowered.tasks)) - written_positions(program)
    moving = {at: value for at, value in enumerate(lowered.inputs) if at in read and value not in program.resident}
    places: dict[int, Pointer] = {}

    def detours(layouts: Mapping[int, Layout]) -> Iterator[tuple[Array, Array]]:
        for slot, layout in layouts.items():
            nbytes = layout.extent[1]
            if 0 < nbytes <= SMALL_BYTES and not layout.misalignment:
                places[slot], raw = _new_slot(lowered, nbytes), dense_layout(Spec((nbytes,), uint8), (0,))
                yield Array(Pointer(slot), raw), Array(places[slot], raw)

    before = _copies(gpu, list(detours({at: lowered.arrays[value].layout for at, value in moving.items()})))
    outputs = {array.pointer.buffer: array.layout for array in lowered.outputs}
    after = _copies(gpu, [(scratch, output) for output, scratch in detours(outputs)])
    lowered, body = _moved(lowered, places), range(len(before), len(before) + len(lowered.tasks))
    prepare(task.work.kernel for task in (*before, *after) if isinstance(task.work, Launch))
    return Launches(lowered._replace(tasks=[*before, *lowered.tasks, *after]), launches.stash, body)


def start_lowering(
    engine: Engine, prepare: Prepare, request: Request, layouts: Sequence[Layout], in_place: bool
) -> Launches:
    """For the inputs that are passed in these layouts. The kernels have been given to `prepare`."""
    program, strides, gpu = request.program, request.strides, engine.device.properties
    pairs = enumerate(zip(program.outputs, strides, strict=True))
    wanted = {at: make_layout(value.spec, given) for at, (value, given) in pairs if given is not None}
    targets = {at: Value(wanted[at].spec) for at in _stored_as_wanted(program, wanted)}
    writing = replace(
        program,
        inputs=(*program.inputs, *targets.values()),
        outputs=tuple(value for at, value in enumerate(program.outputs) if at not in targets),
        writes=(*program.writes, *(Write(target, program.outputs[at]) for at, target in targets.items())),
    )
    given = [*layouts, *(place.layout for place in request.places), *(wanted[at] for at in targets)]
    returned = [at for at in range(len(strides)) if at not in targets]
    orders = {number: wanted[at].order for number, at in enumerate(returned) if at in wanted}
    lowered = engine.start_lowering(prepare, writing, given, in_place, output_orders=orders)
    others = iter(lowered.outputs)
    outputs = [lowered.arrays[targets[at]] if at in targets else next(others) for at in range(len(strides))]
    unpacked = {slot: Pointer(*place[:2]) for slot, place in enumerate(request.places, request.passed)}
    sizes = dict.fromkeys(unpacked, 0) | {outputs[at].pointer.buffer: wanted[at].extent[1] for at in targets}
    inputs = program.inputs[: request.passed]
    lowered = lowered._replace(inputs=inputs, sizes=sizes | lowered.sizes, outputs=tuple(outputs))
    lowered, stash = _moved(_in_layouts(gpu, lowered, wanted), unpacked), None
    if request.stashed is not None:
        lowered, stash = _stashed(lowered, request)
    prepare(task.work.kernel for task in lowered.tasks if isinstance(task.work, Launch))
    return Launches(lowered, stash)
