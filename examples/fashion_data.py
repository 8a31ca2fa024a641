"""Finds Fashion-MNIST for the examples: in a given folder, the user's cache, Debian's package, or a download."""

import gzip
import hashlib
import http.client
import io
import math
import os
import struct
import sys
import urllib.request
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import platformdirs

# The SHA-256 of each file once it is decompressed.
CHECKSUMS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
CLASSES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
CACHE = platformdirs.user_cache_path("minidl") / "fashion-mnist"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
MIRRORS = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
)
MAX_BYTES = 64 << 20  # the largest file has 47 MB
MAX_AXES = 4
TIMEOUT_SECONDS = 15


class DataError(ValueError):
    """A file that isn't what its name says."""


class Images(NamedTuple):
    """Images are uint8 [N, 28, 28], and labels are int64 [N]."""

    name: str
    classes: tuple[str, ...]
    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray


def read_idx(file: BinaryIO, checksum: str | None = None) -> np.ndarray:
    """Reads an IDX array of bytes, gzipped or not, and checks the SHA-256 of the decompressed file if one is given."""
    gzipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    try:
        return _parse_idx(gzip.GzipFile(fileobj=file) if gzipped else file, checksum)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"its gzip stream is damaged or cut short ({error})") from None


def _parse_idx(stream: BinaryIO | gzip.GzipFile, checksum: str | None) -> np.ndarray:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not 1 <= magic[3] <= MAX_AXES:
        if (magic + stream.read(64)).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise DataError("it is a web page, probably from a failed download")
        raise DataError(f"it is not an IDX file of bytes with 1 to {MAX_AXES} axes: it starts with {magic!r}")
    sizes = stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise DataError("it is cut short inside its header")
    shape = struct.unpack(f">{magic[3]}I", sizes)
    if math.prod(filter(None, shape)) > MAX_BYTES:
        raise DataError(f"it claims shape {shape}, and the limit is {MAX_BYTES:,} bytes")
    count = math.prod(shape)
    body = stream.read(count + 1)
    if len(body) < count:
        raise DataError(f"it is cut short: shape {shape} needs {count:,} bytes, and it has {len(body):,}")
    if len(body) > count:
        raise DataError(f"it goes on past the {count:,} bytes of shape {shape}")
    if checksum and hashlib.sha256(magic + sizes + body).hexdigest() != checksum:
        raise DataError("its SHA-256 is not that of the Fashion-MNIST file")
    return np.frombuffer(body, np.uint8).reshape(shape).copy()


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _read_folder(folder: Path, name: str) -> np.ndarray | None:
    """Also knows torchvision's subfolder, and the dotted names that some unpackers give."""
    for parent in (folder, folder / "FashionMNIST" / "raw"):
        for path in (parent / name, parent / f"{name}.gz", parent / name.replace("-idx", ".idx")):
            try:
                if path.is_file():
                    with open(path, "rb") as file:
                        return read_idx(file, CHECKSUMS[name])
            except (DataError, OSError) as error:
                _say(f"Skipping {path}: {error}")
    return None


def _download(name: str) -> np.ndarray | None:
    for mirror in MIRRORS:
        url = f"{mirror}{name}.gz"
        _say(f"Downloading {url}")
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                content = response.read(MAX_BYTES)
            array = read_idx(io.BytesIO(content), CHECKSUMS[name])
        except (DataError, OSError, http.client.HTTPException) as error:
            _say(f"That failed: {error}")
        else:
            _keep(CACHE / f"{name}.gz", content)
            return array
    return None


def _keep(path: Path, content: bytes) -> None:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        _say(f"Could not keep it for next time: {error}")
        with suppress(OSError):
            partial.unlink()


def _find(name: str, folder: Path | None) -> tuple[np.ndarray, str] | None:
    for place in filter(None, (folder, CACHE, DEBIAN)):
        if (array := _read_folder(place, name)) is not None:
            return array, str(place)
        if place is folder:
            _say(f"There is no usable {name} in {folder}, so looking elsewhere")
    array = _download(name)
    return None if array is None else (array, "a download")


def _digits() -> Images:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        sys.exit("scikit-learn is missing too. Install it, or pass --data with a folder of Fashion-MNIST's four files.")
    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8).repeat(3, axis=1).repeat(3, axis=2)
    images, labels = np.pad(pixels, ((0, 0), (2, 2), (2, 2))), digits.target.astype(np.int64)
    test = np.arange(len(labels)) % 5 == 0
    name = "scikit-learn's digits, enlarged to 28 x 28"
    return Images(name, tuple("0123456789"), images[~test], labels[~test], images[test], labels[test])


def load_images(folder: str | Path | None = None) -> Images:
    """Fashion-MNIST if it can be had. Otherwise it says so, and gives scikit-learn's handwritten digits."""
    arrays, places = [], {}
    for name in CHECKSUMS:
        found = _find(name, None if folder is None else Path(folder).expanduser())
        if found is None:
            _say("Fashion-MNIST was not found and could not be downloaded, so this run uses scikit-learn's digits.")
            return _digits()
        array, place = found
        arrays.append(array.astype(np.int64) if "labels" in name else array)
        places[place] = None
    return Images(f"Fashion-MNIST from {' and '.join(places)}", CLASSES, *arrays)
