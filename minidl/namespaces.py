"""The error for a name that minidl lacks."""

from collections.abc import Callable, Iterable
from typing import Any

_INSTEAD = {
    **dict.fromkeys(["uint16", "uint32", "uint64"], "a wider signed type"),
    "script": "minidl.compile",
    "Event": "time.perf_counter after minidl.cuda.synchronize, or minidl.tracing.profile",
    "get_device_properties": "get_device_name and get_device_capability",
    "set_default_tensor_type": "minidl.set_default_dtype and minidl.set_backend",
}


def missing(owner: str, name: str, known: Iterable[str] = ()) -> AttributeError:
    message = f"{owner} has no attribute {name!r}"
    if name.startswith("_"):
        return AttributeError(message)
    from difflib import get_close_matches  # slow to import, and only failures need it

    public = [other for other in known if not other.startswith("_")]
    instead = [_INSTEAD[name]] if name in _INSTEAD else get_close_matches(name, public, n=1, cutoff=0.8)
    advice = f"; try {instead[0]}" if instead else ""
    return AttributeError(f"{message}. If PyTorch has it, minidl does not implement it{advice}")


def missing_names(namespace: dict[str, Any]) -> Callable[[str], Any]:
    """A `__getattr__` for the module with these globals."""

    def refuse(name: str) -> Any:
        raise missing(namespace["__name__"], name, namespace.get("__all__", ()))

    return refuse
