"""Data sets, samplers, the loader, and augmentation on the device."""

from minidl.namespaces import missing_names
from minidl.utils.data.augment import random_crop, random_flip
from minidl.utils.data.collate import default_collate, default_convert
from minidl.utils.data.dataloader import DataLoader
from minidl.utils.data.dataset import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset, random_split
from minidl.utils.data.distributed import DistributedSampler
from minidl.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from minidl.utils.data.workers import get_worker_info

__all__ = [
    "BatchSampler",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "WeightedRandomSampler",
    "default_collate",
    "default_convert",
    "get_worker_info",
    "random_crop",
    "random_flip",
    "random_split",
]

__getattr__ = missing_names(globals())
