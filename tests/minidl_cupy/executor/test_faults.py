"""Interrupts, a full card, threads, odd names, a damaged cache and missing parts."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import minidl
from minidl import nn
from minidl.core.errors import ShapeError
from minidl.core.registry import use_backend
from minidl_cupy.device import cache
from minidl_cupy.device.batch import usable_cores
from minidl_cupy.kernels.conv import autotune
from minidl_cupy.kernels.conv.arguments import make_problem
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from tests.emulator import HOPPER, EmulatedDevice
from tests.minidl_cupy.executor.test_backend import batch, network, training_step


def new_step(compiled=True):
    return minidl.compile(training_step(network(), minidl.bfloat16), disable=not compiled)


def losses(step):
    return [step(*batch(seed)).item() for seed in range(2)]


def test_ctrl_c_drops_the_kernels_that_wait_to_be_compiled(monkeypatch):
    device, built = EmulatedDevice(HOPPER), []

    def build(number):
        if number == 0:
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        built.append(number)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    monkeypatch.setattr(device, "compiler", lambda: contextlib.nullcontext(build))
    count, handler = 200 * usable_cores(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            device.prepare(range(count))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(built) < count / 2


@pytest.mark.parametrize(
    ("method", "fault"), [("compiler", KeyboardInterrupt), ("load", KeyboardInterrupt), ("allocate", MemoryError)]
)
def test_a_compiled_step_that_fails_in_compiling_or_allocating_is_not_taken(kernel_backend, monkeypatch, method, fault):
    expected, device = losses(new_step()), kernel_backend.engine.device
    step, first, working = new_step(), batch(), getattr(device, method)

    def failing(*arguments):
        if next(calls) == survivors:
            raise fault
        return working(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(device, "functions", {})  # so that there are kernels to wait for
        patch.setattr(device, method, failing)
        for survivors in itertools.count():  # noqa: B007
            calls = itertools.count()
            with contextlib.suppress(fault):
                loss = step(*first)
                break
    assert survivors >= 2 and [loss.item(), step(*batch(1)).item()] == expected


@contextlib.contextmanager
def room_for(nbytes, engine, monkeypatch):
    if isinstance(engine.device, EmulatedDevice):
        limit, allocate = engine.memory.allocated + nbytes, engine.device.allocate

        def limited(size):
            if engine.memory.allocated + size > limit:
                raise MemoryError
            return allocate(size)

        monkeypatch.setattr(engine.device, "allocate", limited)
        yield
        return
    import cupy

    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=nbytes)
    with cupy.cuda.using_allocator(pool.malloc):
        yield


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_after_running_out_of_memory_a_smaller_batch_trains(kernel_backend, monkeypatch, compiled):
    expected, step = losses(new_step(compiled)), new_step(compiled)
    too_large = [part[:1].expand(1 << 17, *part.shape[1:]) for part in batch()]  # 32 MiB of bfloat16 images
    gc.collect()
    with room_for(24 << 20, kernel_backend.engine, monkeypatch):
        with pytest.raises(minidl.cuda.OutOfMemoryError, match="use a smaller batch"):
            step(*too_large)
        assert losses(step) == expected


def test_two_threads_keep_their_own_backends_and_grad_modes(kernel_backend):
    expected, step = losses(new_step()), new_step()
    with use_backend("numpy"):
        host_model = network().eval()
        logits = host_model(batch()[0]).tolist()
    inferring, trained = threading.Event(), threading.Event()

    def infer():
        with use_backend("numpy"), minidl.no_grad():
            while not (inferring.is_set() and trained.wait(0.001)):
                output = host_model(batch()[0])
                inferring.set()
                assert output.is_cpu and not output.requires_grad and output.tolist() == logits

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(infer)
        try:
            assert inferring.wait(60) and losses(step) == expected
        finally:
            trained.set()
        other.result()


def test_no_name_that_the_user_chose_reaches_kernel_source(kernel_backend, monkeypatch):
    name, kernels = "chosen_by_the_user", {}
    monkeypatch.setattr(kernel_backend.engine.device, "functions", kernels)
    model = type(name, (nn.Sequential,), {})()
    for number, layer in enumerate(network()):
        model.add_module(f"{name}{number}", layer)
    train = training_step(model, minidl.bfloat16)

    def step(inputs, label):
        return train(*inputs[name])

    step.__name__ = step.__qualname__ = name
    minidl.compile(step)({name: batch()}, name)
    for refused in (
        lambda x: nn.functional.gelu(x, approximate=name),
        lambda x: nn.functional.pad(x, (1, 1, 1, 1), mode=name),
        lambda x: nn.functional.conv2d(x, x, padding=name),
        lambda x: nn.functional.leaky_relu(x, name),
        lambda x: x.div(2, rounding_mode=name),
        lambda x: x.masked_fill(x > 0, name),
        lambda x: x.clamp(name),
        lambda x: x + name,
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            refused(batch()[0])
    assert len(kernels) > 10 and not [kernel for kernel in kernels if name in kernel.source]


@given(content=st.binary(max_size=80), intact=st.booleans())
def test_any_bytes_in_the_tuning_cache_only_make_it_measure_again(tmp_path_factory, content, intact):
    problem = make_problem("conv", "forward", (32, 28, 28, 128), (128, 3, 3, 128), "float16", padding=1)
    device, folder, measured = SimpleNamespace(properties=HOPPER), tmp_path_factory.mktemp("cache"), []

    def last_is_fastest(plans, sizes, dtype, device):
        measured.append(plans[-1].algorithm)
        return [-at for at in range(len(plans))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIDL_CACHE", str(folder))
        patch.setitem(sys.modules, "minidl_cupy.tuning.measure", SimpleNamespace(measure_plans=last_is_fastest))
        tune = autotune.tuned_algorithm.__wrapped__
        assert [tune(problem, device)] == [tune(problem, device)] == measured
        (entry,) = (folder / "tuning").iterdir()
        if intact:  # its checksum is right, but it names no candidate
            cache.write("tuning", entry.name, content)
        else:
            entry.write_bytes(content)
        assert [tune(problem, device)] * 2 == measured


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "label"),
    [((1 << 16, 1 << 15, 1), (1, 1, 1), "pixels in the input"), ((1, 1, 1 << 16), (1 << 15, 1, 1 << 16), "weight")],
)
def test_a_convolution_past_the_limits_is_refused_in_planning(input_shape, weight_shape, label):
    with pytest.raises(ShapeError, match=f"at most 2147418112 .*{label}"):
        candidate_plans(make_problem("conv", "forward", input_shape, weight_shape, "float16"), HOPPER)
