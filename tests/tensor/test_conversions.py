import copy
import pickle

import numpy as np
import pytest
import torch

import minidl
from minidl.numpy_backend import NumpyBackend


class SecondBackend(NumpyBackend):
    name = "second"


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.tensor([[1.0, -2.0], [30.0, 4.0]]),
        lambda lib: lib.tensor([0.5, float("nan"), -float("inf")], requires_grad=True),
        lambda lib: lib.tensor([1e-6, 1.0]),
        lambda lib: lib.tensor(3.25, dtype=lib.float64),
        lambda lib: lib.tensor([1.5, 2], dtype=lib.bfloat16),
        lambda lib: lib.tensor([True, False]),
        lambda lib: lib.arange(2000),
        lambda lib: lib.arange(8, dtype=lib.int32).reshape(2, 2, 2),
        lambda lib: lib.zeros(0, 3),
    ],
)
def test_repr_reads_like_pytorchs(make):
    assert repr(make(minidl)).split() == repr(make(torch)).replace("torch.", "minidl.").split()


def test_python_conversions(backend):
    x = minidl.tensor([2.5], dtype=minidl.bfloat16)
    assert (x.item(), float(x), int(x), bool(x), x.tolist(), f"{x[0]:.2f}") == (2.5, 2.5, 2, True, [2.5], "2.50")
    assert "abc"[minidl.tensor(1)] == "b"
    with pytest.raises(RuntimeError, match="ambiguous"):
        bool(minidl.ones(2))
    with pytest.raises(TypeError, match="integer tensor"):
        range(x)


def test_numpy_shares_memory_both_ways_and_earlier_copies_stay_apart():
    x = minidl.zeros(3)
    before, array = x.clone(), x.numpy()
    after = x.clone()
    array[0] = 1
    x += 1
    assert (array.tolist(), np.asarray(x).tolist()) == ([2, 1, 1], [2, 1, 1])
    assert before.tolist() == after.tolist() == [0, 0, 0]
    with pytest.raises(RuntimeError, match="detach"):
        minidl.ones(1, requires_grad=True).numpy()


def test_to_returns_itself_when_nothing_changes(backend):
    x = minidl.ones(2)
    assert x.to(x.device) is x.to(minidl.float32) is x.to(x) is x.to(memory_format=minidl.channels_last) is x
    assert x.to(x.device, minidl.int32).dtype is minidl.int32
    x.to(minidl.float32, copy=True).zero_()
    assert x.tolist() == [1, 1]


def test_a_move_copies_and_gradients_come_back(backend):
    x, second = minidl.ones(2, requires_grad=True), SecondBackend()
    moved = x.to(second)
    (moved * 3).sum().backward()
    moved.data.zero_()
    assert (x.tolist(), x.grad.tolist(), x.grad.device) == ([1, 1], [3, 3], x.device)
    with pytest.raises(RuntimeError, match=f"backends '{backend.name}' and 'second'"):
        x + moved


def test_devices_have_pytorchs_names():
    assert minidl.device("numpy") == minidl.device("cpu") == minidl.ones(1).device
    named = minidl.device("cuda:1")
    assert (named.type, named.index, str(named), named) == ("cuda", 1, "cuda:1", minidl.device("cupy", 1))
    assert pickle.loads(pickle.dumps(named)) == named
    for bad in ("tpu", "cuda:x"):
        with pytest.raises(RuntimeError, match="use one of"):
            minidl.device(bad)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_duplicate_keeps_class_flags_and_attributes_but_not_memory(backend, duplicate):
    original = minidl.nn.Parameter(minidl.arange(6.0).reshape(2, 3).t())
    original.note = "tied"
    twin = duplicate(original)
    original.data.zero_()
    assert (type(twin), twin.requires_grad, twin.note, twin.device) == (type(original), True, "tied", original.device)
    assert twin.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_deepcopy_keeps_aliases_among_the_copies(backend):
    x = minidl.zeros(4)
    whole, part = copy.deepcopy([x, x[2:]])
    part += 1
    assert (whole.tolist(), x.tolist()) == ([0, 0, 1, 1], [0, 0, 0, 0])


def test_dlpack_shares_memory_with_numpy_and_pytorch():
    x = minidl.zeros(2, 3)
    np.from_dlpack(x)[0, 1] = 1
    torch.from_dlpack(x.t())[2, 1] = 2
    assert x.tolist() == [[0, 1, 0], [0, 0, 2]]
    for theirs in (np.zeros(3, np.float32), torch.zeros(3)):
        ours = minidl.from_dlpack(theirs)
        ours += 4
        assert theirs.tolist() == [4, 4, 4]


@pytest.mark.gpu
def test_dlpack_on_the_card_shares_memory_in_stream_order():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA support")
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.zeros(1 << 24, device="cuda")
        for _ in range(50):
            theirs += 1
        ours = minidl.from_dlpack(theirs)
    for _ in range(50):
        ours += 1
    with torch.cuda.stream(torch.cuda.Stream()):
        back = torch.from_dlpack(ours)
        assert (back.data_ptr(), back.min().item(), back.max().item()) == (theirs.data_ptr(), 100, 100)


@pytest.mark.gpu
def test_cuda_namespace_describes_the_card():
    with minidl.cuda.stream(minidl.cuda.Stream()):
        x = minidl.arange(1 << 20, device="cuda:0")
    minidl.cuda.synchronize()
    assert minidl.cuda.max_memory_allocated() >= minidl.cuda.memory_allocated() >= x.nbytes
    assert minidl.cuda.device_count() >= 1 and minidl.cuda.get_device_name()
    assert (x.is_cuda, str(x.device), x.cpu()[-1].item()) == (True, "cuda:0", (1 << 20) - 1)


def test_parts_and_sums_of_a_size_are_sizes():
    shape = minidl.ones(2, 3, 4).shape
    assert (shape[1], shape[1:].numel(), (shape[:1] + shape[2:]).numel(), shape) == (3, 12, 8, (2, 3, 4))


def test_the_constructor_takes_numpy_sizes_and_lists_of_losses():
    loss = minidl.ones((), requires_grad=True) * 2
    assert minidl.Tensor(np.int64(3)).shape == (3,)
    assert minidl.Tensor([loss, loss]).tolist() == [2, 2]


@pytest.mark.parametrize("kind", [float, int, bool])
def test_pythons_types_name_dtypes(kind):
    expected = str(torch.ones(1).to(kind).dtype).removeprefix("torch.")
    assert minidl.ones(1).to(kind).dtype.name == minidl.ones(1).to(dtype=kind).dtype.name == expected
