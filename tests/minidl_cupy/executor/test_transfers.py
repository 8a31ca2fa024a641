"""Copies that the host does not wait for, with the card far behind it: on the card, and on a lazy emulator."""

import gc

import numpy as np
import pytest

import minidl
from minidl.core import pinned as pinned_module
from minidl.core.registry import use_backend
from minidl.tensor import transfers
from minidl.utils.data import DataLoader, TensorDataset
from minidl_cupy.executor import uploads
from tests.minidl_cupy.executor.test_streams import stall

SIZE = 1024


class Card:
    """`stall` holds up the current stream, as the emulator always does."""

    def __init__(self, backend, stall):
        self.backend, self.device, self.stall = backend, backend.engine.device, stall
        self.pool = transfers.pool_of(backend)

    def upload(self, tensor):
        return tensor.to(self.backend, non_blocking=True)

    def rounds(self):
        """In the first, compiling may outlast the delay. In each, a copy into a new staging block is held up too."""
        for number in range(2):
            self.backend.synchronize()
            self.backend.uploads.release()
            self.stall()
            yield number


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.gpu)])
def card(request):
    if request.param == "emulated":
        yield Card(request.getfixturevalue("lazy_backend"), lambda: None)
        return
    with use_backend("cupy") as backend:
        yield Card(backend, stall)


def pinned(value, size=SIZE):
    return minidl.full((size,), float(value), device="cpu", pin_memory=True)


def test_pinning_copies_once_and_lasts_through_views_and_writes(card):
    plain = minidl.arange(24.0, device="cpu").reshape(2, 3, 4).permute(2, 0, 1)
    copy = plain.pin_memory()
    assert copy.is_pinned() and copy[1].is_pinned() and not plain.is_pinned() and copy.pin_memory() is copy
    assert copy.tolist() == plain.tolist() and copy.stride() == plain.stride()
    assert not copy.clone().is_pinned() and not (copy + 1).is_pinned() and not card.upload(copy).is_pinned()
    copy.copy_(plain * 2).add_(1)
    copy.numpy()[0, 0, 0] = 7
    assert copy.is_pinned() and copy[:2, 0, 0].tolist() == [7, 3] and plain[0, 0, 0].item() == 0


@pytest.mark.parametrize(
    "create",
    [
        lambda **options: minidl.empty(0, 3, **options),
        lambda **options: minidl.tensor(2.5, **options),
        lambda **options: minidl.tensor([True], **options),
        lambda **options: minidl.randn(3, dtype=minidl.bfloat16, requires_grad=True, **options),
        lambda **options: minidl.arange(5, **options),
    ],
)
def test_creation_functions_pin(card, create):
    tensor = create(device="cpu", pin_memory=True)
    assert tensor.is_pinned() and tensor.is_leaf and not create(device="cpu").is_pinned()
    assert card.upload(tensor).to("cpu", non_blocking=True).tolist() == tensor.tolist()


def test_gradients_flow_back_through_pinning_and_both_copies(card):
    x = minidl.ones(4, device="cpu", requires_grad=True)
    (card.upload(x.pin_memory()).to("cpu", non_blocking=True) * 3).sum().backward()
    assert x.grad.tolist() == [3] * 4


@pytest.mark.parametrize("room", [uploads.STAGING_BYTES, 0])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: x[:, ::2], lambda x: x.permute(0, 3, 1, 2)])
def test_any_layout_arrives_as_it_was(card, monkeypatch, view, room):
    monkeypatch.setattr(uploads, "STAGING_BYTES", room)
    monkeypatch.setattr(transfers, "_FEWEST_STAGED_BYTES", 0)
    source = minidl.randn(3, 4, 5, 6, device="cpu")
    for tensor in map(view, (source, source.pin_memory())):
        assert card.upload(tensor).to("cpu", non_blocking=True).tolist() == tensor.tolist()


def test_a_copy_runs_while_earlier_work_does_and_the_host_waits_for_neither(card):
    source = pinned(1)
    for _ in range(2):
        card.backend.synchronize()
        card.stall()
        busy = minidl.ones(SIZE) + 1
        earlier = card.device.mark()
        copy = card.upload(source)
        returned_early = not earlier.done
        source.add_(1)  # which waits for the copy
    assert returned_early and not earlier.done
    assert copy.tolist() == busy.tolist()


def test_a_pinned_block_is_not_reused_while_it_is_copied(card):
    for _ in card.rounds():
        copies = [card.upload(pinned(value)) for value in range(4)]
        assert [copy.tolist() for copy in copies] == [[value] * SIZE for value in range(4)]


WRITES = {
    "whole": lambda x: x.fill_(9),
    "part": lambda x: x[3:].zero_(),
    "data": lambda x: x.data.mul_(5),
    "numpy": lambda x: x.numpy().fill(9),
    "composite": lambda x: minidl.nn.functional.relu(x.neg_(), inplace=True),
    "compiled": minidl.compile(lambda x: x.add_(4)),
    "download": lambda x: x.copy_(minidl.zeros(SIZE), non_blocking=True).sum(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_source_leaves_a_copy_as_it_was(card, write):
    for _ in card.rounds():
        source = pinned(1)
        copies = card.upload(source), card.upload(source[8:]), card.upload(source.clone())
        WRITES[write](source)
        assert all(set(copy.tolist()) == {1} for copy in copies) and source[-1].item() != 1


@pytest.mark.parametrize("pin", [True, False])
def test_a_write_through_an_array_from_before_leaves_a_copy_as_it_was(card, pin):
    for _ in card.rounds():
        source = minidl.ones(32 * SIZE, device="cpu", pin_memory=pin)
        array = source.numpy()
        copy = card.upload(source)
        array[:] = 9
        assert set(copy.tolist()) == {1}


@pytest.mark.parametrize("room", [uploads.STAGING_BYTES, 4 * SIZE, 0], ids=["new blocks", "one block", "no staging"])
def test_a_copy_fills_no_memory_that_earlier_work_still_uses(card, monkeypatch, room):
    monkeypatch.setattr(uploads, "STAGING_BYTES", room)
    for _ in card.rounds():
        results = []
        for value in range(3):
            results.append(sum([minidl.ones(SIZE) for _ in range(3)]))  # which frees blocks of the copy's size
            results.append(card.upload(source := pinned(value)))
            source.zero_()  # the copy runs now
        assert [set(result.tolist()) for result in results] == [{3}, {0}, {3}, {1}, {3}, {2}]
        assert card.backend.uploads.nbytes <= room


@pytest.mark.parametrize("tier", ["eager", "recorded", "replayed", "inside"])
def test_a_step_waits_for_its_batch(card, tier):
    total, calls = minidl.zeros(SIZE), iter(range(99))

    def step(batch):
        if tier == "recorded":
            next(calls)
        total.add_(card.upload(batch) if tier == "inside" else batch)

    run = step if tier == "eager" else minidl.compile(step)
    for value in range(1, 7):
        card.stall()
        run(pinned(value) if tier == "inside" else card.upload(pinned(value)))
    assert set(total.tolist()) == {21}
    assert tier == "eager" or ("was replayed" in minidl.tracing.explain(run)) == (tier == "replayed")


def test_another_stream_waits_for_a_copy(card):
    other = card.device.new_stream()
    for _ in card.rounds():
        copy = card.upload(pinned(2))
        with card.device.on(other):
            assert set((copy + 1).tolist()) == {3}


def test_a_copy_to_the_host_waits_for_another_streams_write_and_spares_a_clone(card):
    other = card.device.new_stream()
    for number in card.rounds():
        source, target = minidl.ones(SIZE) + number, pinned(7)
        clone = target.clone()
        with card.device.on(other):
            assert set(target.copy_(source, non_blocking=True).tolist()) == {1 + number}
        assert set(clone.tolist()) == {7}


def compiled_write(x):
    minidl.compile(lambda: x[1:].add_(0))()
    return x


READS = {
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "view": lambda x: x[2:].tolist(),
    "clone": lambda x: x.clone().tolist(),
    "arithmetic": lambda x: (x * 1).tolist(),
    "dlpack": np.from_dlpack,
    "compiled": lambda x: minidl.compile(lambda y: y * 1)(x).tolist(),
    "compiled write": lambda x: compiled_write(x).tolist(),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("into", [False, True])
def test_a_copy_to_the_host_is_not_read_early(card, read, into):
    for number in card.rounds():
        source, target = minidl.ones(SIZE) + number, pinned(-1)
        earlier = card.device.mark()
        copy = target.copy_(source, non_blocking=True) if into else source.to("cpu", non_blocking=True)
        returned_early = not earlier.done
        source.add_(5)
        assert set(READS[read](copy)) == {1 + number} and copy.is_pinned()
    assert returned_early


def test_memory_is_not_reused_on_either_side_while_it_is_copied_to_the_host(card):
    other = card.device.new_stream()
    for _ in card.rounds():
        (minidl.ones(SIZE) + 1).to("cpu", non_blocking=True)
        later = pinned(7)
        source = minidl.ones(SIZE) + 2
        with card.device.on(other):
            card.stall()
            copy = source.to("cpu", non_blocking=True)
        del source
        assert set((minidl.ones(SIZE) + 8).tolist()) == {9}
        assert set(copy.tolist()) == {3} and set(later.tolist()) == {7}


def test_a_failed_check_is_raised_by_the_read_of_a_copy(card):
    copy = minidl.ones(4).gather(0, minidl.tensor([9])).to("cpu", non_blocking=True)
    with pytest.raises((IndexError, RuntimeError), match="9"):
        copy.tolist()


def test_pinned_memory_is_reused_and_bounded(card, monkeypatch):
    monkeypatch.setattr(pinned_module, "CACHED_BYTES", 64 << 10)
    monkeypatch.setattr(pinned_module, "BUSY_BYTES", 64 << 10)
    monkeypatch.setattr(transfers, "MOST_BYTES_FOR_RESULTS", 64 << 10)
    gc.collect()
    card.pool.release()
    before = card.pool.locked_bytes
    for _ in range(5):
        pinned(1)
    assert card.pool.locked_bytes - before == 4 * SIZE
    copies = []
    for step in range(40):
        copies.append(card.upload(pinned(step, SIZE * (7 + step % 2))))
        assert card.pool.locked_bytes - before <= (64 + 64 + 3 * 32) << 10
    assert [copy[-1].item() for copy in copies] == list(range(40))
    card.pool.release()
    kept = [(minidl.ones(SIZE) + value).to("cpu", non_blocking=True) for value in range(40)]
    assert card.pool.locked_bytes - before <= 64 << 10 and [item[0].item() for item in kept] == list(range(1, 41))
    del kept
    card.pool.release()
    assert card.pool.locked_bytes <= before


class Samples:
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, at):
        return {"image": self.images[at].pin_memory(), "rest": (at, "text")}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_pins_batches_on_the_host_and_sends_others_to_the_card(card, monkeypatch, workers):
    images = minidl.randint(256, (10, 300, 300), dtype=minidl.uint8, device="cpu", pin_memory=True)
    loader = DataLoader(Samples(images), 4, num_workers=workers, pin_memory=True, timeout=20 * workers)
    monkeypatch.setattr(transfers, "default_pool", lambda: card.pool if transfers._may_pin else None)
    monkeypatch.setattr("minidl.utils.data.dataloader.default_pool", transfers.default_pool)
    with use_backend("cpu"):
        on_host = list(loader)
    assert all(batch["image"].is_pinned() and batch["rest"][0].is_pinned() for batch in on_host)
    on_card = list(loader)
    assert all(batch["rest"][0].is_cuda and batch["image"].is_cuda == bool(workers) for batch in on_card)
    for batches in (on_host, on_card):
        assert np.array_equal(np.concatenate([batch["image"].cpu().numpy() for batch in batches]), images.numpy())
        assert batches[-1]["rest"][0].tolist() == [8, 9] and list(batches[-1]["rest"][1]) == ["text"] * 2


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.permute(0, 3, 1, 2), lambda x: x[:, ::2]])
def test_a_loader_gathers_rows_into_pinned_memory(card, monkeypatch, view):
    monkeypatch.setattr("minidl.core.parallel._BYTES_FOR_A_THREAD", 16)
    images = view(minidl.randn(11, 4, 5, 3, device="cpu"))
    dataset = TensorDataset(images, minidl.arange(11, device="cpu"))
    batches = list(DataLoader(dataset, 5, shuffle=True, pin_memory=True))
    assert sorted(row for _, rows in batches for row in rows.tolist()) == list(range(11))
    for batch, rows in batches:
        assert batch.is_pinned() and rows.is_pinned() and card.upload(batch).tolist() == images[rows].tolist()


@pytest.mark.gpu
def test_the_card_describes_itself_as_in_pytorch():
    cuda = minidl.cuda
    ours, (free, total) = cuda.get_device_properties(0), cuda.mem_get_info()
    assert (ours.name, ours.major, ours.minor) == (cuda.get_device_name(), *cuda.get_device_capability())
    assert 0 < free <= total == ours.total_memory and isinstance(cuda.Event(), cuda.Event)
    with pytest.raises(ValueError, match="there are cards 0 to"):
        cuda.get_device_properties(99)
