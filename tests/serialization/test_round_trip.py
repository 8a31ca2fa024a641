import io
import math
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl
from minidl import nn
from minidl.core import dtypes
from minidl.serialization.structure import MAX_DEPTH
from minidl.tensor import from_host
from minidl.testing import random_array

leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(codec=None)) | st.binary()
keys = st.integers() | st.text() | st.tuples(st.integers(), st.text())
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(keys, inner)
        | st.dictionaries(keys, inner).map(OrderedDict)
    ),
    max_leaves=12,
)


def round_trip(value, **options):
    stream = io.BytesIO()
    minidl.save(value, stream)
    stream.seek(0)
    return minidl.load(stream, **options)


@settings(max_examples=100)
@given(nested)
def test_plain_values_come_back_with_their_types(value):
    assert repr(round_trip(value)) == repr(value)


def test_what_training_scripts_hold_comes_back():
    value = {
        "milestones": Counter({30: 1, 60: 2}),
        "best": [math.inf, -math.inf, math.nan, -0.0, 2**100],
        "options": Namespace(lr=0.1, data=Path("a b/é")),
        "numpy": np.random.RandomState(0).get_state(),
        "kinds": (minidl.bfloat16, minidl.device("cuda:0"), minidl.Size([2, 3]), {1, 2}),
    }
    assert repr(round_trip(value)) == repr(value)
    assert round_trip([np.float32(0.5), np.int64(3)]) == [0.5, 3]


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_tensors_of_every_dtype_and_layout_come_back(backend, dtype):
    source = from_host(random_array((2, 3, 4), dtype))
    views = [
        source,
        source.permute(2, 0, 1),
        source[:, 1:, ::2],
        source[1, 2, 3],
        source[:0],
        source[:1].expand(5, 3, 4),
    ]
    for loaded, view in zip(round_trip(views), views, strict=True):
        assert (loaded.dtype, loaded.shape, loaded._backend, loaded.tolist()) == (
            dtype,
            view.shape,
            backend,
            view.tolist(),
        )
        loaded.zero_()


@pytest.mark.parametrize("dtype", [">f2", ">f4", ">f8", ">i2", ">i8", ">u4", "<f4", "u1", "?"])
def test_arrays_keep_their_values_and_byte_order(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    views = [array, array.T, array[:, ::-2], array[1, 2, ...], array[:0]]
    for loaded, view in zip(round_trip(views), views, strict=True):
        assert (loaded.dtype, loaded.shape, loaded.tolist()) == (view.dtype, view.shape, view.tolist())


def test_each_state_dict_keeps_its_modules_versions():
    states = [nn.Sequential(nn.BatchNorm1d(1)).state_dict(), OrderedDict(), nn.Linear(1, 1).state_dict()]
    states[0]["inner"] = OrderedDict(model=nn.ReLU().state_dict())
    first, plain, last = round_trip(states)
    assert first._metadata == {"": {"version": 1}, "0": {"version": 2}}
    assert last._metadata == first["inner"]["model"]._metadata == {"": {"version": 1}}
    assert not hasattr(plain, "_metadata") and not hasattr(first["inner"], "_metadata")


def test_a_channels_last_result_is_not_scrambled(backend):
    result = nn.Conv2d(2, 3, 2)(minidl.randn(2, 2, 4, 5))
    assert round_trip(result).tolist() == result.tolist()


def test_parameters_and_requires_grad_are_kept():
    frozen, plain = round_trip([nn.Parameter(minidl.ones(2), requires_grad=False), minidl.ones(2, requires_grad=True)])
    assert (type(frozen), frozen.requires_grad) == (nn.Parameter, False)
    assert (type(plain), plain.requires_grad) == (minidl.Tensor, True)


def test_tied_weights_stay_tied_and_copies_stay_apart(backend):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    loaded = round_trip({"model": model.state_dict(), "copy": model[0].weight.detach().clone()})
    loaded["model"]["0.weight"].fill_(7)
    assert loaded["model"]["1.weight"].tolist() == [[7] * 3] * 3
    assert loaded["copy"].tolist() == model[0].weight.tolist()


def test_keys_that_would_share_a_name_keep_their_own_tensors():
    names = ["a/b", "1", 1, "__metadata__", "\ud800", "", "1#3"]
    value = {"a": {"b": minidl.tensor(-1)}} | {name: minidl.tensor(at) for at, name in enumerate(names)}
    loaded = round_trip(value)
    assert [loaded["a"]["b"].item(), *(loaded[name].item() for name in names)] == list(range(-1, len(names)))


def test_pytorch_reads_our_flat_state_dicts_and_we_read_its_files(backend, tmp_path):
    def build(nn):
        model = nn.Sequential(nn.Conv2d(3, 3, 2), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 2))
        model[2].weight = model[0].weight
        return model.bfloat16()

    ours, theirs, again = build(nn), build(torch.nn), build(nn)
    minidl.save(ours.state_dict(), tmp_path / "ours")
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "ours"))
    safetensors.torch.save_file({key: value.clone() for key, value in theirs.state_dict().items()}, tmp_path / "theirs")
    loaded = minidl.load(tmp_path / "theirs")
    again.load_state_dict(loaded)
    assert loaded["0.weight"]._backend is backend
    for key, value in ours.state_dict().items():
        assert value.tolist() == theirs.state_dict()[key].tolist() == again.state_dict()[key].tolist()


@pytest.mark.parametrize("place", ["cpu", minidl.device("cpu"), {"cuda:0": "cpu"}, lambda tensor, _: tensor])
def test_map_location_chooses_the_device(backend, place):
    loaded = round_trip(minidl.arange(3), map_location=place)
    assert (loaded.device.type, loaded.tolist()) == ("cpu", [0, 1, 2])


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"key": inner}, lambda inner: (inner,)])
def test_nesting_up_to_the_limit_comes_back_and_more_is_refused(wrap):
    value = 0
    for _ in range(MAX_DEPTH):
        value = wrap(value)
    assert round_trip(value) == value
    with pytest.raises(ValueError, match="nested more than"):
        round_trip(wrap(value))


def test_what_cannot_be_saved_is_named_with_its_place():
    with pytest.raises(TypeError, match=r"obj\['parts'\]\[1\] is a SGD; save its state_dict"):
        round_trip({"parts": [0, minidl.optim.SGD([minidl.ones(1)])]})
    with pytest.raises(TypeError, match="an array of object"):
        round_trip(np.array([None]))
    loop = []
    loop += [loop, loop]
    with pytest.raises(ValueError, match="contains itself"):
        round_trip(loop)


def test_map_location_takes_devices_as_keys(backend):
    tensor = minidl.ones(2)
    assert round_trip(tensor, map_location={tensor.device: "cpu"}).is_cpu
