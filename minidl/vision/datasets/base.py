"""What the data sets share."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minidl.utils.data import Dataset

Root = str | os.PathLike[str]
Transform = Callable[[Any], Any] | None


class DataError(RuntimeError):
    """A data set's file is missing, or is not what its name says."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in a DataError."""
    try:
        yield
    except DataError as error:
        raise DataError(f"cannot read {path}: {error}") from None


class VisionDataset(Dataset):
    """`transforms` takes and returns an image with its target; the other two take one each."""

    def __init__(
        self,
        root: Root | None = None,
        transforms: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        transform: Transform = None,
        target_transform: Transform = None,
    ) -> None:
        if transforms is not None and (transform is not None or target_transform is not None):
            raise ValueError("VisionDataset: takes either transforms, or transform and target_transform")
        self.root: Any = os.path.expanduser(root) if isinstance(root, str) else root
        self.transform, self.target_transform = transform, target_transform
        separate = transform is not None or target_transform is not None
        self.transforms = self._transformed if separate else transforms

    def _transformed(self, image: Any, target: Any) -> tuple[Any, Any]:
        image = image if self.transform is None else self.transform(image)
        return image, target if self.target_transform is None else self.target_transform(target)

    def __len__(self) -> int:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} samples, root={self.root!r}, transform={self.transform!r})"
