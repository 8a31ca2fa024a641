"""The default random stream, under the names that `torch.random` has."""

from collections.abc import Iterator
from contextlib import contextmanager

from minidl.namespaces import missing_names
from minidl.ops.generator import get_rng_state, initial_seed, manual_seed, seed, set_rng_state

__all__ = ["fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


@contextmanager
def fork_rng(devices: object = None, enabled: bool = True) -> Iterator[None]:
    """Puts the stream back where it was when the block ends. One state covers all devices."""
    state = get_rng_state() if enabled else None
    try:
        yield
    finally:
        if state is not None:
            set_rng_state(state)


__getattr__ = missing_names(globals())
