"""The type of `Tensor.shape`."""

import math
from typing import TYPE_CHECKING, Any


class Size(tuple[int, ...]):
    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    if not TYPE_CHECKING:  # a type checker does better with tuple's own signatures

        def __getitem__(self, index: Any) -> Any:
            item = tuple.__getitem__(self, index)
            return Size(item) if type(index) is slice else item

        def __add__(self, other: Any) -> Any:
            return Size(tuple.__add__(self, other))
