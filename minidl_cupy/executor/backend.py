"""The six methods of a backend, on any `Device`. One primitive takes the same path as a whole program."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.core import backend, dtypes
from minidl.core.capabilities import DeviceSpan
from minidl.core.dtypes import Number
from minidl.core.primitives import Pointwise, Primitive, Slice, View
from minidl.core.primitives.collectives import Ranks
from minidl.core.program import Program, Value, Write, make_node
from minidl.core.spec import Spec
from minidl.core.switches import switches
from minidl_cupy.compiler.codegen.members import LateNumber, operand_dtype, scalar_word
from minidl_cupy.compiler.layout import Layout, Order, default_order, dense_layout, row_major, view_layout
from minidl_cupy.compiler.lowering.printing import kernel_title
from minidl_cupy.device.interface import Device, Event
from minidl_cupy.executor import collectives
from minidl_cupy.executor.buffer import Buffer
from minidl_cupy.executor.engine import Engine
from minidl_cupy.executor.executable import Executable, Routine, remember
from minidl_cupy.executor.replay import ReplayedExecutable
from minidl_cupy.executor.timeline import Timeline
from minidl_cupy.executor.uploads import Uploads

MAX_ROUTINES = 8192


def _as_it_lies(array: np.ndarray) -> tuple[Spec, Order, Order]:
    """Memory goes over as it lies, if it is dense in any order. Returns that order, and the one to keep it in."""
    spec = Spec(array.shape, dtypes.from_numpy(array.dtype))
    order = tuple(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
    is_image_like = spec.dtype.is_floating_point and default_order(array.ndim) != row_major(array.ndim)
    return spec, order, default_order(array.ndim) if is_image_like else order


class CupyBackend(backend.Backend):
    name = "cupy"
    device_type = "cuda"
    runs_checks = runs_attention = runs_resampling = True

    def __init__(self, device: Device, engine: type[Engine] = Engine) -> None:
        self.engine = engine(device)
        self.uploads = Uploads(self.engine)
        self._routines: dict[tuple[Any, ...], Routine] = {}
        self._copies: dict[Spec, Executable] = {}

    def from_host(self, array: np.ndarray) -> Buffer:
        spec, order, kept = _as_it_lies(array)
        engine, stream = self.engine, self.engine.device.stream_key()
        buffer = engine.memory.new_buffer(dense_layout(spec, order))
        engine.order.enter(stream, ())
        with engine.span("Memcpy HtoD"):
            engine.device.upload(buffer.address, np.ascontiguousarray(array.transpose(order)))
        engine.order.leave(stream, (), made=[buffer])
        return buffer if kept == order else self._dense(buffer, kept)

    def to_host(self, buffer: Buffer) -> np.ndarray:
        shape, dtype = buffer.layout.spec
        buffer = self._dense(buffer, row_major(len(shape)))
        array = np.empty(shape, dtype.numpy)
        self.engine.order.enter(self.engine.device.stream_key(), [buffer])
        with self.engine.span("Memcpy DtoH"):
            self.engine.device.download(array, buffer.address)
        self.engine.faults.raise_failure()
        return array

    def allocate_pinned(self, nbytes: int) -> np.ndarray:
        return self.engine.device.allocate_pinned(nbytes)

    def start_upload(self, array: np.ndarray) -> tuple[Buffer, Event]:
        spec, order, kept = _as_it_lies(array)
        engine, layout, array = self.engine, dense_layout(spec, order), array.transpose(order)
        buffer = engine.memory.new_buffer(dense_layout(spec, kept))
        with self.uploads.staged(array) as staged:
            if staged is not None:
                self.write(buffer, Buffer(None, staged[0], layout))
                return buffer, staged[1]
        del buffer
        buffer, stream = engine.memory.new_buffer(layout), engine.device.stream_key()
        engine.order.enter(stream, ())
        copied = self.uploads.start(buffer.address, array, after=engine.device.mark())
        engine.order.leave(stream, (), made=[buffer])
        return self._dense(buffer, kept), copied

    def start_download(self, buffer: Buffer, array: np.ndarray) -> tuple[Event, Callable[[], None]]:
        engine, stream = self.engine, self.engine.device.stream_key()
        buffer = self._dense(buffer, row_major(array.ndim))
        engine.order.enter(stream, [buffer])
        with engine.span("Memcpy DtoH (Device -> Pinned)"):
            engine.device.start_download(array, buffer.address)
        engine.order.leave(stream, [buffer])
        copied = engine.device.mark()

        def arrival() -> None:
            copied.synchronize()
            engine.faults.raise_failure()

        return copied, arrival

    def start_timeline(self) -> None:
        self.engine.timeline = Timeline(self.engine.device)

    def stop_timeline(self) -> list[DeviceSpan]:
        timeline, self.engine.timeline = self.engine.timeline, None
        return timeline.finish() if timeline else []

    def run(self, primitive: Primitive, *operands: Any) -> tuple[Buffer, ...]:
        if isinstance(primitive, View):
            return (self._view(primitive, operands[0]),)
        layouts: list[Layout | None] = []
        addresses, words = [], []
        for at, operand in enumerate(operands):
            if isinstance(operand, Buffer):
                layouts.append(operand.layout)
                addresses.append(operand.address)
            else:
                assert isinstance(primitive, Pointwise)
                layouts.append(None)
                words.append(scalar_word(operand, operand_dtype(primitive, at)))
        key = (primitive, switches.autotune, *layouts)
        routine = self._routines.get(key) or remember(
            self._routines, key, self._lower(primitive, operands), MAX_ROUTINES
        )
        addresses += words
        return routine.run(operands, addresses)

    def write(self, target: Buffer, source: Buffer, region: Slice | None = None) -> None:
        spec = source.layout.spec
        copy = self._copies.get(spec)
        if copy is None:
            write = Write(Value(spec), Value(spec))
            copy = remember(self._copies, spec, Executable(self.engine, Program(write, (), (), (write,))), MAX_ROUTINES)
        copy(target if region is None else self._view(region, target), source)

    def compile(self, program: Program) -> backend.Executable:
        return (ReplayedExecutable if program.replayed else Executable)(self.engine, program)

    def compile_ahead(self, programs: Sequence[Program]) -> list[list[str]]:
        names = []
        with self.engine.device.preparing() as prepare:
            for program in programs:
                layouts = [dense_layout(value.spec, default_order(len(value.spec.shape))) for value in program.inputs]
                tasks = self.engine.start_lowering(prepare, program, layouts).tasks
                names.append(list(map(kernel_title, tasks)))
        return names

    def synchronize(self) -> None:
        self.engine.device.synchronize()
        self.engine.faults.raise_failure(of_any_thread=True)

    def connect(self, ranks: Ranks, transport: str | None) -> str:
        return collectives.connect(self.engine, ranks, transport)

    def _lower(self, primitive: Primitive, operands: tuple[Buffer | Number, ...]) -> Routine:
        layouts = [item.layout for item in operands if isinstance(item, Buffer)]
        inputs = tuple(Value(layout.spec) for layout in layouts)
        values, numbers = iter(inputs), map(LateNumber, range(len(inputs), len(operands)))
        node = make_node(primitive, *[next(values) if isinstance(item, Buffer) else next(numbers) for item in operands])
        program = Program(inputs, (node,), node.results)
        lowered = self.engine.lower(program, layouts, numbers=len(operands) - len(inputs))
        return Routine(self.engine, program, lowered)

    def _view(self, primitive: View, buffer: Buffer) -> Buffer:
        found = view_layout(primitive, buffer.layout)
        if found is None:
            return self._view(primitive, self._dense(buffer, row_major(len(buffer.layout.strides))))
        return buffer.view(found[1], found[0])

    def _dense(self, buffer: Buffer, order: Order) -> Buffer:
        if buffer.layout.is_dense(order):
            return buffer
        copy = self.engine.memory.new_buffer(dense_layout(buffer.layout.spec, order))
        self.write(copy, buffer)
        return copy
