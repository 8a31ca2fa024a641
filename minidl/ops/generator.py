"""Streams of random bits.

A stream is a seed and a counter. They live in a tensor on the backend that draws from them, and a draw advances the
counter by an in-place write, so a compiled step draws new numbers at each replay.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.backend import Backend
from minidl.core.primitives import RandomBits
from minidl.core.registry import EMBEDDED, get_backend
from minidl.core.spec import Shape
from minidl.ops.elementary import iota
from minidl.tensor.declaration import Tensor
from minidl.tensor.devices import device
from minidl.tensor.dispatch import apply, from_host
from minidl.tracing.declarations import refuse_tracing, watch
from minidl.tracing.tracer import at_once

__all__ = ["Generator", "default_generator", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]

_UNSEEDED = 67280421310721  # as in PyTorch, a new generator always starts the same way
_drawing = threading.RLock()


class Generator:
    """A seed, and how far each backend has read its stream."""

    def __init__(self, device: Any = "cpu") -> None:
        self.device = _device(device)
        self._seed = _UNSEEDED
        self._states: dict[Backend, Tensor] = {}
        self._restored: dict[str, int] = {}  # counters of backends that have not drawn since `set_state`

    def manual_seed(self, seed: int) -> "Generator":
        seed = int(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"manual_seed: the seed must fit in 64 bits, got {seed}")
        return self._restart(seed % 2**64, {})

    def seed(self) -> int:
        refuse_tracing("seed()")
        return self.manual_seed(int.from_bytes(os.urandom(8)) >> 1).initial_seed()

    def initial_seed(self) -> int:
        self._declare()
        return self._seed

    def get_state(self) -> Tensor:
        """The seed and every backend's counter, as bytes on the host."""
        import json  # here, to keep `import minidl` quick

        refuse_tracing("get_state()")
        counters = self._restored | {backend.name: int(state._to_host()[1]) for backend, state in self._states.items()}
        text = json.dumps([self._seed, {name: count for name, count in sorted(counters.items()) if count}])
        return from_host(np.frombuffer(bytearray(text.encode()), np.uint8), get_backend(EMBEDDED))

    def set_state(self, new_state: Tensor) -> "Generator":
        import json

        if not isinstance(new_state, Tensor) or new_state.dtype is not dtypes.uint8:
            raise TypeError(f"set_state: takes the uint8 tensor that get_state gave, got {type(new_state).__name__}")
        try:
            seed, counters = json.loads(new_state._to_host().tobytes())
            valid = all(type(n) is int and 0 <= n < 2**64 for n in (seed, *counters.values()))
        except (ValueError, TypeError, AttributeError, RecursionError):
            valid = False
        if not valid:
            raise RuntimeError("set_state: these bytes did not come from minidl's get_state or get_rng_state")
        return self._restart(seed, counters)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), self.get_state()

    __setstate__ = set_state

    def _restart(self, seed: int, counters: dict[str, int]) -> "Generator":
        self._declare()
        with _drawing:
            self._seed, self._restored = seed, counters
            for backend, state in self._states.items():  # in place, since compiled steps hold these tensors
                state._assign(self._initial_state(backend))
        return self

    def _initial_state(self, backend: Backend) -> Tensor:
        return from_host(
            np.array([self._seed, self._restored.get(backend.name, 0)], np.uint64).view(np.int64), backend, private=True
        )

    def _declare(self) -> None:
        """A compiled call has any other generator from its user, or has made it."""
        if self is default_generator:
            watch(self)

    def _state_on(self, backend: Backend) -> Tensor:
        self._declare()
        with _drawing:
            if backend not in self._states:
                with at_once():
                    self._states[backend] = self._initial_state(backend)
            return self._states[backend]


_device = device
default_generator = Generator()


def _leave_devices_to_the_parent() -> None:
    """A forked loader worker reseeds itself, and must touch neither the parent's GPU nor a lock that it holds."""
    global _drawing
    _drawing, states = threading.RLock(), default_generator._states
    _inherited.append(states)  # freeing device memory would touch the GPU too
    default_generator._states = {backend: state for backend, state in states.items() if backend.device_type == "cpu"}


_inherited: list[dict[Backend, Tensor]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_devices_to_the_parent)


def generator_on(state: Tensor) -> Generator:
    """A generator that reads and advances this (seed, counter)."""
    generator = Generator()
    generator._states[state._backend] = state
    return generator


def draw(formula: Any, generator: Generator | None, backend: Backend, *arguments: Any) -> Tensor:
    """Runs `formula(state, *arguments)`, which reads the stream through `random_bits`."""
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator must be a minidl.Generator or None, got {type(generator).__name__}")
    with _drawing:  # two threads must not read the same counter
        return formula((generator or default_generator)._state_on(backend), *arguments)


def replayable_draws(backend: Backend) -> Callable[[], AbstractContextManager[None]]:
    """Notes where the default stream stands, with no wait for a device. `backend` is the one that is at work.

    Each `with` block of the function that it returns draws from there again, and leaves the stream alone.
    """
    generator = default_generator

    def beside(other: Backend) -> AbstractContextManager[None]:
        """A compiled step must not be cut for the sake of a backend that it doesn't use."""
        return nullcontext() if other is backend else at_once()

    def copies() -> dict[Backend, Tensor]:
        found = {}
        for other, state in generator._states.items():
            with beside(other):
                found[other] = state.clone()
        return found

    def go_to(states: dict[Backend, Tensor]) -> None:
        for other, state in generator._states.items():  # in place, since programs hold these tensors
            with beside(other):
                state._assign(states[other] if other in states else generator._initial_state(other))

    generator._state_on(backend)
    noted = copies()

    @contextmanager
    def again() -> Iterator[None]:
        present = copies()
        go_to(noted)
        try:
            yield
        finally:
            go_to(present)

    return again


def random_bits(state: Tensor, shape: Shape) -> Tensor:
    (bits,) = apply(RandomBits(shape), state)
    state._assign(state + iota(2, state._backend) * math.prod(shape))
    return bits


def manual_seed(seed: int) -> Generator:
    """Restarts the default stream, on every backend."""
    return default_generator.manual_seed(seed)


def seed() -> int:
    return default_generator.seed()


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)
