"""What only a real card can show."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import minidl
from minidl.core.errors import BackendUnavailableError
from minidl.core.registry import use_backend
from minidl_cupy.backend import create_backend
from minidl_cupy.runtime import replay
from tests.minidl_cupy.test_backend import batch, network, training_step


def test_without_cupy_the_error_names_the_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendUnavailableError, match=r"cannot import cupy; run pip install"):
        create_backend()


@pytest.mark.parametrize(("compiler", "driver", "needed"), [(13, 12080, "13.0"), (12, 12000, "12.1")])
def test_a_driver_too_old_for_our_kernels_is_refused(monkeypatch, compiler, driver, needed):
    properties = {"major": 9, "minor": 0}
    runtime = SimpleNamespace(getDevice=int, getDeviceProperties=lambda _: properties, driverGetVersion=lambda: driver)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", SimpleNamespace(nvrtcVersion=lambda: (0, compiler, 0)))
    with pytest.raises(BackendUnavailableError, match=f"needs a driver for CUDA {needed}, but this one is for 12"):
        create_backend()


@pytest.fixture
def card():
    with use_backend("cupy") as backend:
        yield backend


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_dlpack_shares_memory_with_pytorch_both_ways(card, torch, dtype):
    theirs = torch.zeros(2, 3, 4, 5, dtype=getattr(torch, dtype), device="cuda")[:, 1:].transpose(0, 2)
    ours = minidl.from_dlpack(theirs)
    ours[1].fill_(1)
    assert theirs.sum().item() == theirs[1].numel()
    back = torch.from_dlpack(ours[1:])
    assert back.data_ptr() == theirs[1:].data_ptr() and torch.equal(back, theirs[1:])


@pytest.mark.gpu
def test_dlpack_makes_the_consumers_stream_wait(card, torch):
    x = minidl.zeros(1 << 26)
    for _ in range(50):
        x = x + 1
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(x)[-1].item() == 50


@pytest.mark.gpu
def test_a_pinned_array_may_change_as_soon_as_it_is_uploaded(card):
    import cupyx

    pinned, busy = cupyx.zeros_pinned(1 << 20, np.float32), minidl.zeros(1 << 26)
    for _ in range(50):
        busy = busy + 1
    buffer = card.from_host(pinned)
    pinned[:] = 1
    assert not card.to_host(buffer).any()


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements(card):
    rows = (1 << 21) + 3
    try:
        x = minidl.zeros(rows, 1024, dtype=minidl.int8) + (minidl.arange(1024) % 2).to(minidl.int8)
    except MemoryError as error:
        pytest.skip(str(error))
    x[-1, -2] = 5
    assert x.sum().item() == rows * 512 + 5
    assert x.view(-1).argmax().item() == rows * 1024 - 2
    assert x.sum(0)[-3:].tolist() == [rows, 5, rows]


def train(steps=5):
    step = minidl.compile(training_step(network(), minidl.bfloat16))
    return [step(*batch(seed)).item() for seed in range(steps)]


@pytest.mark.gpu
def test_overlapping_the_weight_gradients_changes_no_bit(card, monkeypatch):
    overlapped = train()
    monkeypatch.setattr(replay, "find_branches", lambda lowered: [])
    assert train() == overlapped


@pytest.mark.gpu
def test_threads_train_side_by_side_on_their_own_streams(card):
    models = [network() for _ in range(3)]
    card.synchronize()

    def work(model):
        with use_backend(card), card.new_stream():
            step = minidl.compile(training_step(model, minidl.bfloat16))
            return [step(*batch(seed)).item() for seed in range(20)]

    alone = work(models.pop())
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, models)) == [alone, alone]


@pytest.mark.gpu
def test_an_interrupt_during_recording_leaves_the_step_untaken(card, monkeypatch):
    expected = train(2)
    step, device = minidl.compile(training_step(network(), minidl.bfloat16)), card.engine.device
    start = device.start

    def interrupt(function, launch, params):
        if launch.kernel.name == "fused_merging":
            raise KeyboardInterrupt
        start(function, launch, params)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(device, "start", interrupt)
        step(*batch(0))
    np.testing.assert_array_equal([step(*batch(seed)).item() for seed in range(2)], expected)
