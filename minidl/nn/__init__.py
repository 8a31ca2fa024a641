"""Modules, layers and losses."""

from typing import TYPE_CHECKING

from minidl.namespaces import missing_names
from minidl.nn import functional, init, modules, parallel, utils
from minidl.nn.modules import *  # noqa: F403
from minidl.nn.parallel.data_parallel import DataParallel as DataParallel
from minidl.nn.parameter import Parameter as Parameter
from minidl.nn.parameter import UninitializedBuffer as UninitializedBuffer
from minidl.nn.parameter import UninitializedParameter as UninitializedParameter

if not TYPE_CHECKING:  # a type checker follows the imports above
    __all__ = ["DataParallel", "Parameter", "UninitializedBuffer", "UninitializedParameter"]
    __all__ += ["functional", "init", "parallel", "utils", *modules.__all__]

__getattr__ = missing_names(globals())
