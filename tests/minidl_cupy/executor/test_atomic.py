"""How much of an atomic program the host waits for. The conformance suite has what such a program must do."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import minidl
from minidl.core import dtypes
from minidl.core.geometry import conv_geometry
from minidl.core.primitives import Check, Collective, ConvWeightGrad, Gather, Pointwise, Reduce, Slice
from minidl.core.primitives.collectives import Exchange
from minidl.testing.checks import ProgramBuilder
from minidl.testing.suite import checking
from minidl_cupy.executor.engine import Handler
from tests.minidl_cupy.executor.test_backend import batch, network, training_step
from tests.minidl_cupy.executor.test_streams import stall

ADD, LE = Pointwise("add", dtypes.float32), Pointwise("le", dtypes.float32)
CHECK = Check(ValueError, "x must not be negative")
GOOD, BAD = np.ones(8, np.float32), -np.ones(8, np.float32)


@pytest.fixture
def backend(lazy_backend):
    return lazy_backend


globals().update({name: test for name, test in vars(checking).items() if name.startswith("test_")})


def step(check, replayed=True):
    """weight += sum(x + sum(x)), in three kernels. It checks the argument, the first sum or nothing."""
    node = ProgramBuilder(GOOD, GOOD)
    x, weight = node.inputs
    x = node(CHECK, x, node(LE, 0, x)) if check == "argument" else x
    first = node(Reduce("sum", (0,), dtypes.float32), x)
    first = node(CHECK, first, node(LE, 0, first)) if check == "result" else first
    flipped = node(Slice((7,), (-1,), (8,)), x)  # so that the two sums cannot share a kernel
    second = node(Reduce("sum", (0,), dtypes.float32), node(ADD, flipped, first))
    return replace(node.build(writes={weight: node(ADD, weight, second)}, replayed=replayed), atomic=True)


@pytest.mark.parametrize(
    ("check", "replayed", "waited_for"),
    [(None, True, 0), (None, False, 0), ("argument", True, 1), ("result", True, 2), ("result", False, 1)],
)
def test_the_host_waits_for_the_last_check_and_no_further(lazy_backend, check, replayed, waited_for):
    executable, queue = lazy_backend.compile(step(check, replayed)), lazy_backend.engine.device.current_stream()
    x, weight = map(lazy_backend.from_host, (GOOD, GOOD))
    executable(x, weight)
    lazy_backend.synchronize()
    before = queue.finished
    executable(x, weight)
    # A replay starts with the copy to its static input, which checks the argument at no extra launch.
    assert (queue.finished - before, queue.finished + len(queue.work) - before) == (waited_for, 3 + replayed)
    assert lazy_backend.to_host(weight).tolist() == [1 + 2 * 72] * 8


def test_an_earlier_check_is_waited_for_while_the_step_runs(lazy_backend, monkeypatch):
    executable, device = lazy_backend.compile(step(None)), lazy_backend.engine.device
    (x,) = lazy_backend.run(Gather(0), *map(lazy_backend.from_host, (GOOD, np.arange(8))))
    (pending,), queued = lazy_backend.engine.faults.pending.values(), []
    wait = pending.event.synchronize
    monkeypatch.setattr(pending.event, "synchronize", lambda: (wait(), queued.append(len(device.queues[0].work))))
    executable(x, lazy_backend.from_host(GOOD))
    assert queued == [4] and not lazy_backend.engine.faults.pending  # the upload, the static input and both sums


def test_a_step_fails_even_if_another_thread_saw_its_fault_first(lazy_backend, monkeypatch):
    faults, weight = lazy_backend.engine.faults, lazy_backend.from_host(GOOD)
    expect = faults.expect

    def overtaken():
        expect()
        with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="negative"):
            pool.submit(lazy_backend.to_host, weight).result()

    monkeypatch.setattr(faults, "expect", overtaken)
    with pytest.raises(ValueError, match="negative"):
        lazy_backend.compile(step("argument"))(lazy_backend.from_host(BAD), weight)
    assert lazy_backend.to_host(weight).tolist() == [1] * 8


def test_a_fault_stays_with_its_thread_and_stream(lazy_backend):
    device, executable = lazy_backend.engine.device, lazy_backend.compile(step("argument"))
    x, weight, index = map(lazy_backend.from_host, (GOOD, GOOD, np.array([8])))
    with device.on(device.new_stream()):
        lazy_backend.run(Gather(0), x, index)
    device.synchronize()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(executable, x, weight).result()
    with pytest.raises(IndexError, match="index 8"):
        executable(x, weight)
    assert lazy_backend.to_host(weight).tolist() == [73] * 8


class Ranks:
    size = 1


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize(
    ("position", "called"),
    [(0, []), (1, ["whole"]), (2, ["whole", "start", "finish"]), (3, ["whole", "start", "finish"])],
)
def test_a_failing_rank_calls_no_collective_after_its_check_and_leaves_none_open(
    lazy_backend, position, called, replayed
):
    seen, node, ranks = [], ProgramBuilder(GOOD, GOOD, np.zeros((), np.uint8)), Ranks()
    lazy_backend.engine.handlers[Collective] = Handler(lambda primitive, *_: seen.append(primitive.phase))
    x, weight, token = node.inputs
    sent = x
    for number, phase in enumerate(("whole", "start", "finish", None)):
        if number == position:
            node(CHECK, x, node(LE, 0, x))
        if phase:
            node(Collective(ranks, Exchange("all_reduce"), phase), *[x][: phase == "finish"], sent, token)
            sent, token = node.nodes[-1].results
    program = replace(node.build(writes={weight: sent}, replayed=replayed), atomic=True)
    buffers = list(map(lazy_backend.from_host, (BAD, GOOD, np.zeros((), np.uint8))))
    with pytest.raises(ValueError, match="negative"):
        lazy_backend.compile(program)(*buffers)
    assert seen == called and lazy_backend.to_host(buffers[1]).tolist() == [1] * 8


def test_a_weight_gradients_branch_ends_with_its_graph(kernel_backend):
    geometry = conv_geometry("conv", (2, 8, 4, 4), (8, 8, 3, 3), padding=1)
    images, filters = np.ones(geometry.input_shape, np.float32), np.zeros(geometry.weight_shape, np.float32)
    node = ProgramBuilder(images, filters)
    x, weight = node.inputs
    gradient, total = node(ConvWeightGrad(geometry), x, x), node(Reduce("sum", (0, 2), dtypes.float32), x)
    again = node(Reduce("sum", (0, 1), dtypes.float32), node(ADD, x, node(CHECK, total, node(LE, 0, total))))
    update = node(ADD, gradient, node(Reduce("max", (2, 3), dtypes.float32), again))
    executable = kernel_backend.compile(replace(node.build(writes={weight: update}, replayed=True), atomic=True))
    executable(kernel_backend.from_host(images), target := kernel_backend.from_host(filters))
    recording = executable.recording
    assert [branch.join for branch in recording.branches] == [recording.gate.checked] < [recording.gate.held]
    assert (kernel_backend.to_host(target)[:, :, 1, 1] == 32 + 16 * 9).all()


def test_a_bad_label_leaves_a_network_to_train_as_if_it_had_not_come(kernel_backend, monkeypatch):
    compile_program = kernel_backend.compile

    def atomic(program):
        return compile_program(replace(program, atomic=program.atomic or program.replayed))

    monkeypatch.setattr(kernel_backend, "compile", atomic)
    states = []
    for spoiled in (False, True):
        model = network()
        train = minidl.compile(training_step(model, minidl.bfloat16))
        for seed in range(3):
            images, labels = batch(seed)
            if spoiled and seed:
                with pytest.raises(IndexError, match="cross_entropy: target"):
                    train(images, labels + 3)
            train(images, labels)
        states.append({key: tensor.tolist() for key, tensor in model.state_dict().items()})
    assert states[0] == states[1]


@pytest.mark.gpu
def test_on_the_card_a_call_returns_while_its_step_still_runs(kernel_backend, monkeypatch):
    engine, weight = kernel_backend.engine, kernel_backend.from_host(GOOD)
    executable, x, record = kernel_backend.compile(step("argument")), kernel_backend.from_host(GOOD), engine.record

    def slow_record(tasks, *others):
        replay = record(tasks, *others)
        return (lambda: (stall(), replay())) if tasks else replay

    monkeypatch.setattr(engine, "record", slow_record)
    executable(x, weight)
    kernel_backend.synchronize()
    marks, settle = [], engine.faults.settle
    monkeypatch.setattr(engine.faults, "settle", lambda *parts: (settle(*parts), marks.append(engine.device.mark())))
    executable(x, weight)
    assert not marks[0].done
    assert kernel_backend.to_host(weight).tolist() == [1 + 2 * 72] * 8
