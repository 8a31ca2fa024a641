"""Noise, for trying a script with no data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.vision.datasets.base import Transform, VisionDataset
from minidl.vision.transforms.images import to_pil_image


class FakeData(VisionDataset):
    """Random PIL images and classes. A sample depends on its index alone."""

    def __init__(
        self,
        size: int = 1000,
        image_size: Sequence[int] = (3, 224, 224),
        num_classes: int = 10,
        transform: Transform = None,
        target_transform: Transform = None,
        random_offset: int = 0,
    ) -> None:
        super().__init__(transform=transform, target_transform=target_transform)
        self.size, self.image_size, self.num_classes, self.random_offset = size, image_size, num_classes, random_offset

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        generator = np.random.default_rng(range(self.size)[index] + self.random_offset)
        pixels = generator.integers(256, size=(*self.image_size[-2:], *self.image_size[:-2]), dtype=np.uint8)
        return self._transformed(to_pil_image(pixels), int(generator.integers(self.num_classes)))
