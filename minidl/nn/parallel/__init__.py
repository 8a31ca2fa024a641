"""Wrappers that spread a model's batches over devices."""

from minidl.namespaces import missing_names
from minidl.nn.parallel.data_parallel import DataParallel
from minidl.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel"]

__getattr__ = missing_names(globals())
