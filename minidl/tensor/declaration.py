"""Declares Tensor for the code that Tensor is made of.

Tensor inherits its methods, so they, and all that they use, load before it exists. They import its name from here. That
is Tensor to a type checker and its first base at run time, so it serves for annotations and `isinstance` alone.
"""

import math
from typing import TYPE_CHECKING, Any

from minidl.core.dtypes import DType
from minidl.core.spec import Spec
from minidl.tensor.size import Size


class TensorBase:
    """The part of Tensor that needs only a shape and a dtype."""

    _spec: Spec

    @property
    def shape(self) -> Size:
        return Size(self._spec.shape)

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    def dim(self) -> int:
        return len(self._spec.shape)

    def numel(self) -> int:
        return math.prod(self._spec.shape)

    ndimension, nelement = dim, numel

    def element_size(self) -> int:
        return self._spec.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self._spec.dtype.is_floating_point

    def _of_axis(self, values: tuple[int, ...], dim: int) -> int:
        if not -len(values) <= dim < len(values):
            raise IndexError(f"dimension {dim} is out of range for a tensor of shape {self._spec.shape}")
        return values[dim]

    def size(self, dim: int | None = None) -> Any:
        return Size(self._spec.shape) if dim is None else self._of_axis(self._spec.shape, dim)

    def __len__(self) -> int:
        if not self._spec.shape:
            raise TypeError("len() of a 0-d tensor")
        return self._spec.shape[0]


if TYPE_CHECKING:
    from minidl.tensor.base import Tensor as Tensor
else:
    Tensor = TensorBase
