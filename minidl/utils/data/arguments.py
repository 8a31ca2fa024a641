"""What samplers, loaders and splits do alike with their arguments."""

from numbers import Integral
from typing import Any

from minidl import ops


def whole_number(owner: str, label: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{owner}: {label} must be an integer of {least} or more, got {value!r}")
    return int(value)


def draw_seed(generator: ops.Generator | None) -> int:
    """One number from minidl's random state, which stands for a whole pass. Drawing it never waits for a GPU."""
    return int(ops.randint(2**62, (), generator=generator, device="cpu" if generator is None else generator.device))
