"""What a kernel's report of a failed check means. `Report` in faults.cuh is the other side."""

import threading
from typing import NamedTuple

import numpy as np

from minidl.core.dtypes import DType
from minidl.core.errors import IndexRangeError
from minidl.core.primitives import Check

_BAD_INDEX = 1  # 0 is no failure, and each later code is a Check on values of one dtype

_codes: dict[tuple[Check, DType], int] = {}
_numbering = threading.Lock()


def code_of(check: Check, dtype: DType) -> int:
    with _numbering:
        return _codes.setdefault((check, dtype), _BAD_INDEX + 1 + len(_codes))


class Report(NamedTuple):
    code: int
    value: int  # a float is the bits of a float64
    size: int  # of the axis that an index missed

    def error(self) -> Exception:
        if self.code == _BAD_INDEX:
            return IndexRangeError(
                f"index {self.value} is out of range for an axis of size {self.size}, in an earlier gather or scatter"
            )
        check, dtype = list(_codes)[self.code - _BAD_INDEX - 1]
        word = np.int64(self.value)
        return check.failure(dtype.numpy.type(word.view(np.float64) if dtype.is_floating_point else word))
