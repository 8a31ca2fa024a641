import gzip
import hashlib
import importlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.vision.files import serving, write_mnist

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


@pytest.fixture
def source(monkeypatch, tmp_path):
    """The data module, cut off from the network and from this machine's copies."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    module = importlib.import_module("fashion_data")
    monkeypatch.setattr(module.Folder, "mirrors", ())
    monkeypatch.setattr(module, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(module, "DEBIAN", tmp_path / "debian")
    return module


@pytest.fixture
def small(source, monkeypatch):
    """Lets four small files pass for the real ones."""
    monkeypatch.setattr(
        source, "CHECKSUM", source.checksum([PIXELS, np.arange(2), PIXELS[::-1].copy(), np.array([1, 0])])
    )
    return source


@pytest.fixture
def mirror(small, tmp_path, monkeypatch):
    site = write_mnist(tmp_path / "site", PIXELS, gzip.compress, ".gz")
    sums = [(name, hashlib.md5((site / name).read_bytes()).hexdigest()) for name, _ in small.Folder.resources]
    with serving(site, monkeypatch) as address:
        monkeypatch.setattr(small.Folder, "mirrors", [f"{address}/"])
        monkeypatch.setattr(small.Folder, "resources", sums)
        yield


@pytest.mark.parametrize(("suffix", "below"), [("", ""), (".gz", "FashionMNIST/raw")])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_are_read_gzipped_or_not_whatever_their_names(small, tmp_path, pack, suffix, below):
    write_mnist(tmp_path / "mes données" / below, PIXELS, pack, suffix)
    images = small.load_images(tmp_path / "mes données")
    assert np.array_equal(images.train_images, PIXELS)
    assert images.train_labels.dtype == np.int64


def test_places_are_tried_in_order_and_a_bad_copy_is_named(small, tmp_path, capsys):
    places = [write_mnist(place, PIXELS) for place in (tmp_path / "given", small.CACHE, small.DEBIAN)]
    for place in places:
        assert small.load_images(places[0]).name == f"Fashion-MNIST from {place}"
        write_mnist(place, PIXELS + 1)
    assert f"Skipping {small.CACHE}: its SHA-256" in capsys.readouterr().err


def test_a_download_is_kept_in_place_of_a_bad_copy(small, mirror):
    write_mnist(small.CACHE, PIXELS + 1, gzip.compress, ".gz")
    assert small.load_images().name == "Fashion-MNIST from a download"
    assert small.load_images().name == f"Fashion-MNIST from {small.CACHE}"


def test_a_download_is_used_even_if_it_cannot_be_kept(small, mirror):
    small.CACHE.write_text("a file where the folder should be")
    assert np.array_equal(small.load_images().train_images, PIXELS)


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
