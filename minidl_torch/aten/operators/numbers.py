"""Arithmetic on symbolic sizes, which are plain numbers by the time a graph is translated."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from minidl.tensor import Tensor
from minidl_torch.aten.table import Call, Unsupported, same_as, translates

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ lshift rshift"
_FUNCTIONS: list[Callable[..., Any]] = [
    *(getattr(operator, name) for name in _OPERATORS.split()),
    *(math.floor, math.ceil, math.trunc, round),
    *(torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not, torch.sym_ite, torch.sym_sum),
]


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(call: Call, *args: Any) -> Any:
        if any(isinstance(arg, Tensor) for arg in args):
            raise Unsupported("it is a Python operator on a tensor")
        return function(*args)

    return rule


for _function in _FUNCTIONS:
    translates(_function)(_on_numbers(_function))

same_as(lambda input, dim: input.shape[dim], "sym_size.int")
same_as(Tensor.numel, "sym_numel")
