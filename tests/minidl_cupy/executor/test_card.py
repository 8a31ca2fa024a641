"""What only a real card can show."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

import minidl
from minidl.core.capsules import tensor_head
from minidl.core.registry import use_backend
from minidl_cupy.executor import replay
from tests.minidl_cupy.executor.test_backend import batch, network, training_step


@pytest.mark.parametrize("method", ["new_stream", "current_stream", "memory_figures", "empty_cache"])
def test_a_new_thread_reaches_the_chosen_card_and_not_the_first(monkeypatch, method):
    cupy = pytest.importorskip("cupy")
    from minidl_cupy.executor import card

    current, asked = [3], []
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: current[-1])
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", current.append)
    monkeypatch.setattr(card, "current_device", Mock)
    monkeypatch.setattr(card, "CardEngine", lambda device: Mock())
    backend = card.CardBackend()
    for owner, name in ((cupy.cuda, "Stream"), (cupy.cuda, "get_current_stream"), (cupy, "get_default_memory_pool")):
        monkeypatch.setattr(owner, name, lambda **_: asked.append(current[-1]) or Mock())
    current.append(0)
    getattr(backend, method)()
    assert asked == [3]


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
def test_dlpack_copies_when_the_consumer_asks(card):
    import cupy

    ours = minidl.arange(6.0).view(2, 3).T
    theirs = cupy.from_dlpack(ours, copy=True)
    ours.zero_()
    assert theirs.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert not np.from_dlpack(ours, device="cpu", copy=True).any()


@pytest.mark.gpu
def test_dlpack_refuses_memory_that_its_owner_marks_read_only(card):
    array = np.zeros(3)
    array.flags.writeable = False
    capsule = array.__dlpack__(max_version=(1, 0))
    tensor_head(capsule).device_type = card.dlpack_device()[0]  # CuPy has no read-only array to export
    with pytest.raises(BufferError, match="read-only"):
        minidl.from_dlpack(capsule)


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
    monkeypatch.setattr(replay, "find_branches", lambda lowered, cuts: [])
    assert train() == overlapped


@pytest.mark.gpu
def test_a_step_of_one_kernel_is_replayed_without_a_graph(card, monkeypatch):
    monkeypatch.setattr("minidl_cupy.executor.graphs.capture", lambda work: pytest.fail("a graph was captured"))
    total = minidl.zeros(1 << 24)

    @minidl.compile
    def add(x):
        total.add_(x)

    for number in range(1, 9):
        add(minidl.full((1 << 24,), float(number)))
    assert "was replayed" in minidl.tracing.explain(add)
    assert (total == 36).all().item()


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


@pytest.mark.gpu
def test_the_launch_of_cards_before_hopper_gives_the_same_bits(card, monkeypatch):
    from minidl_cupy.device.cupy_device import current_device

    x, w = minidl.randn(4, 32, 9, 9), minidl.randn(64, 32, 3, 3)
    overlapped = minidl.nn.functional.conv2d(x, w).relu().cpu()
    monkeypatch.setattr(current_device(), "overlap_launches", False)
    assert minidl.equal(minidl.nn.functional.conv2d(x, w).relu().cpu(), overlapped)
