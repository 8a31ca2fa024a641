"""The named tuples that some functions return."""

from typing import NamedTuple

from minidl.tensor.declaration import Tensor


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


class MinAndMax(NamedTuple):
    min: Tensor
    max: Tensor
