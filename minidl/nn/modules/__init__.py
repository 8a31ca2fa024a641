"""Module and the layers, under PyTorch's file names, which scripts import private bases such as `_BatchNorm` from."""

from importlib import import_module
from typing import Any

from minidl.namespaces import missing


def __getattr__(name: str) -> Any:
    if name[0].isupper():  # scripts import the layers from here too
        return getattr(import_module("minidl.nn"), name)
    raise missing(__name__, name)
