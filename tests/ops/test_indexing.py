import numpy as np
import pytest
from hypothesis import settings

import minidl
from tests.ops.drawing import Draw
from tests.ops.oracle import compare


def draw_slice(d):
    return slice(d.one_of(None, d.randint(-5, 5)), d.one_of(None, None, d.randint(-5, 5)), d.one_of(None, None, 2, 3))


def draw_key(d, shape, distinct):
    """With `distinct`, no cell is named twice, since PyTorch leaves the winner of such a write open."""
    items, axis, length = [], 0, d.randint(1, 2)
    while axis < len(shape) and d.random() < 0.9:
        size, kind = shape[axis], d.one_of("slice", "slice", "int", "none", "tensor", "list", "mask", "ellipsis")
        if kind == "none":
            items.append(d.one_of(None, None, True))
            continue
        if kind == "ellipsis" and not any(item is Ellipsis for item in items):
            items.append(...)
            return (*items, d.one_of(-1, draw_slice(d)))
        if kind == "mask":
            covered = shape[axis : axis + d.randint(1, 2)]
            items.append(d.tensor(("bool",), covered))
            axis += len(covered) - 1
        elif kind in ("tensor", "list") and size >= length:
            index = d.permutation(size, length) if distinct else d.index(d.one_of((length,), (2, 1), ()), size, True)
            items.append(index.tolist() if kind == "list" else index)
        else:
            items.append(d.randint(-size, size) if kind == "int" else draw_slice(d))
        axis += 1
    return tuple(items)


def drawn_keys(backend, distinct):
    modest = backend.device_type != "cpu"
    for number in range(settings().max_examples * (1 if modest else 16)):
        d = Draw(f"key {number}", modest, specials=False)
        x = d.tensor(("float32", "float32", "int64"), least_rank=1, least=1)
        yield d, x, draw_key(d, x.shape, distinct)


def read(library, x, key):
    return x[key]


def write(library, x, key, value):
    x[key] = value
    return x


def add_to(library, x, key):
    x[key] += 2
    return x


def test_reading_agrees_with_pytorch(backend):
    accepted = [compare(read, (x, key)) for _, x, key in drawn_keys(backend, distinct=False)]
    assert np.mean(accepted) > 0.5


def test_writing_agrees_with_pytorch(backend):
    written = 0
    for d, x, key in drawn_keys(backend, distinct=True):
        if compare(add_to, (x, key)):
            shape = minidl.tensor(x)[key].shape
            written += compare(write, (x, key, d.one_of(d.number(), d.like(x, d.narrower(shape)))))
    assert written > 10


GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "key",
    [
        2,
        (0, 0, 0, 0),
        slice(None, None, -1),
        slice(None, None, 0),
        1.0,
        "a",
        np.array([0.0]),
        np.array([True]),
        ([0, 1], [0, 1, 2]),
        [2],
        [-3],
        ([0], [3]),
        ([1], [-4]),
    ],
    ids=repr,
)
def test_a_bad_key_is_refused(backend, key):
    with pytest.raises((IndexError, ValueError, TypeError)):
        minidl.tensor(GRID)[key].tolist()


@pytest.mark.parametrize("key", [[], [[0, 1], [1, 2]], [slice(None), 1], False, (), range(2), np.int64(1)], ids=repr)
def test_unusual_keys_agree_with_pytorch(backend, key):
    assert compare(read, (GRID, key))


def test_a_host_index_addresses_a_tensor_on_any_backend(backend):
    assert minidl.arange(4)[minidl.tensor([3, 0], device="cpu")].tolist() == [3, 0]
    assert minidl.arange(4)[np.array([1, -1])].tolist() == [1, 3]


def test_a_repeated_index_keeps_the_last_value(backend):
    x = minidl.zeros(3)
    x[[1, 1]] = minidl.tensor([5.0, 7.0])
    assert x.tolist() == [0, 7, 0]


def test_a_value_that_does_not_fit_changes_nothing(backend):
    x = minidl.zeros(2, 3)
    for key in (0, [0], x == 0):
        with pytest.raises(RuntimeError, match="cannot become"):
            x[key] = minidl.ones(4)
    assert not x.any()


def test_tensor_indices_and_masked_writes_compile(backend):
    def step(x, rows):
        picked = x[rows, rows[0]].clone()
        picked[picked > 5] = -1
        return picked

    compiled, x = minidl.compile(step), minidl.tensor(GRID[0])
    for rows in ([0, 2], [1, -1], [2, 0]):
        assert compiled(x, minidl.tensor(rows)).tolist() == step(x, minidl.tensor(rows)).tolist()
