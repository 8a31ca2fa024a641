"""The table from ATen's operators to rules, which compute them on traced minidl tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from minidl.core.backend import Backend
from minidl.core.dtypes import DType
from minidl.core.primitives import Precision
from minidl.ops.generator import Generator
from minidl_torch.internals import fp32_precision

aten: Any = torch.ops.aten


class Unsupported(Exception):
    """Raised by a rule for arguments that it does not cover. The message is the reason that a user reads."""


class Precisions(NamedTuple):
    conv: Precision = "highest"
    matmul: Precision = "highest"


def precisions() -> Precisions:
    """What PyTorch's TF32 switches allow now."""
    conv, matmul = fp32_precision("cuda", "conv"), fp32_precision("cuda", "matmul")
    return Precisions("high" if conv == "tf32" else "highest", "high" if matmul == "tf32" else "highest")


class Call(Protocol):
    """What a rule may know besides the operator's arguments."""

    backend: Backend
    precisions: Precisions
    promised: Any  # the node's result in PyTorch's trace: a fake tensor, or a sequence of them

    def dtype(self, result: int = 0) -> DType:
        """The dtype that PyTorch gives one of the results."""

    def generator(self) -> Generator:
        """The stream of random bits that starts at the program's seed."""


Rule = TypeVar("Rule", bound=Callable[..., Any])

# A rule takes a `Call` and then the operator's arguments, without those that only say where a result lies in memory.
RULES: dict[Any, Callable[..., Any]] = {}


def overloads(names: str) -> list[Any]:
    """The operators named as in "relu add.Tensor"."""
    pairs = [name.partition(".") for name in names.split()]
    return [getattr(getattr(aten, packet), overload or "default") for packet, _, overload in pairs]


def translates(*operators: Any) -> Callable[[Rule], Rule]:
    """Registers a rule. A string stands for the ATen operators that it names."""

    def register(rule: Rule) -> Rule:
        for given in operators:
            RULES.update(dict.fromkeys(overloads(given) if isinstance(given, str) else [given], rule))
        return rule

    return register


def same_as(function: Callable[..., Any], names: str) -> None:
    """Registers a minidl function that takes these operators' own arguments."""
    translates(names)(lambda call, *args, **kwargs: function(*args, **kwargs))
