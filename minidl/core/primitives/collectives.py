"""The optional primitive by which the processes of a job exchange arrays."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

import numpy as np

from minidl.core import dtypes
from minidl.core.errors import DTypeError
from minidl.core.primitives.base import Primitive, require_shape, with_fields
from minidl.core.spec import Spec

TOKEN = Spec((), dtypes.uint8)


class Exchange(NamedTuple):
    """What happens to the ranks' vectors, which are alike in size and dtype. Every rank gets the same result."""

    kind: Literal["all_reduce", "all_gather", "broadcast"]
    op: Literal["sum", "avg", "prod", "min", "max"] = "sum"  # of all_reduce
    root: int = 0  # of broadcast


class Ranks(Hashable, Protocol):
    """The processes of a job, joined on the host. All must make the same calls in the same order."""

    rank: int
    size: int
    timeout: float  # seconds that a rank waits for the others

    def start(self, exchange: Exchange, vector: np.ndarray) -> Callable[[], np.ndarray]:
        """Begins an exchange, and returns a function that waits for its result. Until then `vector` must not change."""

    def gather(self, purpose: str, value: Any) -> list[Any]:
        """Every rank's Python value."""

    def abort(self, reason: str) -> NoReturn:
        """Ends the whole job with a failing status. Any thread may call it."""


@with_fields
class Collective(Primitive):
    """An exchange of one vector, in one piece, or in two so that other work can run in between.

    whole:  (vector, token) -> (result, token)
    start:  (vector, token) -> (pending, token), where `pending` is memory for the backend to use as it likes
    finish: (vector, pending, token) -> (result, token); its operands are what keeps that memory alive

    A token's value means nothing. In a program each collective takes the token of the one before, so no pass can drop,
    merge or reorder them, and ranks whose programs differ, as with uneven batches, still make the same calls.
    """

    ranks: Ranks
    exchange: Exchange
    phase: Literal["whole", "start", "finish"] = "whole"

    @property
    def name(self) -> str:
        return self.exchange.kind if self.phase == "whole" else f"{self.phase}_{self.exchange.kind}"

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        vector, (kind, op, _) = operands[0], self.exchange
        require_shape(kind, "the vector", vector, (vector.size,))
        if kind == "all_reduce" and vector.dtype in (dtypes.bool_, dtypes.int16):
            raise DTypeError(f"all_reduce: {vector.dtype.name} must be widened first")
        if op == "avg" and not vector.dtype.is_floating_point:
            raise DTypeError(f"all_reduce: ReduceOp.AVG takes floating point tensors, got {vector.dtype.name}")
        return Spec((vector.size * (self.ranks.size if kind == "all_gather" else 1),), vector.dtype), TOKEN
