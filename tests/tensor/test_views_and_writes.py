import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl
from minidl.core.registry import use_backend
from minidl.numpy_backend import NumpyBackend
from minidl.tensor.storage import Storage


class CopyingBackend(NumpyBackend):
    """Its views are copies, as the seam allows. It notes its calls."""

    name = "copying"

    def __init__(self):
        super().__init__()
        self.ran, self.written = [], []

    def run(self, primitive, *operands):
        self.ran.append(primitive.name)
        return tuple(np.array(result) for result in super().run(primitive, *operands))

    def write(self, target, source, region=None):
        self.written.append(source.size)
        super().write(target, source, region)


def draw_view(data, shape):
    kind = data.draw(st.sampled_from(["slice", "select", "permute", "reshape", "unsqueeze"] if shape else ["reshape"]))
    if kind == "reshape":
        size = int(np.prod(shape))
        first = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
        new = data.draw(st.sampled_from([(size,), (first, size // first)]))
        return lambda x: x.reshape(new)
    if kind == "permute":
        order = data.draw(st.permutations(range(len(shape))))
        return lambda x: x.permute(order)
    axis = data.draw(st.integers(0, len(shape) - 1))
    if kind == "unsqueeze":
        return lambda x: x.unsqueeze(axis)
    start = data.draw(st.integers(0, shape[axis] - 1))
    part = slice(start, data.draw(st.integers(start + 1, shape[axis])), data.draw(st.integers(1, 3)))
    return lambda x: x[(slice(None),) * axis + (start if kind == "select" else part,)]


def draw_script(data):
    """Views of views, clones and writes, as a function of two tensors."""
    steps, probes = [], [torch.zeros(4, 3, 6)]
    for _ in range(data.draw(st.integers(2, 9))):
        at = len(probes) - 1 - data.draw(st.integers(0, len(probes) - 1))
        kind = data.draw(st.sampled_from(["view", "view", "view", "add", "fill", "copy", "clone"]))
        view = draw_view(data, tuple(probes[at].shape)) if kind == "view" else None
        if kind == "clone":
            view = lambda x: x.reshape(-1).clone().reshape(x.shape)  # noqa: E731 - dense strides under both imports
        if view is not None:
            probes.append(view(probes[at]))
        steps.append((kind, at, view))

    def script(x, y):
        tensors = [x * 1]
        for kind, at, view in steps:
            target = tensors[at]
            other = y[: target.numel()].reshape(target.shape)
            if view is not None:
                tensors.append(view(target))
            elif kind == "add":
                target += other * other
            elif kind == "copy":
                target.copy_(other)
            else:
                target.fill_(-2)
        return tensors

    return script


def outcome(library, script):
    x = library.arange(72.0).reshape(4, 3, 6).requires_grad_()
    y = (library.arange(72.0) - 9).requires_grad_()
    tensors = script(x, y)
    sum((tensor * library.arange(tensor.numel()).reshape(tensor.shape)).sum() for tensor in tensors).backward()
    return [tensor.tolist() for tensor in tensors], x.grad.tolist(), None if y.grad is None else y.grad.tolist()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@given(data=st.data())
def test_drawn_views_and_writes_match_pytorch_in_values_and_gradients(backend, compiled, data):
    script = draw_script(data)
    assert outcome(minidl, minidl.compile(script, disable=not compiled)) == outcome(torch, script)


@settings(max_examples=120)
@given(data=st.data())
def test_no_write_is_lost_on_a_backend_whose_views_are_copies(data):
    script = draw_script(data)
    with use_backend(CopyingBackend()):
        assert outcome(minidl, script) == outcome(torch, script)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[3], lambda x: x[:, 2], lambda x: x.t()[5], lambda x: x[2:][1], lambda x: x.view(-1)[100:150]],
)
def test_a_write_to_a_slice_moves_only_the_slice(view):
    with use_backend(CopyingBackend()) as backend:
        x, expected = minidl.arange(2500.0).reshape(50, 50) + 0, torch.arange(2500.0).reshape(50, 50)
        view(x).zero_()
    view(expected).zero_()
    assert backend.written == [50]
    assert x.tolist() == expected.tolist()


def test_clone_and_contiguous_run_no_kernel_and_still_do_not_alias():
    with use_backend(CopyingBackend()) as backend:
        x = minidl.arange(6.0).reshape(2, 3) + 0
        transposed = x.t()
        backend.ran.clear()
        clone, dense = x.clone(), transposed.contiguous()
        assert backend.ran == []
        clone[0] = 7
        x[1] = -1
    assert (x.tolist(), clone.tolist()) == ([[0, 1, 2], [-1, -1, -1]], [[7, 7, 7], [3, 4, 5]])
    assert dense.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_clone_of_a_slice_lets_the_whole_go():
    x = minidl.arange(1000.0) + 1
    memory, part = weakref.ref(x._storage.buffer), x[:2].clone()
    del x
    gc.collect()
    assert memory() is None
    assert part.tolist() == [1, 2]


def test_copy_keeps_source_and_target_apart(backend):
    source, target = minidl.arange(3.0) + 0, minidl.zeros(3)
    target.copy_(source)
    source[0] = 5
    target[1] = 6
    assert (source.tolist(), target.tolist()) == ([5, 1, 2], [0, 6, 2])


def test_repeated_lazy_copies_leave_no_trail():
    source, target = minidl.arange(3.0) + 0, minidl.zeros(3)
    for _ in range(1000):
        target.copy_(source)
        source.clone()
    assert len(source._storage.sharers) <= 65


def test_overlapping_write_reads_before_it_writes(backend):
    x = minidl.arange(4.0).reshape(2, 2) + 0
    x.copy_(x.t())
    assert x.tolist() == [[0, 2], [1, 3]]


def test_expanded_tensor_refuses_a_write_but_one_row_of_it_takes_one(backend):
    x = minidl.zeros(3)
    with pytest.raises(RuntimeError, match="single memory location"):
        x.expand(2, 3).add_(1)
    x.expand(2, 3)[1].add_(1)
    assert x.tolist() == [1, 1, 1]


def test_detach_shares_the_version_counter_and_data_does_not(backend):
    x = minidl.ones(2, requires_grad=True)
    y = (x * x).sum()
    x.data.mul_(3)
    y.backward(retain_graph=True)
    assert x.grad.tolist() == [6, 6]
    x.detach().zero_()
    assert x.tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_changing_a_saved_result_raises_but_an_in_place_operation_may_need_its_old_value(backend):
    x, w = minidl.tensor([1.0, 2.0], requires_grad=True), minidl.tensor([3.0, 5.0], requires_grad=True)
    y = x.exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    z = x * 2
    z.mul_(w).mul_(z).sum().backward()
    assert (x.grad.tolist(), w.grad.tolist()) == ([72, 400], [24, 160])


def test_a_leaf_that_requires_grad_is_written_under_no_grad_only(backend):
    w = minidl.full((2, 2), 3.0, requires_grad=True)
    for target in (w, w[0]):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            target.zero_()
    with minidl.no_grad():
        w.view(-1).clamp_(max=1)
    assert w.tolist() == [[1, 1], [1, 1]] and w.is_leaf


def test_a_result_made_under_no_grad_can_take_a_history(backend):
    w = minidl.ones(2, requires_grad=True)
    with minidl.no_grad():
        total, row = minidl.ones(2, 3).sum(1), (w * 1)[None][0]
    total += w * 2
    total.sum().backward()
    assert w.grad.tolist() == [2, 2] and not row.requires_grad
    computed = w * 1
    with minidl.no_grad():
        part = computed[:1]
    with pytest.raises(RuntimeError, match="made under no_grad"):
        part.zero_()


def test_assigning_data_swaps_memory_and_leaves_the_old_alias(backend):
    w = minidl.ones(2, requires_grad=True)
    old, new = w.data, minidl.zeros(3, dtype=minidl.float64)
    w.data = new
    new += 4
    assert (old.tolist(), w.tolist(), w.dtype, w.requires_grad) == ([1, 1], [4, 4, 4], minidl.float64, True)


def test_views_follow_a_base_that_changed_shape_in_place(backend):
    def run(library):
        x = library.arange(6.0).requires_grad_()
        y = x * 1
        part = y[2:4]
        y.unsqueeze_(0)
        y.mul_(3)
        (part * part).sum().backward()
        return y.shape, part.tolist(), x.grad.tolist()

    assert run(minidl) == run(torch)


def test_gradients_of_two_leaves_never_share_memory(backend):
    a, b = minidl.ones(2, requires_grad=True), minidl.ones(2, requires_grad=True)
    (a + b).sum().backward()
    a.grad[0] = 5
    assert (a.grad.tolist(), b.grad.tolist()) == ([5, 1], [1, 1])


def test_a_chain_of_views_far_deeper_than_the_stack_works():
    base = view = minidl.zeros(5001)
    for _ in range(5000):
        view = view[1:]
    view += 1
    assert base.sum().item() == base[-1].item() == 1 and type(base._storage) is Storage
