"""What `torch.compile`'s `mode` and `options` mean here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# Whether each replays CUDA graphs. None times kernels: plans come from a cost model, so their bits repeat.
_MODES = {"default": False, "reduce-overhead": True, "max-autotune": True, "max-autotune-no-cudagraphs": False}


class Options(NamedTuple):
    strict: bool = False
    cudagraphs: bool = False
    freezing: bool = False


def read_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"the minidl backend has no mode {mode!r}; use one of {', '.join(map(repr, _MODES))}")
    for name, value in (options or {}).items():
        if name not in Options._fields:
            known = ", ".join(map(repr, Options._fields))
            raise ValueError(f"the minidl backend has no option {name!r}; it has {known}")
        if not isinstance(value, bool):
            raise TypeError(f"the minidl backend's option {name!r} must be True or False, got {value!r}")
    return Options(cudagraphs=_MODES[mode or "default"])._replace(**options or {})
