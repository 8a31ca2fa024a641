"""Reads a pickle of plain values and arrays of bytes, as CIFAR's files are. Nothing that it names is imported."""

import io
import math
import pickle
from typing import Any

import numpy as np

from minidl.vision.datasets.base import DataError


def _text(value: Any) -> Any:
    """Python 2 wrote its strings as bytes."""
    return value.decode("latin1") if isinstance(value, bytes) else value


class _Call:
    """Stands in for an object of NumPy's, and only notes what it was given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _array(call: _Call) -> np.ndarray:
    if call.state is None:  # protocol 5
        content, dtype, shape, order = call.arguments
    else:
        shape, dtype, by_column, content = call.state[-4:]
        order = "F" if by_column else "C"
    if _text(dtype.arguments[0]) != "u1" or math.prod(shape) != len(content):
        raise DataError(f"it has an array of shape {shape} that is not of bytes")
    return np.frombuffer(content, np.uint8).reshape(shape, order=order)


_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype")


# Python's own unpickler keeps its memo in a dict. The one in C would allocate whatever index a file asks for.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return lambda *arguments: _Call(*arguments)
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: str.encode(text, "latin1")
        raise DataError(f"it asks for {module}.{name}, and may hold only numbers, text, lists and arrays")


def read_pickled(content: bytes) -> dict[str, Any]:
    """The dict in a pickle, with text for its keys and for the bytes in its lists."""

    def plain(value: Any) -> Any:
        return _array(value) if isinstance(value, _Call) else list(map(_text, value)) if type(value) is list else value

    try:
        loaded = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {_text(key): plain(value) for key, value in loaded.items()}
    except DataError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise DataError(f"it is damaged, or is no pickled dict ({type(error).__name__}: {error})") from None
