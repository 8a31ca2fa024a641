"""Which card and stream the launches reach, seen by stand-ins for a machine with two cards."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from minidl_cupy.executor.arena import Branch
from minidl_torch.execution import cuda

cupy = pytest.importorskip("cupy")

from minidl_cupy.device import cupy_device  # noqa: E402


@pytest.fixture
def machine(monkeypatch):
    state = SimpleNamespace(card=0, torch_streams=[0, 70], events=[])

    class Stream:
        def __init__(self, ptr=99, non_blocking=False):
            self.ptr = ptr

        @classmethod
        def from_external(cls, source):
            return cls(source.__cuda_stream__()[1])

        def use(self, *exception):
            state.cupy_streams[state.card] = self

        __enter__ = __exit__ = use

        def wait_event(self, event):
            state.events.append(f"{self.ptr} waits for {event}")

    @contextmanager
    def on_card(index):
        previous, state.card = state.card, index
        yield
        state.card = previous

    Stream.null = Stream(0)
    state.cupy_streams = [Stream.null, Stream(5)]
    device = Mock(mark=lambda stream: stream.ptr)
    monkeypatch.setattr(cupy_device, "device_at", lambda index: device)
    monkeypatch.setattr(cupy.cuda, "Stream", Stream)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda index=None: state.cupy_streams[state.card])
    monkeypatch.setattr(torch.cuda, "device", on_card)
    monkeypatch.setattr(cuda, "cuda_state_getters", lambda: (lambda: state.card, state.torch_streams.__getitem__, bool))
    state.where = lambda: (state.card, cupy.cuda.get_current_stream().ptr)
    return state


def test_work_goes_to_the_tensors_card_and_pytorchs_stream_and_both_choices_come_back(machine):
    card = cuda.CudaCard(1)
    for stream in (70, 0, 71):
        machine.torch_streams[1] = stream
        assert card.in_stream(machine.where) == (1, stream)
        assert machine.card == 0 and [stream.ptr for stream in machine.cupy_streams] == [0, 5]


def test_a_branch_in_a_users_capture_forks_from_the_stream_and_joins_it(machine):
    card = cuda.CudaCard(1)
    card.engine.run = lambda tasks, addresses: machine.events.append(f"{tasks[0]} on {machine.where()[1]}")
    card.in_stream(card.run_branched, "abcd", [Branch(1, 2, 3)], [])
    assert machine.events == ["a on 70", "99 waits for 70", "b on 99", "c on 70", "70 waits for 99", "d on 70"]
