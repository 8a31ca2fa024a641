"""Data sets of images. Their files are read as data, and never run."""

from minidl.namespaces import missing_names
from minidl.vision.datasets.base import DataError, VisionDataset
from minidl.vision.datasets.cifar import CIFAR10, CIFAR100
from minidl.vision.datasets.fake import FakeData
from minidl.vision.datasets.folder import DatasetFolder, ImageFolder
from minidl.vision.datasets.mnist import MNIST, FashionMNIST

__all__ = [
    "CIFAR10", "CIFAR100", "MNIST", "DataError", "DatasetFolder", "FakeData", "FashionMNIST", "ImageFolder",
    "VisionDataset",
]  # fmt: skip

__getattr__ = missing_names(globals())
