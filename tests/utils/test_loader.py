import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import minidl
from minidl.utils import data
from minidl.utils.data import DataLoader, TensorDataset


class Calls(data.Dataset):
    def __init__(self, function, size=10):
        self.function, self.size = function, size

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.size


class Shards(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(11) if info is None else range(info.id, 11, info.num_workers))


def noisy(index):
    return minidl.tensor([index, minidl.rand(()).item(), np.random.rand(), random.random()])


def values(loader):
    return [batch.tolist() for batch in loader]


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"sampler": [5, 1, 5], "batch_size": 2},
        {"batch_sampler": [[1], [4, 2]]},
    ],
)
def test_batches_match_pytorch(backend, options, num_workers):
    loader = DataLoader(Calls(lambda index: minidl.tensor(index) * 2), num_workers=num_workers, **options)
    expected = values(torch.utils.data.DataLoader(range(0, 20, 2), **options))
    minidl.rand(1)  # a worker must leave this backend's random state alone
    batches = list(loader)
    assert values(batches) == expected
    assert len(loader) == len(expected)
    assert all(batch._backend is backend for batch in batches)


def test_without_a_batch_size_samples_pass_one_by_one():
    assert values(DataLoader(np.arange(4).reshape(2, 2), batch_size=None)) == [[0, 1], [2, 3]]


def test_a_tensor_dataset_is_gathered_a_batch_at_a_time(backend, monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *_: pytest.fail("indexed one sample"))
    rows = minidl.arange(20)
    dataset = data.Subset(TensorDataset(rows[:, None] * minidl.ones(3), rows), range(-15, 0))
    batches = list(DataLoader(dataset, 4, shuffle=True, num_workers=2))
    images, labels = (minidl.cat(column) for column in zip(*batches, strict=True))
    assert images._backend is backend
    assert images[:, 2].tolist() == labels.tolist() != list(range(5, 20))
    assert sorted(labels.tolist()) == list(range(5, 20))
    with pytest.raises(IndexError, match="index 15 is out of range"):
        list(DataLoader(TensorDataset(rows[:15]), sampler=[15]))


def test_a_subclass_keeps_its_own_indexing():
    class Negated(TensorDataset):
        def __getitem__(self, index):
            return -self.tensors[0][index]

    assert values(DataLoader(data.Subset(Negated(minidl.arange(4)), [3, 1]), 2)) == [[-3, -1]]


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_stream_is_shared_out_among_workers(drop_last):
    assert (
        values(DataLoader(Shards(), 4, drop_last=drop_last))
        == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]][: 3 - drop_last]
    )
    loader = DataLoader(Shards(), 3, num_workers=2, drop_last=drop_last, persistent_workers=True)
    assert values(loader) == values(loader) == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9]][: 4 - drop_last]


def test_random_draws_in_workers_differ_by_batch_and_pass_but_not_by_worker_count():
    def two_passes(num_workers):
        minidl.manual_seed(0)
        loader = DataLoader(Calls(noisy, 4), num_workers=num_workers)
        return np.array(values(loader) + values(loader))[:, 0, 1:]

    draws = two_passes(1)
    assert np.array_equal(draws, two_passes(3))
    assert len(np.unique(draws)) == draws.size


@pytest.mark.parametrize("persistent, processes", [(False, 4), (True, 2)])
def test_persistent_workers_start_once(persistent, processes):
    started = []
    dataset = Calls(lambda _: (os.getpid(), started == [data.get_worker_info().id]), 4)
    loader = DataLoader(dataset, None, num_workers=2, worker_init_fn=started.append, persistent_workers=persistent)
    pids, started_once = zip(*loader, *loader, strict=True)
    assert len(set(pids)) == processes
    assert all(started_once)


def test_spawned_workers_work_too():
    assert values(DataLoader(range(4), 2, num_workers=1, multiprocessing_context="spawn")) == [[0, 1], [2, 3]]


def test_workers_run_ahead_by_the_prefetch_factor_and_no_further(tmp_path):
    def large(index):
        (tmp_path / str(index)).touch()
        return np.zeros(2**20, np.uint8)

    batches = iter(DataLoader(Calls(large), num_workers=1, prefetch_factor=3))
    next(batches)
    deadline = time.monotonic() + 20
    while not (tmp_path / "3").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.1)
    assert sorted(path.name for path in tmp_path.iterdir()) == list("0123")


def test_a_workers_error_is_raised_with_its_traceback():
    with pytest.raises(ZeroDivisionError) as raised:
        list(DataLoader(Calls(lambda index: 1 / (index - 5)), num_workers=2))
    assert "worker 1" in raised.value.__notes__[0]
    assert "1 / (index - 5)" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    "die, cause", [(lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9"), (lambda: os._exit(3), "exit code 3")]
)
def test_a_worker_that_dies_is_reported_and_the_loader_can_run_again(die, cause):
    dataset = Calls(lambda index: die() if index == 5 else index)
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
    with pytest.raises(RuntimeError, match=f"worker 1 .* exited unexpectedly with {cause}"):
        list(loader)
    dataset.function = int
    assert len(list(loader)) == 10
    del loader


def test_a_worker_that_hangs_times_out():
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Calls(lambda _: time.sleep(60)), num_workers=1, timeout=0.1))


def test_workers_exit_when_their_parent_is_killed():
    program = (
        "import os, minidl.utils.data as data\n"
        "batches = iter(data.DataLoader(range(99), num_workers=2)); next(batches); os.kill(os.getpid(), 9)"
    )
    # The output pipe reaches its end only when the workers, which inherit it, have gone too.
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60).returncode == -9


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"shuffle": True, "drop_last": True}, {"sampler": range(9, -1, -1)}]
)
def test_a_loader_goes_on_from_any_saved_place(options, num_workers):
    def make():
        return DataLoader(Calls(noisy if num_workers else int), 4, num_workers=num_workers, **options)

    loader, first_pass, saved = make(), [], []
    for batch in loader:
        first_pass.append(batch.tolist())
        saved.append((loader.state_dict(), minidl.get_rng_state()))
    saved.append((loader.state_dict(), minidl.get_rng_state()))
    second_pass = values(loader)
    for taken, (place, random_state) in enumerate(saved, 1):
        resumed = make()
        resumed.load_state_dict(place)
        minidl.set_rng_state(random_state)
        if taken <= len(first_pass):
            assert values(resumed) == first_pass[taken:]
        assert values(resumed) == second_pass


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"timeout": -1}, "timeout"),
        ({"shuffle": True, "sampler": [0]}, "not both"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "batch_sampler"),
        ({"batch_size": None, "drop_last": True}, "drop_last"),
    ],
)
def test_conflicting_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        DataLoader(range(4), **options)


FOREIGN_DATA = """
import torch, minidl

class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(index)).div(2), torch.tensor(index)

torch.set_num_threads(2)
Images()[0]  # starts OpenMP's threads, which a fork then lacks
for workers in (0, 2):
    images, labels = list(minidl.utils.data.DataLoader(Images(), 2, num_workers=workers, timeout=10 * workers))[1]
    print(images.shape, images.dtype, images[:, 0, 0, 0].tolist(), labels.dtype, labels.tolist())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs forked workers")
def test_a_pytorch_data_set_gives_our_tensors_even_if_its_transforms_use_threads():
    script = f"import multiprocessing; multiprocessing.set_start_method('fork'){FOREIGN_DATA}"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines() == [f"(2, 3, 224, 224) {minidl.float32} [1.0, 1.5] {minidl.int64} [2, 3]"] * 2


@pytest.mark.parametrize("name", ["batch_size", "dataset", "sampler"])
def test_a_change_that_the_samplers_would_not_follow_is_refused(name):
    loader = DataLoader(range(4), 2, in_order=False, pin_memory_device="")
    with pytest.raises(ValueError, match=f"{name} cannot be changed"):
        setattr(loader, name, 4)
    assert len(loader) == 2
