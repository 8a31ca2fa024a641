import gzip
import hashlib
import importlib
import io
import struct
import threading
import tracemalloc
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


def idx(shape, body):
    return bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape) + body


GOOD = idx(PIXELS.shape, PIXELS.tobytes())
BAD = {
    "empty": (b"", "not an IDX file"),
    "web_page": (b"\n<!DOCTYPE html><title>404</title>", "web page"),
    "gzipped_web_page": (gzip.compress(b"<html>"), "web page"),
    "floats": (b"\0\0\x0d" + GOOD[3:], "not an IDX file of bytes"),
    "cut_in_header": (GOOD[:9], "cut short"),
    "cut_in_body": (GOOD[:-1], "cut short"),
    "cut_in_gzip_trailer": (gzip.compress(GOOD)[:-3], "cut short"),
    "too_long": (GOOD + b"\0", "goes on past"),
    "gzip_bomb": (gzip.compress(GOOD + bytes(2**24)), "goes on past"),
    "huge_claim": (idx((2**32 - 1,) * 3, b""), "the limit is"),
    "huge_empty_claim": (idx((0, *(2**32 - 1,) * 3), b""), "the limit is"),
}


@pytest.fixture
def source(monkeypatch, tmp_path):
    """The data module, cut off from the network and from this machine's copies."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    module = importlib.import_module("fashion_data")
    monkeypatch.setattr(module, "MIRRORS", ())
    monkeypatch.setattr(module, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(module, "DEBIAN", tmp_path / "debian")
    return module


@pytest.fixture
def fill(source, monkeypatch):
    """Writes four small files that pass for the real ones."""
    monkeypatch.setattr(source, "CHECKSUMS", dict.fromkeys(source.CHECKSUMS, hashlib.sha256(GOOD).hexdigest()))

    def write(folder, content=GOOD, suffix=""):
        folder.mkdir(parents=True, exist_ok=True)
        for name in source.CHECKSUMS:
            (folder / f"{name}{suffix}").write_bytes(content)
        return folder

    return write


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


@pytest.mark.parametrize("content, message", BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_its_cause_in_little_memory(source, content, message):
    tracemalloc.start()
    try:
        with pytest.raises(source.DataError, match=message):
            source.read_idx(io.BytesIO(content))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@settings(max_examples=300)
@given(
    st.sampled_from([GOOD, gzip.compress(GOOD, mtime=0)]), st.integers(0, 60), st.integers(0, 4), st.binary(max_size=4)
)
def test_a_damaged_file_is_refused_or_read_right(source, content, start, length, patch):
    damaged = io.BytesIO(content[:start] + patch + content[start + length :])
    try:
        array = source.read_idx(damaged, hashlib.sha256(GOOD).hexdigest())
    except source.DataError:
        return
    assert np.array_equal(array, PIXELS)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_are_read_gzipped_or_not_whatever_their_names(source, fill, tmp_path, pack, suffix):
    images = source.load_images(fill(tmp_path / "mes données", pack(GOOD), suffix))
    assert np.array_equal(images.test_images, PIXELS)
    assert images.train_labels.dtype == np.int64


def test_places_are_tried_in_order_and_a_bad_copy_is_named(source, fill, tmp_path, capsys):
    places = [fill(place) for place in (tmp_path / "given", source.CACHE, source.DEBIAN)]
    for place in places:
        assert source.load_images(places[0]).name == f"Fashion-MNIST from {place}"
        fill(place, GOOD[:-1] + b"\xff")
    assert f"Skipping {source.CACHE / 'train-images-idx3-ubyte'}: its SHA-256" in capsys.readouterr().err


def test_a_download_passes_bad_mirrors_and_is_kept(source, fill, server, tmp_path, capsys):
    for mirror, content in {"page": b"<html>", "short": gzip.compress(GOOD)[:30], "good": gzip.compress(GOOD)}.items():
        fill(tmp_path / "site" / mirror, content, ".gz")
    source.MIRRORS = [f"{server}/{mirror}/" for mirror in ("absent", "page", "short", "good")]
    assert source.load_images().name == "Fashion-MNIST from a download"
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("HTTP Error 404", "web page", "cut short"))
    assert source.load_images().name == f"Fashion-MNIST from {source.CACHE}"


def test_a_download_is_used_even_if_it_cannot_be_kept(source, fill, server, tmp_path):
    fill(tmp_path / "site", gzip.compress(GOOD), ".gz")
    source.MIRRORS = [f"{server}/"]
    source.CACHE.write_text("a file where the folder should be")
    assert np.array_equal(source.load_images().train_images, PIXELS)


def test_debians_copy_has_the_right_checksums(source):
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    images = source.load_images(folder)
    assert (images.train_images.shape, images.test_images.shape) == ((60_000, 28, 28), (10_000, 28, 28))
    assert np.bincount(images.train_labels).tolist() == [6000] * 10


def test_with_no_data_the_example_says_so_and_learns_real_digits(source, backend, tmp_path, capsys):
    pytest.importorskip("sklearn")
    picture = tmp_path / "result.png"
    arguments = ["--backend", backend.name, "--epochs", "3", "--width", "8", "--output", str(picture)]
    importlib.import_module("fashion_mnist").main(arguments)
    printed = capsys.readouterr()
    assert "Fashion-MNIST was not found" in printed.err
    assert f"Backend: {backend.name}, dtype: " in printed.out
    assert "Data: scikit-learn's digits" in printed.out
    assert float(printed.out.split("Test accuracy: ")[1].split("%")[0]) > 90
    assert Image.open(picture).size == (1000, 650)
