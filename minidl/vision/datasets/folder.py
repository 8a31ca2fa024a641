"""A folder with one subfolder for each class."""

import os
from collections.abc import Callable
from typing import Any

from minidl.vision.datasets.base import Root, Transform, VisionDataset
from minidl.vision.transforms.images import Image

IMG_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")

Extensions = str | tuple[str, ...] | None
Filter = Callable[[str], bool] | None


def default_loader(path: Root) -> Image.Image:
    """Pillow's conversion to RGB, which drops alpha, clips 16-bit grey at 255, and ignores EXIF's orientation."""
    try:
        with Image.open(path) as image:
            return image.convert("RGB")
    except OSError as error:
        error.add_note(f"The image is {path}")  # Pillow does not name a truncated one
        raise


class DatasetFolder(VisionDataset):
    """Classes are numbered, and files listed, in the order of their names. `loader` reads a file."""

    def __init__(
        self,
        root: Root,
        loader: Callable[[str], Any],
        extensions: Extensions = None,
        transform: Transform = None,
        target_transform: Transform = None,
        is_valid_file: Filter = None,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(root, transform=transform, target_transform=target_transform)
        self.loader, self.extensions = loader, extensions
        self.classes, self.class_to_idx = self.find_classes(self.root)
        self.samples = self.make_dataset(self.root, self.class_to_idx, extensions, is_valid_file, allow_empty)
        self.targets = [target for _, target in self.samples]

    def find_classes(self, directory: Root) -> tuple[list[str], dict[str, int]]:
        names = sorted(name for name in os.listdir(directory) if os.path.isdir(os.path.join(directory, name)))
        if not names:
            raise FileNotFoundError(f"{directory} needs one subfolder for each class, and has none")
        return names, {name: at for at, name in enumerate(names)}

    @staticmethod
    def make_dataset(
        directory: Root,
        class_to_idx: dict[str, int],
        extensions: Extensions = None,
        is_valid_file: Filter = None,
        allow_empty: bool = False,
    ) -> list[tuple[str, int]]:
        """Each file's path and class, from any depth below the class's folder."""
        if (extensions is None) == (is_valid_file is None):
            raise ValueError("DatasetFolder: takes exactly one of extensions and is_valid_file")
        endings = (extensions,) if isinstance(extensions, str) else tuple(extensions or ())
        is_wanted, samples = is_valid_file or (lambda path: path.lower().endswith(endings)), []
        for name in sorted(class_to_idx):
            top = os.path.join(os.path.expanduser(directory), name)
            walk = sorted(os.walk(top, followlinks=True))
            paths = (os.path.join(folder, file) for folder, _, files in walk for file in sorted(files))
            found = [(path, class_to_idx[name]) for path in paths if is_wanted(path)]
            if not found and not allow_empty:
                wanted = f"ends with {', '.join(endings)}" if endings else "is_valid_file accepts"
                raise FileNotFoundError(f"{top} has no file that {wanted}; remove it, or pass allow_empty=True")
            samples += found
        return samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        return self._transformed(self.loader(path), target)


class ImageFolder(DatasetFolder):
    """RGB PIL images, from files with the usual suffixes in either case."""

    def __init__(
        self,
        root: Root,
        transform: Transform = None,
        target_transform: Transform = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Filter = None,
        allow_empty: bool = False,
    ) -> None:
        extensions = IMG_EXTENSIONS if is_valid_file is None else None
        super().__init__(root, loader, extensions, transform, target_transform, is_valid_file, allow_empty)
        self.imgs = self.samples
