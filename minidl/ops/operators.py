"""Tensor's special methods."""

from collections.abc import Iterator
from typing import Any

# Taking a function, and not modules alone, makes mypy check the package before Tensor's bases, which need its types.
from minidl.ops import arithmetic, comparison, indexing, matmul
from minidl.ops.calling import binary_operator, in_place
from minidl.tensor.declaration import Tensor


class Operators:
    __add__ = binary_operator(arithmetic.add)
    __radd__ = binary_operator(arithmetic.add)
    __iadd__ = binary_operator(in_place(arithmetic.add))
    __sub__ = binary_operator(arithmetic.sub)
    __rsub__ = binary_operator(arithmetic.sub, reflected=True)
    __isub__ = binary_operator(in_place(arithmetic.sub))
    __mul__ = binary_operator(arithmetic.mul)
    __rmul__ = binary_operator(arithmetic.mul)
    __imul__ = binary_operator(in_place(arithmetic.mul))
    __truediv__ = binary_operator(arithmetic.div)
    __rtruediv__ = binary_operator(arithmetic.div, reflected=True)
    __itruediv__ = binary_operator(in_place(arithmetic.div))
    __floordiv__ = binary_operator(arithmetic.floor_divide)
    __rfloordiv__ = binary_operator(arithmetic.floor_divide, reflected=True)
    __ifloordiv__ = binary_operator(in_place(arithmetic.floor_divide))
    __mod__ = binary_operator(arithmetic.remainder)
    __rmod__ = binary_operator(arithmetic.remainder, reflected=True)
    __imod__ = binary_operator(in_place(arithmetic.remainder))
    __pow__ = binary_operator(arithmetic.pow)
    __rpow__ = binary_operator(arithmetic.pow, reflected=True)
    __ipow__ = binary_operator(in_place(arithmetic.pow))
    __and__ = binary_operator(arithmetic.bitwise_and)
    __rand__ = binary_operator(arithmetic.bitwise_and)
    __iand__ = binary_operator(in_place(arithmetic.bitwise_and))
    __or__ = binary_operator(arithmetic.bitwise_or)
    __ror__ = binary_operator(arithmetic.bitwise_or)
    __ior__ = binary_operator(in_place(arithmetic.bitwise_or))
    __xor__ = binary_operator(arithmetic.bitwise_xor)
    __rxor__ = binary_operator(arithmetic.bitwise_xor)
    __ixor__ = binary_operator(in_place(arithmetic.bitwise_xor))
    __lshift__ = binary_operator(arithmetic.bitwise_left_shift)
    __rlshift__ = binary_operator(arithmetic.bitwise_left_shift, reflected=True)
    __ilshift__ = binary_operator(in_place(arithmetic.bitwise_left_shift))
    __rshift__ = binary_operator(arithmetic.bitwise_right_shift)
    __rrshift__ = binary_operator(arithmetic.bitwise_right_shift, reflected=True)
    __irshift__ = binary_operator(in_place(arithmetic.bitwise_right_shift))
    __matmul__ = binary_operator(matmul, takes_numbers=False)
    __rmatmul__ = binary_operator(matmul, reflected=True, takes_numbers=False)

    __eq__: Any = binary_operator(comparison.eq)
    __ne__: Any = binary_operator(comparison.ne)
    __lt__ = binary_operator(comparison.lt)
    __le__ = binary_operator(comparison.le)
    __gt__ = binary_operator(comparison.gt)
    __ge__ = binary_operator(comparison.ge)

    __neg__ = arithmetic.neg
    __pos__ = arithmetic.positive
    __abs__ = arithmetic.abs
    __invert__ = arithmetic.bitwise_not

    def __getitem__(self: Any, key: Any) -> Tensor:
        return indexing.getitem(self, key)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        indexing.setitem(self, key, value)

    def __iter__(self: Any) -> Iterator[Tensor]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d tensor")
        return map(self.__getitem__, range(len(self)))

    def __reversed__(self: Any) -> Any:
        return self.flip(0)

    def __contains__(self: Any, element: Any) -> bool:
        return bool(comparison.eq(self, element).any())
