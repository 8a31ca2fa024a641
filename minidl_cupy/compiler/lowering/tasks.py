"""A program as launches on numbered slots of memory, and the builder that collects them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from minidl.core.dtypes import Number
from minidl.core.primitives import Pointwise, Primitive
from minidl.core.program import Value
from minidl.core.spec import Spec
from minidl.fusion import Access, Computed, Expression, Group, Operand
from minidl.fusion.ir import Unit
from minidl.fusion.normalize import copy_of
from minidl_cupy.compiler.codegen.body import locate
from minidl_cupy.compiler.codegen.launches import launch_together, one_to_an_sm
from minidl_cupy.compiler.codegen.members import FAULT
from minidl_cupy.compiler.codegen.rows import chain_launches
from minidl_cupy.compiler.codegen.sweeps import Sweep, group_sweeps
from minidl_cupy.compiler.codegen.transposing import transposing_sweep
from minidl_cupy.compiler.layout import Array, Order, dense_layout
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Launch, Pointer
from minidl_cupy.kernels.matmul.problem import MatmulProblem
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import Epilogue, Problem

FOLLOW_UP = "follow-up"  # the note of a task that completes the one before it

Planner = Callable[[Problem | MatmulProblem, Epilogue], Plan]


class Call(NamedTuple):
    """A primitive that is no kernel of ours, such as a collective, on dense row-major arrays."""

    primitive: Primitive
    operands: tuple[Array, ...]
    results: tuple[Array, ...]


class Task(NamedTuple):
    work: Launch | Call
    units: tuple[Unit, ...]  # what it computes, or helps to
    note: str = ""
    aside: bool = False  # nothing needs its result soon, so it may run beside the tasks after it

    @property
    def slots(self) -> set[int]:
        if isinstance(self.work, Call):
            return {array.pointer.buffer for array in (*self.work.operands, *self.work.results)}
        return {pointer.buffer for pointer in self.work.packed.pointers}

    @property
    def can_fail(self) -> bool:
        return FAULT.buffer in self.slots


class Job(NamedTuple):
    """Sweeps that run one after the other."""

    unit: Unit
    sweeps: list[Sweep]


class Builder:
    """The first slots are the caller's. Each later one is new memory, of `sizes[slot]` bytes."""

    def __init__(self, gpu: DeviceProperties, planner: Planner, given_slots: int) -> None:
        self.gpu, self.planner, self.given_slots = gpu, planner, given_slots
        self.arrays: dict[Value, Array] = {}
        self.sizes: dict[int, int] = {}
        self.tasks: list[Task] = []
        self.converted: dict[tuple[Array, Order], Array] = {}
        self.chain: list[tuple[Group, Order]] = []  # the linked groups that wait for their last

    def scratch(self, nbytes: int) -> Pointer:
        slot = self.given_slots + len(self.sizes)
        self.sizes[slot] = nbytes
        return Pointer(slot)

    def new_array(self, spec: Spec, order: Order) -> Array:
        return Array(self.scratch(spec.nbytes), dense_layout(spec, order))

    def locate(self, operand: Operand) -> Array:
        return locate(self.arrays, operand)

    def job(self, group: Group, arrays: Mapping[Value, Array], order: Order) -> Job:
        """A linked group has nothing to run. Its whole chain is run when the last of them comes."""
        if not group.link:
            return Job(group, group_sweeps(group, arrays, order, self.gpu.sm_count, self.scratch))
        self.chain.append((group, order))
        if group.link.is_last:
            self.run_chain(group.link.private)
        return Job(group, [])

    def run_chain(self, private: Collection[Value]) -> None:
        members, self.chain = self.chain, []
        launches = chain_launches(members, self.arrays, self.gpu.sm_count, self.scratch)
        if not launches:
            for group, order in members:
                self.run([self.job(group._replace(link=None), self.arrays, order)])
            return
        passed_on = {value for group, _ in members for value in group.stores}

        def in_memory(part: Expression) -> Expression:
            loads = tuple(access for access in part.loads if access.value not in passed_on)
            return Expression(loads, part.nodes, tuple(item for item in part.stores if item.value not in private))

        units = tuple(
            group._replace(body=in_memory(group.body), finale=in_memory(group.finale)) for group, _ in members
        )
        for number, launch in enumerate(launches):
            self.add_sweep(launch, units, merges=number > 0)
        for value in private:
            self.sizes[self.arrays.pop(value).pointer.buffer] = 0

    def copy_job(self, source: Array, target: Array) -> Job:
        value = Value(source.layout.spec)
        copy = copy_of(Operand.of(value))
        group = Group(source.shape, Expression((Access.of(value),), (copy,), (copy.result,)))
        if sweep := transposing_sweep(source, target):
            return Job(group, [sweep])
        return self.job(group, {value: source, copy.result.value: target}, target.layout.order)

    def fill_job(self, target: Array, number: Number) -> Job:
        filling = Computed(Pointwise("cast", target.dtype), Access.of(Value(target.layout.spec)), (number,))
        group = Group(target.shape, Expression((), (filling,), (filling.result,)))
        return self.job(group, {filling.result.value: target}, target.layout.order)

    def run(self, jobs: Sequence[Job]) -> None:
        """Runs independent jobs in as few launches as possible."""
        for turn in range(max((len(job.sweeps) for job in jobs), default=0)):
            due = [job for job in jobs if len(job.sweeps) > turn]
            for launch, positions in launch_together([job.sweeps[turn] for job in due]):
                self.add_sweep(launch, tuple(due[at].unit for at in positions), merges=turn > 0)

    def add_sweep(self, launch: Launch, units: tuple[Unit, ...], merges: bool) -> None:
        self.tasks.append(Task(one_to_an_sm(launch, self.gpu), units, FOLLOW_UP) if merges else Task(launch, units))

    def add(self, launches: Iterable[Launch], unit: Unit, note: str = "", aside: bool = False) -> None:
        for number, launch in enumerate(launches):
            self.tasks.append(Task(launch, (unit,), FOLLOW_UP if number else note, aside))

    def conversion_job(self, array: Array, order: Order) -> Job | None:
        """What makes the copy that `dense` gives, unless it needs none or has one. The caller must run it."""
        if (array.layout.is_dense(order) and not array.layout.misalignment) or (array, order) in self.converted:
            return None
        copy = self.converted[array, order] = self.new_array(array.layout.spec, order)
        return self.copy_job(array, copy)

    def dense(self, array: Array, order: Order) -> Array:
        """The array itself if it is dense in that order and aligned, or else such a copy."""
        if job := self.conversion_job(array, order):
            self.run([job])
        return self.converted.get((array, order), array)
