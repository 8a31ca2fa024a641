"""Finds Fashion-MNIST for the examples: in a given folder, the user's cache, Debian's package, or a download."""

import hashlib
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import platformdirs

from minidl.vision.datasets import DataError, FashionMNIST

CHECKSUM = "ca3ab2a37f845e1b8ae23cab1b51749a3011ba3bf1d9016176d75cbaabac376f"  # of the four arrays
CACHE = platformdirs.user_cache_path("minidl") / "fashion-mnist"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


class Images(NamedTuple):
    """Images are uint8 [N, 28, 28], and labels are int64 [N]."""

    name: str
    classes: tuple[str, ...]
    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray


class Folder(FashionMNIST):
    """With its files in the root itself."""

    @property
    def raw_folder(self):
        return self.root


def checksum(arrays) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.astype(np.uint8, copy=False))
    return digest.hexdigest()


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _read(folder: Path, download: bool = False) -> Images:
    parts = [Folder(folder, train, download=download) for train in (True, False)]
    arrays = [tensor.numpy() for part in parts for tensor in (part.data, part.targets)]
    if checksum(arrays) != CHECKSUM:
        raise DataError("its SHA-256 is not that of Fashion-MNIST")
    return Images(f"Fashion-MNIST from {'a download' if download else folder}", tuple(Folder.classes), *arrays)


def _download() -> Images:
    with TemporaryDirectory() as temporary:
        images = _read(Path(temporary), download=True)
        try:
            shutil.copytree(temporary, CACHE, dirs_exist_ok=True)
        except OSError as error:
            _say(f"Could not keep it for next time: {error}")
    return images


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
    given = [] if folder is None else [Path(folder).expanduser()]
    if given and (nested := given[0] / "FashionMNIST" / "raw").is_dir():
        given.insert(0, nested)
    for place in (*given, *filter(Path.is_dir, (CACHE, DEBIAN))):
        try:
            return _read(place)
        except (DataError, OSError) as error:
            _say(f"Skipping {place}: {error}")
    try:
        return _download()
    except DataError as error:
        _say(
            f"{error}\nFashion-MNIST was not found and could not be downloaded, so this run uses scikit-learn's digits."
        )
        return _digits()
