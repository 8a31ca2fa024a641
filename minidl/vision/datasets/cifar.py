"""CIFAR-10 and CIFAR-100, from their Python version or their binary one."""

import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minidl.vision.datasets.base import DataError, Root, Transform, VisionDataset, reading
from minidl.vision.datasets.download import download as download_file
from minidl.vision.datasets.download import written_whole
from minidl.vision.datasets.pickled import read_pickled
from minidl.vision.transforms.images import Image

_PLANES, _IMAGE_BYTES = (3, 32, 32), 3072


class CIFAR10(VisionDataset):
    """RGB PIL images with their classes. `data` is an array [N, 32, 32, 3], and `targets` a list.

    `root` holds the folder that either archive unpacks to, or is that folder.
    """

    url = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
    tgz_md5 = "c58f30108f718f92721af3b95e74349a"
    base_folder, _binary_folder = "cifar-10-batches-py", "cifar-10-batches-bin"
    _train_files: Sequence[str] = tuple(f"data_batch_{number}" for number in range(1, 6))
    _test_file, _names_file, _binary_names_file = "test_batch", "batches.meta", "batches.meta.txt"
    _labels_key, _names_key = "labels", "label_names"
    _label_bytes, _class_count = 1, 10

    def __init__(
        self,
        root: Root,
        train: bool = True,
        transform: Transform = None,
        target_transform: Transform = None,
        download: bool = False,
    ) -> None:
        super().__init__(root, transform=transform, target_transform=target_transform)
        self.train, names = train, self._train_files if train else [self._test_file]
        if download:
            self.download()
        paths = self._find(names)
        if paths is None:
            raise DataError(
                f"{self.root} lacks some of {', '.join(names)}, in {self.base_folder} or with .bin in "
                f"{self._binary_folder}; pass download=True"
            )
        rows, labels = zip(*map(self._read, paths), strict=True)
        self.data = np.concatenate(rows).reshape(-1, *_PLANES).transpose(0, 2, 3, 1)
        self.targets = [label for part in labels for label in part]
        self.classes = self._class_names(paths[0].parent)
        self.class_to_idx = {name: at for at, name in enumerate(self.classes)}

    def _find(self, names: Sequence[str]) -> list[Path] | None:
        places = (self.base_folder, ""), (self._binary_folder, ".bin"), ("", ""), ("", ".bin")
        choices = ([Path(self.root, folder, name + suffix) for name in names] for folder, suffix in places)
        return next((paths for paths in choices if all(map(Path.is_file, paths))), None)

    def _read(self, path: Path) -> tuple[np.ndarray, list[int]]:
        content, width = path.read_bytes(), self._label_bytes + _IMAGE_BYTES
        with reading(path):
            if path.suffix != ".bin":
                batch = read_pickled(content)
                rows, labels = batch.get("data"), batch.get(self._labels_key)
            elif not content or len(content) % width:
                raise DataError(f"its {len(content):,} bytes are not whole records of {width:,}")
            else:
                records = np.frombuffer(content, np.uint8).reshape(-1, width)
                rows, labels = records[:, self._label_bytes :], records[:, self._label_bytes - 1].tolist()
            if not (
                isinstance(rows, np.ndarray) and type(labels) is list and rows.shape == (len(labels), _IMAGE_BYTES)
            ):
                raise DataError(f"it needs 'data' of shape [N, {_IMAGE_BYTES}], and a list of N {self._labels_key!r}")
            if not all(type(label) is int and 0 <= label < self._class_count for label in labels):
                raise DataError(f"its labels must be from 0 to {self._class_count - 1}")
        return rows, labels

    def _class_names(self, folder: Path) -> list[str]:
        """Their numbers, if the file of names is absent."""
        path = next(filter(Path.is_file, (folder / self._names_file, folder / self._binary_names_file)), None)
        if path is None:
            return list(map(str, range(self._class_count)))
        with reading(path):
            is_text, content = path.suffix == ".txt", path.read_bytes()
            names = (
                content.decode("utf-8-sig", "replace").split()
                if is_text
                else read_pickled(content).get(self._names_key)
            )
            if type(names) is not list or len(names) != self._class_count:
                raise DataError(f"it must list the names of {self._class_count} classes")
        return names

    def download(self) -> None:
        names = [self._names_file, *self._train_files, self._test_file]
        if self._find(names[1:]) is not None:
            return
        archive = Path(self.root, self.url.rpartition("/")[2])
        if not archive.is_file():
            download_file([self.url], archive, self.tgz_md5)
        try:
            with tarfile.open(archive) as packed:
                for name in names:  # only these are written, whatever else the archive has
                    member = packed.extractfile(f"{self.base_folder}/{name}")
                    with written_whole(Path(self.root, self.base_folder, name)) as file:
                        shutil.copyfileobj(member, file)  # type: ignore[arg-type]
        except (tarfile.TarError, EOFError, KeyError, AttributeError) as error:
            raise DataError(f"cannot unpack {archive} ({error}); remove it, to download it again") from None

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._transformed(Image.fromarray(self.data[index]), self.targets[index])


class CIFAR100(CIFAR10):
    """As CIFAR10, with the 100 fine classes."""

    url = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
    tgz_md5 = "eb9058c3a382ffc7106e4002c42a8d85"
    base_folder, _binary_folder = "cifar-100-python", "cifar-100-binary"
    _train_files = ("train",)
    _test_file, _names_file, _binary_names_file = "test", "meta", "fine_label_names.txt"
    _labels_key, _names_key = "fine_labels", "fine_label_names"
    _label_bytes, _class_count = 2, 100
