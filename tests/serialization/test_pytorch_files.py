"""What torch.save writes comes back as torch.load gives it."""

import io
import subprocess
import sys
import tracemalloc
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl
from minidl.core import dtypes
from minidl.serialization import CheckpointError
from tests.serialization.pytorch_files import load, rezipped, saved

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def assert_same(ours, theirs):
    assert (ours.dtype.name, ours.shape) == (str(theirs.dtype).removeprefix("torch."), tuple(theirs.shape))
    assert (ours.stride(), ours.requires_grad) == (theirs.stride(), theirs.requires_grad)
    assert ours.tolist() == theirs.tolist()


@both_formats
@pytest.mark.parametrize("name", [dtype.name for dtype in dtypes.ALL])
def test_every_dtype_keeps_its_values_and_strides(name, zipped, backend):
    data = (torch.arange(120.0).view(2, 3, 4, 5) % 7 * 1.5).to(getattr(torch, name))
    tensors = [data.contiguous(memory_format=torch.channels_last), data[0, 1, 2, 3].clone(), data[:0].clone(), data]
    for ours, theirs in zip(load(saved(tensors, zipped), map_location=backend), tensors, strict=True):
        assert_same(ours, theirs)


@both_formats
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_come_back_as_they_were(zipped, protocol):
    values = [
        *(None, True, -(2**70), 1.5, float("inf"), "é\n", b"", b"\xff\0", bytearray(b"ab"), 1 + 2j, (), (1, [2], 3, 4)),
        *({1, (2, "x")}, frozenset([3]), {(1, 2): {}}, OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])),
        *(defaultdict(int), Namespace(lr=0.1, data=Path("a/b"))),
    ]  # fmt: skip
    loaded = load(saved(values, zipped, pickle_protocol=protocol))
    assert loaded == values and list(map(type, loaded)) == list(map(type, values))
    others = [torch.Size([2, 3]), torch.float16, torch.device("cuda:1"), torch.device("mps"), torch.__version__]
    assert load(saved([*others, np.float32(0.5), np.int64(3), np.True_], zipped, pickle_protocol=protocol)) == [
        *((2, 3), minidl.float16, minidl.device("cuda:1"), "mps", str(torch.__version__), 0.5, 3, True)
    ]
    arrays = [np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i2"), np.array(["cat", "é"]), np.zeros((0, 2), "f2")]
    for ours, theirs in zip(load(saved(arrays, zipped, pickle_protocol=protocol)), arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.flags.writeable


@both_formats
def test_parameters_ties_attributes_and_versions_are_kept(zipped):
    layer, marked = torch.nn.BatchNorm1d(2), torch.ones(2, requires_grad=True)
    layer.weight.tag = marked.tag = "no decay"
    vars(marked)["_storage"] = "not ours"
    loaded = load(saved([layer.weight, layer.weight, layer.bias, marked, layer.state_dict()], zipped))
    assert loaded[0] is loaded[1] and [type(each) for each in loaded[1:4]] == [minidl.nn.Parameter] * 2 + [
        minidl.Tensor
    ]
    assert (loaded[0].tag, loaded[3].tag, loaded[4]._metadata) == ("no decay", "no decay", {"": {"version": 2}})
    (loaded[0] * loaded[3]).sum().backward()
    assert loaded[0].grad.tolist() == loaded[3].grad.tolist() == [1, 1] and not loaded[4]["weight"].requires_grad


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    strides = [draw(st.sampled_from([0, 1, 2, 3, 4, 6, 12])) for _ in shape]
    reach = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return (shape, strides, draw(st.integers(0, 47 - reach))) if reach < 48 else ((), (), 5)


@settings(max_examples=2 * settings().max_examples)
@given(st.permutations(range(3)), st.lists(layouts(), min_size=1, max_size=3), st.booleans())
def test_views_of_one_storage_share_their_memory(order, drawn, whole_first):
    whole = torch.arange(48.0).view(4, 3, 4).permute(order)
    theirs = [whole.as_strided(*layout) for layout in drawn]
    theirs.insert(0 if whole_first else len(theirs), whole)
    ours = load(saved(theirs))
    for written in range(len(theirs)):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
            assert one.reshape(-1)[1:].tolist() == other.reshape(-1)[1:].tolist()
        if len(set(theirs[written].flatten().tolist())) == theirs[written].numel():
            ours[written] += 100 * 2**written
            theirs[written] += 100 * 2**written
    assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]


def test_views_share_their_memory_on_the_card(kernel_backend):
    whole = torch.arange(120.0).view(2, 3, 4, 5)
    theirs = [whole, whole[1, :, ::2].mT, whole.flatten()[7:50]]
    ours = load(saved(theirs), map_location=kernel_backend)
    for tensors in (ours, theirs):
        tensors[1] *= 2
        tensors[2] += 1
    assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]


@both_formats
def test_a_file_from_a_gpu_follows_map_location(zipped, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        data = torch.arange(4.0)
        content, seen = saved([data, data[2:]], zipped), []
    for target in [
        "cpu",
        minidl.device("cpu"),
        {"cuda:3": "cpu", "cuda:0": "cuda"},
        lambda x, at: seen.append(at) or x,
    ]:
        whole, part = load(content, map_location=target)
        part += 1
        assert whole.is_cpu and whole.tolist() == [0, 1, 3, 4]
    assert seen == ["cuda:3"]
    if minidl.cuda.is_available():
        assert load(content)[1].is_cuda
    else:
        with pytest.raises(CheckpointError, match=r"'cuda:3'.*map_location='cpu'"):
            load(content)


def test_an_archive_may_be_compressed_big_endian_or_without_checksums():
    data = torch.tensor([1.5, -2.0], dtype=torch.bfloat16)
    assert_same(load(rezipped(saved(data), method=zipfile.ZIP_DEFLATED)), data)
    swapped = data.view(torch.int16).numpy().byteswap().tobytes()
    assert_same(load(rezipped(saved(data), {"byteorder": b"big", "data/0": swapped})), data)
    torch.serialization.set_crc32_options(False)
    try:
        assert_same(load(saved(data)), data)
    finally:
        torch.serialization.set_crc32_options(True)


def test_python_2_strings_are_text():
    pickled = b"\x80\x02ccollections\nOrderedDict\n]](U\x02\xc3\xa9K\x01ea\x85R."
    assert load(rezipped(saved(0), {"data.pkl": pickled})) == OrderedDict({"é": 1})


@both_formats
def test_a_load_needs_the_memory_of_its_storages(zipped, tmp_path):
    data = torch.ones(2**22)
    (tmp_path / "é.pth").write_bytes(saved([data, data.unfold(0, 2**20, 1), data.expand(2**30, -1), data[1:]], zipped))
    tracemalloc.start()
    try:
        loaded = minidl.load(tmp_path / "é.pth")
        assert tracemalloc.get_traced_memory()[1] < 1.25 * data.nbytes
    finally:
        tracemalloc.stop()
    assert loaded[2][-1, -1].item() == 1


def test_loading_imports_no_pytorch(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "é.pth")
    program = "import sys, minidl; print(minidl.load(sys.argv[1])['w'].tolist(), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "é.pth"]) == b"[1.0, 1.0] False\n"


RUNS = {
    "SGD": (dict(momentum=0.9, weight_decay=0.01), "MultiStepLR", dict(milestones=[2, 5])),
    "Adam": (dict(amsgrad=True), "OneCycleLR", dict(max_lr=0.1, total_steps=10)),
    "AdamW": ({}, "CosineAnnealingLR", dict(T_max=10)),
    "RMSprop": (dict(momentum=0.5, centered=True), "CyclicLR", dict(base_lr=0.01, max_lr=0.1, step_size_up=2)),
    "Adagrad": (dict(lr_decay=0.1), "LambdaLR", dict(lr_lambda=lambda epoch: np.cos(epoch / 10))),
    "Adadelta": ({}, "StepLR", dict(step_size=2)),
}


def start(library, name):
    nn, (options, schedule, arguments) = library.nn, RUNS[name]
    model = nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 1)).double()
    optimizer = getattr(library.optim, name)(model.parameters(), lr=0.05, **options)
    return [model, optimizer, getattr(library.optim.lr_scheduler, schedule)(optimizer, **arguments)]


def train(library, model, optimizer, schedule):
    for batch in np.random.default_rng(0).normal(size=(3, 4, 2, 3, 3)):
        optimizer.zero_grad()
        (model(library.tensor(batch)) - 1).square().mean().backward()
        optimizer.step()
        schedule.step()
    return model.state_dict()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_pytorch_saved_goes_on_with_its_numbers(name):
    torch.manual_seed(0)
    theirs, ours = start(torch, name), start(minidl, name)
    train(torch, *theirs)
    for part, state in zip(ours, load(saved([part.state_dict() for part in theirs])), strict=True):
        part.load_state_dict(state)
    expected = train(torch, *theirs)
    for key, value in train(minidl, *ours).items():
        np.testing.assert_allclose(value.numpy(), expected[key].numpy(), rtol=1e-10, atol=1e-12)


def test_a_loss_scale_goes_on_from_pytorchs():
    theirs, ours = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=7), minidl.amp.GradScaler("cpu")
    ours.load_state_dict(load(saved(theirs.state_dict())))
    assert ours.state_dict() == theirs.state_dict()


def test_adamw_stays_decoupled_when_it_takes_adams_state():
    def after_loading(library, read):
        optimizer = library.optim.AdamW([library.ones(1, requires_grad=True)])
        optimizer.load_state_dict(read(io.BytesIO(saved(torch.optim.Adam([torch.ones(1)]).state_dict()))))
        return optimizer.param_groups[0]["decoupled_weight_decay"]

    assert after_loading(minidl, minidl.load) is after_loading(torch, torch.load) is True
