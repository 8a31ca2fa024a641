import os
import socket

import numpy as np
import pytest

import minidl
from minidl.utils.data import DataLoader, mailbox


def large(at):
    """Arrays on either side of the size from which they leave the pipe. Their sizes vary, and so their places."""
    grid = np.arange(300 * (300 + at), dtype=np.float32).reshape(300, -1) + at
    return [grid, np.arange(3), grid.T, grid.astype(minidl.bfloat16.numpy), np.full(300_001, at, np.uint8)]


class Large:
    def __len__(self):
        return 7

    def __getitem__(self, at):
        if at == 3:
            raise KeyError(at)
        return large(at)


def refuse(*arguments):
    raise OSError("file too large")


@pytest.mark.parametrize("route", ["file", "no files", "refused", "socket timeout"])
def test_large_arrays_arrive_whole_and_outlast_later_batches(route, monkeypatch, request):
    monkeypatch.setattr("minidl.core.parallel._BYTES_FOR_A_THREAD", 100_000)
    if route == "no files":
        monkeypatch.setattr(mailbox, "_HAS_FILES", False)
    elif route == "refused":
        monkeypatch.setattr(os, "pwrite", refuse)
    elif route == "socket timeout":
        socket.setdefaulttimeout(5)
        request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    batches = iter(DataLoader(Large(), None, num_workers=2, multiprocessing_context="fork"))
    got = [next(batches) for _ in range(3)]
    with pytest.raises(KeyError):
        next(batches)
    for at, batch in zip((0, 1, 2, 4, 5, 6), [*got, *batches], strict=True):
        for tensor, expected in zip(batch, large(at), strict=True):
            assert np.array_equal(tensor.numpy(), expected) and tensor.zero_() is tensor


@pytest.mark.skipif(not mailbox._HAS_FILES, reason="needs memfd_create")
def test_a_large_array_stays_out_of_the_message_and_slots_are_reused():
    box = mailbox.Mailbox(os.memfd_create("test"))
    for _ in range(3):
        slots = box.reserve(), box.reserve()
        messages = [bytes(box.pack(np.full(1 << 20, slot, np.uint8), slot)) for slot in slots]
        assert slots == (0, 1) and max(map(len, messages)) < 1000
        assert [set(box.unpack(message)) for message in messages] == [{0}, {1}]
    box.close()


def test_with_no_card_pinning_changes_nothing():
    if minidl.cuda.is_available():
        pytest.skip("there is a card")
    x = minidl.ones(3, pin_memory=True)
    assert x.pin_memory() is x and not x.is_pinned()
    assert [batch.tolist() for batch in DataLoader(range(3), 2, pin_memory=True)] == [[0, 1], [2]]
