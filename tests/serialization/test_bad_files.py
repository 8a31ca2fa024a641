import gzip
import io
import json
import tracemalloc
import zlib
from collections import Counter

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import minidl
from minidl.serialization import CheckpointError, structure


def written(save, value):
    stream = io.BytesIO()
    save(value, stream)
    return stream.getvalue()


def raw(header, body=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def one_tensor(dtype, shape, size):
    return {"t": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}


def with_structure(text):
    return raw({"__metadata__": {"minidl": text}} | one_tensor("I32", [1], 4), bytes(4))


def with_root(root):
    return with_structure(json.dumps({"version": 1, "root": root}))


def entry(**changes):
    return {"tensor": {"name": "t", "kind": "tensor", "device": "cpu", "requires_grad": False} | changes}


def load(content, **options):
    return minidl.load(io.BytesIO(content), **options)


GOOD = written(minidl.save, {"w": minidl.ones(2, 3, device="cpu"), 1: (Counter([2]), float("inf"), b"x")})
BAD = {
    "empty": (b"", "it is empty"),
    "web_page": (b"\n<!DOCTYPE html><title>404</title>", "web page"),
    "gzipped": (gzip.compress(GOOD), "gzipped"),
    "lfs_pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "cut_in_header": (GOOD[:40], "cut short"),
    "cut_in_data": (GOOD[:-1], "cut short"),
    "trailing_bytes": (GOOD + b"\n", "damaged"),
    "huge_header": ((2**62).to_bytes(8, "little") + b"{}", "the limit is"),
    "huge_tensor": (raw(one_tensor("U8", [2**40], 2**40)), "damaged"),
    "huge_empty_tensor": (raw(one_tensor("F32", [0, 2**63], 0)), "impossible size"),
    "too_many_axes": (raw(one_tensor("U8", [1] * 100, 1), b"\0"), "16 axes"),
    "unknown_dtype": (raw(one_tensor("F8_E4M3", [1], 1), b"\0"), "dtype F8_E4M3"),
    "newer_version": (with_structure('{"version": 3}'), "format version 3.*upgrade"),
    "no_version": (with_structure("[]"), "format version"),
    "deep_json": (with_structure("[" * 100_000), "nested too deeply"),
    "deep_structure": (with_structure('{"version": 1, "root": ' + "[" * 99 + "]" * 99 + "}"), "more than 64 deep"),
    "unknown_tag": (with_root({"eval": "1"}), "unknown kind of value, 'eval'"),
    "stray_module": (with_root({"Module": 0}), "malformed module"),
    "bare_module": (with_root({"Module": ["minidl.nn.ReLU", {"dict": []}]}), "malformed _parameters"),
    "no_module_class": (with_root({"Module": ["minidl.nn.Parameter", {"dict": []}]}), "module of the class"),
    "list_as_key": (with_root({"dict": [[[], 1]]}), "malformed dict"),
    "short_entry": (with_root({"dict": [[1]]}), "a key and a value"),
    "stray_metadata": (with_structure('{"version": 1, "root": 0, "state_metadata": [[0, 0]]}'), "doesn't hold"),
    "bad_byte_orders": (with_structure('{"version": 1, "root": 0, "big_endian": [[]]}'), "should be a str"),
    "missing_tensor": (with_root(entry(name="other")), "doesn't hold"),
    "integer_with_gradient": (with_root(entry(requires_grad=True)), "requires_grad"),
    "absent_device": (with_root(entry(device="abacus")), "map_location='cpu'"),
}


@pytest.mark.parametrize("content, message", BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_its_cause_in_little_memory(content, message):
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=message):
            load(content)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_map_location_rescues_a_file_from_an_absent_device():
    assert load(with_root(entry(device="abacus")), map_location="cpu").tolist() == [0]


def test_a_header_whose_length_looks_like_a_pickle_is_read():
    header = json.dumps(one_tensor("U8", [1], 1)).encode().ljust(0x0280)
    assert load(b"\x80\x02" + bytes(6) + header + b"\x07")["t"].tolist() == [7]


def test_any_nonzero_byte_is_true():
    assert load(raw(one_tensor("BOOL", [3], 3), b"\x00\x02\xff"))["t"].sum().item() == 2


def test_a_tensor_that_is_named_many_times_is_read_once():
    assert len({id(tensor) for tensor in load(with_root([entry()] * 100))}) == 1


def test_the_count_of_values_is_limited_both_ways(monkeypatch):
    content = written(minidl.save, list(range(10)))
    monkeypatch.setattr(structure, "MAX_VALUES", 10)
    with pytest.raises(CheckpointError, match="more than 10 values"):
        load(content)
    with pytest.raises(ValueError, match="at most 10 values"):
        written(minidl.save, list(range(10)))


def test_a_dict_at_the_limit_of_values_can_be_read(monkeypatch):
    monkeypatch.setattr(structure, "MAX_VALUES", 9)
    assert len(load(written(minidl.save, dict.fromkeys(range(4))))) == 4


def test_a_missing_file_is_a_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        minidl.load(tmp_path / "absent")


@settings(max_examples=300)
@given(
    st.integers(0, len(GOOD) - 1), st.integers(0, 3), st.binary(max_size=3) | st.sampled_from([b"9", b"[", b"-", b"e"])
)
def test_damaged_bytes_raise_a_checkpoint_error(start, length, patch):
    damaged = GOOD[:start] + patch + GOOD[start + length :]
    assume(damaged != GOOD)
    with pytest.raises(CheckpointError):
        load(damaged)


@pytest.mark.parametrize("change", [0x01, 0x20, 0x2A], ids=["neighbour", "letter case", "space to newline"])
def test_a_changed_byte_is_caught_at_every_place(change, tmp_path):
    path = tmp_path / "file"
    for at in range(len(GOOD)):
        path.write_bytes(GOOD[:at] + bytes([GOOD[at] ^ change]) + GOOD[at + 1 :])
        with pytest.raises(CheckpointError, match="damaged" if at > 8 else None):
            minidl.load(path)


def test_the_checksum_is_the_crc32_of_the_file_with_zeros_in_its_place():
    digits = json.loads(GOOD[8 : 8 + int.from_bytes(GOOD[:8], "little")])["__metadata__"]["minidl.crc32"]
    assert int(digits, 16) == zlib.crc32(GOOD.replace(digits.encode(), b"0" * 8))


words = st.sampled_from(["t", "cpu", "cuda:x", "parameter", "inf", "0g", "float32", "", "self", "\0"])
tags = st.sampled_from([*structure.SEQUENCES, *structure.MAPPINGS, *structure.TEXTS, "tensor", "ndarray", "Namespace"])
trees = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | words
    | st.builds(entry, name=words, kind=words, device=words)
    | st.just(entry()),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            tags, inner | st.lists(st.lists(inner, min_size=2, max_size=2), max_size=2), min_size=1, max_size=1
        )
    ),
    max_leaves=8,
)


@settings(max_examples=300)
@given(trees)
def test_any_structure_is_refused_or_gives_what_can_be_saved_again(root):
    try:
        value = load(with_root(root))
    except CheckpointError:
        return
    assert type(load(written(minidl.save, value))) is type(value)
