import gc
from dataclasses import dataclass

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.core import dtypes
from minidl.core.geometry import Window
from minidl.core.primitives import Concat, MaxPool, Pad, Permute, Pointwise, Primitive, Reshape, Slice
from minidl.core.registry import use_backend
from minidl.testing.checks import ProgramBuilder, check_program
from minidl_cupy.compiler.layout import channels_last, row_major
from minidl_cupy.executor.engine import Handler

F = nn.functional
IMAGES = np.random.default_rng(0).standard_normal((2, 8, 4, 4), np.float32)


@pytest.fixture
def launches(kernel_backend, monkeypatch):
    """The names of the kernels that are launched, or recorded, from now on."""
    names, device = [], kernel_backend.engine.device
    start = device.start
    monkeypatch.setattr(device, "start", lambda *given: (names.append(given[1].kernel.name), start(*given)))
    return names


@pytest.mark.parametrize("order", [channels_last(4), row_major(4)])
def test_results_inherit_the_layout_of_their_operands(kernel_backend, order):
    flat = kernel_backend.from_host(IMAGES.transpose(order).ravel())
    (stored,) = kernel_backend.run(Reshape(IMAGES.transpose(order).shape), flat)
    (x,) = kernel_backend.run(Permute(tuple(np.argsort(order).tolist())), stored)
    window = Window((4, 4), (2, 2), (2, 2), ((0, 0),) * 2, (1, 1))
    for primitive, *operands in (
        (Pointwise("mul", dtypes.float32), x, kernel_backend.from_host(IMAGES[:1, :, :1, :1])),
        (Pointwise("cast", dtypes.bfloat16), x),
        (MaxPool(window), x),
        (Pad(Slice((0, 0, 1, 1), (1,) * 4, IMAGES.shape), (2, 8, 6, 6)), x),
        (Concat(1), x, x),
    ):
        assert all(result.layout.is_dense(order) for result in kernel_backend.run(primitive, *operands)), primitive


def test_views_launch_nothing(kernel_backend, launches):
    x = minidl.tensor(IMAGES[0])
    views = x.permute(2, 0, 1)[1:, ::2].unsqueeze(0).expand(3, -1, -1, -1), x.view(8, 16).t()
    for view in views:
        view._buffer()
    assert not launches


def test_running_out_of_memory_is_a_clear_error_that_leaves_the_backend_working(kernel_backend):
    x = minidl.ones(1024)
    with pytest.raises(MemoryError, match="out of memory: 4,194,304 MiB more are needed"):
        (x.view(-1, 1, 1, 1) + x.view(-1, 1, 1).expand(1024, 1024, 1024)).sum().item()
    assert x.sum().item() == 1024


def network():
    minidl.manual_seed(0)
    layers = [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1, bias=False)]
    return nn.Sequential(*layers, nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 4))


def training_step(model, precision=None):
    optimizer = minidl.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    def step(x, labels):
        optimizer.zero_grad()
        with minidl.autocast(x.device.type, precision or minidl.bfloat16, enabled=precision is not None):
            loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def batch(seed=0):
    generator = np.random.default_rng(seed)
    return minidl.tensor(generator.standard_normal((16, 8, 4, 4), np.float32)), minidl.tensor(
        generator.integers(4, size=16)
    )


def test_a_compiled_step_trains_as_the_numpy_backend_does(kernel_backend):
    with use_backend("numpy"):
        reference = network()
        model = network().to(kernel_backend)
        step = training_step(reference, minidl.bfloat16)
        expected = [step(*batch(seed % 2)).item() for seed in range(4)]
    step = minidl.compile(training_step(model, minidl.bfloat16))
    losses = [step(*batch(seed % 2)) for seed in range(4)]
    # Both round the same values to bfloat16. Sums in another order can move a logit by one step of 2^-8.
    np.testing.assert_allclose([loss.item() for loss in losses], expected, rtol=2.0**-7)
    assert expected[2] < 0.9 * expected[0]


def test_a_step_is_described_and_timed_without_being_taken(kernel_backend):
    model = network()
    step = minidl.compile(training_step(model, minidl.bfloat16))
    step(*batch())
    before = {key: tensor.cpu().numpy() for key, tensor in model.state_dict().items()}
    table, text = minidl.tracing.profile(step, *batch()), minidl.tracing.describe(step)
    for key, tensor in model.state_dict().items():
        np.testing.assert_array_equal(tensor.cpu().numpy(), before[key])
    assert all(kernel.seconds > 0 for kernel in table) and table[-1].name.startswith("batch of")
    assert "Conv + moments [16, 8, 4, 4]" in text and "= MaxPoolGrad(" in text


def test_steps_share_one_arena_and_memory_stays_flat(kernel_backend):
    memory, x = kernel_backend.engine.memory, minidl.ones(64, 1024)

    def normalized(x):
        first = x.flip(0).contiguous().exp().reshape(1024, 64)
        return (first - first.sum(0)).sum()

    steps = [minidl.compile(normalized) for _ in range(2)]
    gc.collect()
    held = [memory.allocated]
    for step in (*steps, *steps):
        step(x)
        held.append(memory.allocated)
    assert held[2] == held[3] == held[4]
    assert held[2] - held[1] < 1.1 * IMAGES.itemsize * x.numel()  # only the static input of its input


def test_one_launch_updates_every_parameter(kernel_backend, launches):
    parameters = [nn.Parameter(minidl.ones(shape)) for shape in [(8, 4, 3, 3), (8,), (5, 3), (7,), (16,)] * 8]
    for parameter in parameters:
        parameter.grad = minidl.ones(parameter.shape) * 2
    optimizer = minidl.optim.SGD(parameters, 0.25, momentum=0.5)
    optimizer.step()
    launches.clear()
    optimizer.step()
    assert launches[-1] == "fused_batch" and len(launches) <= 3  # the others may set the rate and the momentum
    assert all((parameter == 1 - 0.25 * (2 + 3)).all() for parameter in parameters)


def test_a_resident_input_that_keeps_moving_is_still_read_and_written(kernel_backend):
    node = ProgramBuilder(np.zeros(4, np.float32))
    doubled = node(Pointwise("mul", dtypes.float32), node.inputs[0], 2)
    program = node.build(doubled, writes={node.inputs[0]: doubled}, replayed=True)
    executable = kernel_backend.compile(program)
    for buffer in [kernel_backend.from_host(np.full(4, number, np.float32)) for number in range(6)]:
        check_program(kernel_backend, program, executable, buffer)
    assert executable.moving == [0]


@dataclass(frozen=True)
class Reverse(Primitive):
    def infer(self, source):
        return (source,)


@pytest.mark.parametrize("recordable", [False, True])
def test_a_handler_runs_a_foreign_primitive_in_the_middle_of_a_step(kernel_backend, monkeypatch, recordable):
    def on_the_host(primitive, operands, results):
        kernel_backend.write(results[0], kernel_backend.from_host(kernel_backend.to_host(operands[0])[::-1]))

    def on_the_stream(primitive, operands, results):
        kernel_backend.write(results[0], operands[0], Slice((3,), (-1,), (4,)))

    node = ProgramBuilder(np.zeros(4, np.float32))
    turned = node(Reverse(), node(Pointwise("mul", dtypes.float32), node.inputs[0], 2))
    program = node.build(node(Pointwise("add", dtypes.float32), turned, 1), replayed=True)
    x = kernel_backend.from_host(np.arange(4, dtype=np.float32))
    with pytest.raises(NotImplementedError, match="no kernel or handler for Reverse"):
        kernel_backend.compile(program)(x)
    handler = Handler(on_the_stream if recordable else on_the_host, recordable)
    monkeypatch.setitem(kernel_backend.engine.handlers, Reverse, handler)
    executable = kernel_backend.compile(program)
    for expected in [7, 5, 3, 1], [3, 7, 11, 15]:
        (x,) = executable(x)
        np.testing.assert_array_equal(kernel_backend.to_host(x), expected)
