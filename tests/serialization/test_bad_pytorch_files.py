import contextlib
import io
import pickle
import pickletools
import tarfile
import tracemalloc
import warnings
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl
from minidl.serialization import CheckpointError
from minidl.serialization.pytorch import pickles
from minidl.serialization.pytorch.allowed import ALLOWED
from tests.serialization.pytorch_files import entry, load, rezipped, saved

DATA = torch.arange(6.0)
VALUE = {
    "state": OrderedDict(w=torch.nn.Parameter(DATA.view(2, 3)), part=DATA[1::2]),
    (1, 2.0): [Counter([2]), {3}, b"\xff", Namespace(to=Path("a")), torch.device("cpu"), np.float32(1), np.ones(2)],
}
ZIP, LEGACY = saved(VALUE), saved(VALUE, zipped=False)
EXAMPLES = 8 * settings().max_examples


def with_pickle(body, **options):
    return rezipped(ZIP, {"data.pkl": b"\x80\x02" + body + b"."}, **options)


def opcodes(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def call(name, *arguments):
    return b"c%s\n%s\n(%stR" % (*name.encode().rsplit(b".", 1), b"".join(arguments))


def storage(size=6, kind=b"Float", key="0"):
    return b"(%sctorch\n%sStorage\n%s%s%stQ" % (opcodes("storage"), kind, opcodes(key), opcodes("cpu"), opcodes(size))


def tensor(offset=0, shape=(6,), strides=(1,), tracked=False, **options):
    parts = map(opcodes, (offset, shape, strides, tracked, None))
    return call("torch._utils._rebuild_tensor_v2", storage(**options), *parts)


def scripted():
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), DATA), stream)
    return stream.getvalue()


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def claiming(size):
    """The archive's directory gives its first entry that size."""
    at = ZIP.index(b"PK\x01\x02") + 20
    return ZIP[:at] + size.to_bytes(4, "little") * 2 + ZIP[at + 8 :]


DOUBLING = b")q\0" + b"h\0\x86q\0" * 60  # a tuple of 2**60 leaves
BAD = {
    "module": (lambda: saved(torch.nn.Linear(1, 1)), r"whole pickled module.*Linear.*state_dict"),
    "legacy_module": (lambda: saved({"model": torch.nn.ReLU()}, False), "whole pickled module"),
    "optimizer": (lambda: saved(torch.optim.SGD([DATA])), "whole pickled optimizer"),
    "torchscript": (scripted, "TorchScript"),
    "sparse": (lambda: saved(DATA.to_sparse()), "sparse tensor"),
    "complex": (lambda: saved(DATA * 1j), "complex tensor"),
    "meta": (lambda: saved(DATA.to("meta")), "meta device"),
    "uint16": (lambda: saved(DATA.to(torch.uint16)), r"lacks \(torch.uint16\)"),
    "objects": (lambda: saved(np.array([None])), "type 'O8'"),
    "npz": (lambda: written(lambda file: np.savez(file, w=1)), "not one from torch.save.*w.npy"),
    "tar": (lambda: tarfile.TarInfo("storages").tobuf(), "tar archive"),
    "plain_pickle": (lambda: pickle.dumps({"w": 1}), "plain pickle"),
    "changed_data": (lambda: ZIP.replace(DATA.numpy().tobytes(), bytes(24)), "damaged.*CRC"),
    "missing_storage": (lambda: rezipped(ZIP, {"data/0": None}), "lacks 'data/0'"),
    "huge_entry": (lambda: claiming(2**31), "entries claim"),
    "bomb": (lambda: rezipped(ZIP, {"data/0": bytes(2**26)}, zipfile.ZIP_DEFLATED), "would unpack to"),
    "pickle_bomb": (lambda: with_pickle(b"]" * 2**19, method=zipfile.ZIP_DEFLATED), "would unpack to"),
    "bzip2": (lambda: rezipped(ZIP, method=zipfile.ZIP_BZIP2), "another method"),
    "huge_storage": (lambda: with_pickle(tensor(size=2**40)), "should have 4,398,046,511,104 bytes"),
    "huge_legacy_storage": (lambda: LEGACY.replace(b"K\x06N", b"J\xff\xff\xff\x7fN"), "cut short"),
    "huge_string": (lambda: b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"), "cut short"),
    "huge_bytearray": (lambda: with_pickle(call("builtins.bytearray", opcodes(2**40))), "malformed"),
    "huge_array": (lambda: with_pickle(call("numpy.ndarray", opcodes((2**40,)))), "malformed"),
    "outside_storage": (lambda: with_pickle(tensor(offset=1)), "leaves its storage"),
    "backwards": (lambda: with_pickle(tensor(offset=5, strides=(-1,))), "no valid sizes"),
    "too_many_axes": (lambda: with_pickle(tensor(0, (1,) * 17, (1,) * 17)), "16 axes"),
    "two_types": (lambda: with_pickle(tensor() + tensor(kind=b"Int") + b"\x86"), "two types"),
    "integer_with_gradient": (lambda: with_pickle(tensor(kind=b"Int", tracked=True)), "requires_grad"),
    "bare_storage": (lambda: with_pickle(storage()), "bare storage"),
    "deep_list": (lambda: with_pickle(b"]" * 9000 + b"a" * 8999), "more than 64 deep"),
    "deep_key": (lambda: with_pickle(b"})" + b"\x85" * 30_000 + b"Ns"), "more than 64 deep"),
    "deep_by_sharing": (lambda: with_pickle(b"()q\0" + b"h\0\x85q\0" * 99 + b"t"), "more than 64 deep"),
    "cycle": (lambda: with_pickle(b"]q\0h\0a"), "contains itself"),
    "doubling_key": (lambda: with_pickle(b"}" + DOUBLING + b"Ns"), "far larger than the file"),
    "repeated_copies": (
        lambda: with_pickle(b"(" + opcodes("x" * 9999) + b"q\0" + call("_codecs.encode", b"h\0U\6latin1") * 999 + b"t"),
        "far larger than the file",
    ),
    "colliding_keys": (lambda: saved({n * (2**61 - 1) for n in range(99)}), "same hash"),
    "state_of_a_function": (lambda: with_pickle(b"ccollections\nOrderedDict\n}b"), "no new object"),
}


@pytest.mark.parametrize("make, message", BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_its_cause_in_little_memory(make, message):
    content = make()
    with pytest.raises(CheckpointError):
        load(content)  # an import may grow Python's table of interned strings by megabytes
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=message):
            load(content)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_the_parts_of_the_bad_files_make_good_ones():
    assert load(with_pickle(tensor(1, (2,), (3,)))).tolist() == [1, 4]
    assert load(with_pickle(b"K\x07r\xff\xff\xff\x7f")) == 7  # pickle itself would allocate a memo of that length
    doubled = load(with_pickle(DOUBLING))
    assert doubled[0] is doubled[1]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("weights_only", [None, True, False])
def test_a_files_code_is_named_and_never_run(tmp_path, zipped, weights_only):
    class MakesFolder:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "made",)

    with pytest.raises(CheckpointError, match=r"mkdir.*never runs"):
        load(saved(MakesFolder(), zipped, pickle_protocol=4), weights_only=weights_only)
    assert not (tmp_path / "made").exists()


def test_the_count_of_instructions_is_limited(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_INSTRUCTIONS", 10)
    with pytest.raises(CheckpointError, match="more than 10 instructions"):
        load(ZIP)


@pytest.mark.parametrize("content", [ZIP, LEGACY], ids=["zip", "legacy"])
def test_a_file_that_is_cut_anywhere_says_so(content):
    for length in [*range(4, len(content), 7), len(content) - 1]:
        with pytest.raises(CheckpointError, match="cut short"):
            load(content[:length])


def use(value):
    if isinstance(value, minidl.Tensor) and value.numel() < 1000:
        assert np.shape(value.tolist()) == value.shape or 0 in value.shape
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        use(item)


def loads_or_is_refused(content):
    with contextlib.suppress(CheckpointError):
        use(load(content))


@st.composite
def damaged(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        start, patch = draw(st.sampled_from(range(len(content)))), draw(st.binary(max_size=4))
        content = content[:start] + patch + content[start + draw(st.sampled_from([len(patch), len(patch), 0, 1])) :]
    return content


@pytest.mark.filterwarnings("ignore:invalid escape")
@settings(max_examples=EXAMPLES)
@given(damaged(ZIP) | damaged(LEGACY) | damaged(entry(ZIP, "data.pkl")).map(lambda body: with_pickle(body[2:-1])))
def test_damaged_bytes_load_or_raise_a_checkpoint_error(content):
    loads_or_is_refused(content)


names = st.sampled_from(sorted(ALLOWED))
counts = st.sampled_from([0, 1, 2, 3, 6, -1, 2**59, 2**64, True, 1.0])
shapes = st.lists(counts, max_size=3).map(tuple)
leaves = st.one_of(
    (counts | shapes | st.sampled_from([None, "", "cpu", "latin1", "f4", "<", "\udc80", b"abcd"])).map(opcodes),
    st.sampled_from([np.dtype("f4"), np.ones(1), {"_view": 1}, []]).map(opcodes),
    names.map(lambda name: call(name)[:-3]),
    st.builds(tensor, counts, shapes, shapes, st.booleans(), size=st.just(6) | counts),
    st.sampled_from([storage(), tensor()]),
)


def combinations(inner):
    several = st.lists(inner, max_size=4).map(b"".join)
    calls = st.builds(call, names, several)
    return st.one_of(
        calls,
        several.map(lambda items: b"(%st" % items),
        st.tuples(calls | st.sampled_from([b"]", b"}", b"\x8f"]), several).map(lambda parts: b"%s(%su" % parts),
        st.tuples(calls | inner, inner).map(lambda parts: b"%s%sb" % parts),
    )


@settings(max_examples=EXAMPLES)
@given(st.recursive(leaves, combinations, max_leaves=8))
def test_any_use_of_the_allowed_globals_loads_or_raises_a_checkpoint_error(body):
    loads_or_is_refused(with_pickle(body))
