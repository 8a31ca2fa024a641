import gzip
import hashlib
import io
import pickle
import struct
import subprocess
import sys
import tarfile
import tracemalloc
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import minidl
from minidl.utils.data import DataLoader
from minidl.vision import transforms
from minidl.vision.datasets import CIFAR10, CIFAR100, MNIST, DataError, FakeData, FashionMNIST, ImageFolder
from minidl.vision.datasets.idx import read_idx
from minidl.vision.datasets.pickled import read_pickled
from tests.vision.files import idx, serving, write_mnist
from tests.vision.oracle import torchvision

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
ROWS = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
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
def server(tmp_path, monkeypatch):
    with serving(tmp_path / "site", monkeypatch) as address:
        yield address


def assert_same_samples(ours, theirs):
    assert len(ours) == len(theirs) > 0 and ours.class_to_idx == theirs.class_to_idx
    for at in range(len(ours)):
        (image, target), (their_image, their_target) = ours[at], theirs[at]
        assert (image.mode, image.size, image.tobytes()) == (their_image.mode, their_image.size, their_image.tobytes())
        assert target == their_target and type(target) is int


@pytest.mark.parametrize("content, message", BAD.values(), ids=BAD)
def test_a_bad_idx_file_is_refused_with_its_cause_in_little_memory(content, message):
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=message):
            read_idx(io.BytesIO(content))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@settings(max_examples=300)
@given(
    st.sampled_from(
        [(read_idx, GOOD), (read_idx, gzip.compress(GOOD, mtime=0))]
        + [(lambda file: read_pickled(file.read()), pickle.dumps({"a": PIXELS, "b": [1]}, level)) for level in (2, 5)]
    ),
    st.integers(0, 200),
    st.integers(0, 4),
    st.binary(max_size=4),
)
def test_a_damaged_file_raises_nothing_but_a_data_error(case, start, length, patch):
    read, content = case
    start %= len(content)
    with suppress(DataError):
        read(io.BytesIO(content[:start] + patch + content[start + length :]))


@pytest.mark.parametrize("kind", [MNIST, FashionMNIST])
@pytest.mark.parametrize("train", [True, False])
def test_mnist_is_read_as_torchvision_reads_it(kind, train, tmp_path):
    write_mnist(tmp_path / kind.__name__ / "raw", PIXELS)
    ours, theirs = kind(tmp_path, train), getattr(torchvision.datasets, kind.__name__)(tmp_path, train)
    assert_same_samples(ours, theirs)
    assert (ours.data.dtype, ours.targets.dtype) == (minidl.uint8, minidl.int64)
    assert list(kind.resources) == theirs.resources


def test_a_download_passes_bad_mirrors_and_keeps_only_whole_files(server, tmp_path):
    good = write_mnist(tmp_path / "site" / "good", PIXELS, gzip.compress, ".gz")
    write_mnist(tmp_path / "site" / "short", PIXELS, lambda content: gzip.compress(content)[:20], ".gz")

    class Local(MNIST):
        mirrors = (f"{server}/absent/", f"{server}/short/")
        resources = tuple((name, hashlib.md5((good / name).read_bytes()).hexdigest()) for name, _ in MNIST.resources)

    with pytest.raises(DataError, match="download=True"):
        Local(tmp_path)
    with pytest.raises(DataError, match=r"HTTP Error 404.*\n.*its 20 bytes have the MD5"):
        Local(tmp_path, download=True)
    assert not list((tmp_path / "Local" / "raw").iterdir())
    Local.mirrors += (f"{server}/good/",)
    assert Local(tmp_path, download=True).data.tolist() == PIXELS.tolist()
    Local.mirrors = ()
    assert len(Local(tmp_path, train=False, download=True)) == 2


def as_python_2(batch):
    """The real files hold bytes as Python 2's strings, which have opcodes of their own."""

    class Pickler(pickle._Pickler):
        def save_string(self, value):
            self.write(
                pickle.BINSTRING + struct.pack("<i", len(value)) + (value.encode() if type(value) is str else value)
            )

        dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}

    Pickler(file := io.BytesIO(), 2).dump(batch)
    return file.getvalue()


def write_cifar(root, kind, dump=as_python_2):
    (folder := root / kind.base_folder).mkdir(parents=True)
    for at, name in enumerate([*kind._train_files, kind._test_file]):
        rows = np.asfortranarray(ROWS + at) if at % 2 else ROWS + at
        (folder / name).write_bytes(dump({"data": rows, kind._labels_key: [at, 9], "filenames": ["a", "b"]}))
    (folder / kind._names_file).write_bytes(dump({kind._names_key: [f"class {at}" for at in range(kind._class_count)]}))
    return folder


@pytest.mark.parametrize("kind", [CIFAR10, CIFAR100])
@pytest.mark.parametrize("dump", [as_python_2, *(partial(pickle.dumps, protocol=level) for level in (2, 4, 5))])
def test_cifar_is_read_as_torchvision_reads_it(kind, dump, tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *arguments: True)
    write_cifar(tmp_path, kind, dump)
    for train in (True, False):
        theirs = getattr(torchvision.datasets, kind.__name__)(tmp_path, train)
        assert_same_samples(kind(tmp_path, train), theirs)
    assert (kind.url, kind.tgz_md5) == (theirs.url, theirs.tgz_md5)


@pytest.mark.parametrize(
    ("kind", "name", "labels"), [(CIFAR10, "test_batch", [[3], [9]]), (CIFAR100, "test", [[1, 3], [2, 9]])]
)
def test_cifars_binary_version_is_read_too(kind, name, labels, tmp_path):
    content = np.hstack([np.uint8(labels), ROWS]).tobytes()
    (tmp_path / f"{name}.bin").write_bytes(content)
    data = kind(tmp_path, train=False)
    assert data.targets == [3, 9] and np.array_equal(data.data.transpose(0, 3, 1, 2).reshape(2, -1), ROWS)
    (tmp_path / kind._binary_names_file).write_text("")
    with pytest.raises(DataError, match="must list the names"):
        kind(tmp_path, train=False)
    (tmp_path / f"{name}.bin").write_bytes(content[:-1])
    with pytest.raises(DataError, match=rf"{name}\.bin: .* not whole records"):
        kind(tmp_path, train=False)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Call:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "ran",)

    (write_cifar(tmp_path, CIFAR100) / "train").write_bytes(pickle.dumps({"data": Call()}))
    with pytest.raises(DataError, match="it asks for pathlib"):
        CIFAR100(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_cifars_archive_is_downloaded_and_only_its_known_files_are_unpacked(server, tmp_path):
    folder = write_cifar(tmp_path / "site", CIFAR100)
    with tarfile.open(tmp_path / "site" / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
        archive.add(folder / "meta", "../stray")

    class Local(CIFAR100):
        url = f"{server}/cifar.tar.gz"
        tgz_md5 = hashlib.md5((tmp_path / "site" / "cifar.tar.gz").read_bytes()).hexdigest()

    assert_same_samples(Local(tmp_path / "data", download=True), CIFAR100(tmp_path / "site"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "site"]


def test_a_folder_of_odd_photos_is_read_as_torchvision_reads_it(tmp_path):
    photo = Image.fromarray(ROWS[0].reshape(32, 32, 3))
    files = {"b/grey.JPG": "L", "b/print.Jpeg": "CMYK", "b/z/clear.png": "RGBA", "a é/map.PNG": "P", "a é/1.tiff": "F"}
    for name, mode in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        photo.convert(mode).save(tmp_path / name)
    Image.fromarray(np.arange(0, 600, 6, np.uint16).reshape(10, 10)).save(tmp_path / "b" / "deep.png")
    for stray in ("notes.txt", "b/Thumbs.db"):
        (tmp_path / stray).write_text("no image")
    ours, theirs = ImageFolder(tmp_path), torchvision.datasets.ImageFolder(tmp_path)
    assert ours.imgs == theirs.imgs and ours.targets == [0, 0, 1, 1, 1, 1]
    assert_same_samples(ours, theirs)


def test_an_empty_class_and_a_cut_photo_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="one subfolder for each class"):
        ImageFolder(tmp_path)
    (tmp_path / "cats").mkdir()
    with pytest.raises(FileNotFoundError, match=r"cats has no file that ends with \.jpg"):
        ImageFolder(tmp_path)
    Image.fromarray(ROWS).save(path := tmp_path / "cats" / "cut.png")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(OSError, match=r"cut\.png"):
        ImageFolder(tmp_path)[0]


def test_workers_load_what_the_main_process_does(backend):
    data = FakeData(4, (3, 5, 6), transform=transforms.ToTensor(), target_transform=float)
    alone, shared = (
        [[part.tolist() for part in batch] for batch in DataLoader(data, 2, num_workers=n)] for n in (0, 1)
    )
    assert alone == shared and alone[0] != alone[1] and np.shape(alone[0][0]) == (2, 3, 5, 6)


def test_models_need_no_extra_and_what_does_names_its_command():
    script = (
        "import sys, minidl; sys.modules['PIL'] = None; print(minidl.vision.models.resnet18); minidl.vision.datasets"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert "resnet18" in ended.stdout and 'pip install "minidl[vision]"' in ended.stderr.splitlines()[-1]
