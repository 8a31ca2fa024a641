"""MNIST and Fashion-MNIST."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minidl.core.registry import EMBEDDED, get_backend
from minidl.tensor import from_host
from minidl.vision.datasets.base import DataError, Root, Transform, VisionDataset, reading
from minidl.vision.datasets.download import download as download_file
from minidl.vision.datasets.idx import read_idx
from minidl.vision.transforms.images import Image

_FILES = [f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]


class MNIST(VisionDataset):
    """Grey PIL images with their classes. `data` and `targets` are tensors on the host.

    The files, gzipped or not, are in root/MNIST/raw.
    """

    mirrors: Sequence[str] = ("https://ossci-datasets.s3.amazonaws.com/mnist/",)
    resources: Sequence[tuple[str, str]] = (
        (_FILES[0], "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
        (_FILES[1], "d53e105ee54ea40749a09fcbcd1e9432"),
        (_FILES[2], "9fb629c4189551a2d022fa330f9573f3"),
        (_FILES[3], "ec29112dd5afa0611ce80d1b7f02629c"),
    )
    classes = [  # noqa: RUF012
        f"{digit} - {name}"
        for digit, name in enumerate(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
    ]

    def __init__(
        self,
        root: Root,
        train: bool = True,
        transform: Transform = None,
        target_transform: Transform = None,
        download: bool = False,
    ) -> None:
        super().__init__(root, transform=transform, target_transform=target_transform)
        self.train = train
        if download:
            self.download()
        images, labels = (self._read(name) for name, _ in (self.resources[:2] if train else self.resources[2:]))
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            raise DataError(f"{self.raw_folder} has images of shape {images.shape}, and labels of shape {labels.shape}")
        self.data, self.targets = (from_host(part, get_backend(EMBEDDED)) for part in (images, labels.astype(np.int64)))

    @property
    def raw_folder(self) -> str:
        return str(Path(self.root, type(self).__name__, "raw"))

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.classes)}

    def _find(self, name: str) -> Path | None:
        plain = name.removesuffix(".gz")
        spellings = plain, name, plain.replace("-idx", ".idx")  # some unpackers give the last
        return next(filter(Path.is_file, (Path(self.raw_folder, spelling) for spelling in spellings)), None)

    def _read(self, name: str) -> np.ndarray:
        path = self._find(name)
        if path is None:
            raise DataError(f"there is no {name} in {self.raw_folder}; pass download=True")
        with reading(path), open(path, "rb") as file:
            return read_idx(file)

    def download(self) -> None:
        for name, md5 in self.resources:
            if self._find(name) is None:
                download_file([mirror + name for mirror in self.mirrors], Path(self.raw_folder, name), md5)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._transformed(Image.fromarray(self.data[index].numpy()), int(self.targets[index]))


class FashionMNIST(MNIST):
    """As MNIST, in root/FashionMNIST/raw."""

    mirrors = (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    )
    resources = (
        (_FILES[0], "8d4fb7e6c68d591d4c3dfef9ec88bf0d"),
        (_FILES[1], "25c81989df183df01b3e8a0aad5dffbe"),
        (_FILES[2], "bef4ecab320f06d8554ea6380940ec79"),
        (_FILES[3], "bb300cfdad3c16e7a12a480ee83cd310"),
    )
    classes = [  # noqa: RUF012
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
    ]  # fmt: skip
