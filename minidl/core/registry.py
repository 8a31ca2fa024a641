"""Finds backends by name, and holds the choice of where new tensors go."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial

from minidl.core.backend import Backend
from minidl.core.errors import BackendUnavailableError

ENTRY_POINT_GROUP = "minidl.backends"
EMBEDDED = "numpy"
DEVICE_NAMES = {"cpu": EMBEDDED, "cuda": "cupy"}  # PyTorch's names for the same places

Factory = Callable[[], Backend]

_factories: dict[str, Factory] = {}  # `import minidl` registers the embedded backend
_instances: dict[str, Backend] = {}
_creating = threading.RLock()
_scoped: ContextVar[Backend | None] = ContextVar("minidl_backend", default=None)
_default: Backend | None = None


def _from_plugin(load: Callable[[], Factory]) -> Backend:
    return load()()


@cache
def _discover_plugins() -> None:
    from importlib.metadata import entry_points  # slow to import, and the embedded backend doesn't need it

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        _factories.setdefault(entry.name, partial(_from_plugin, entry.load))


def register_backend(name: str, factory: Factory) -> None:
    """Adds a backend that has no entry point. The factory raises BackendUnavailableError if it cannot run."""
    with _creating:
        _factories[name] = factory
        _instances.pop(name, None)


def backend_names() -> list[str]:
    """Every installed backend, working or not."""
    with _creating:
        _discover_plugins()
        return list(_factories)


def available_backends() -> list[str]:
    """The names of the backends that work on this machine."""
    working = []
    for name in backend_names():
        try:
            get_backend(name)
        except BackendUnavailableError:
            continue
        working.append(name)
    return working


def get_backend(name: str | Backend) -> Backend:
    """The backend of that name. "auto" is the first accelerator that works, or else the embedded backend."""
    if isinstance(name, Backend):
        return name
    name = DEVICE_NAMES.get(name, name)
    if name in _instances:
        return _instances[name]
    if name == "auto":
        working = map(get_backend, available_backends())
        return next((backend for backend in working if backend.device_type != "cpu"), get_backend(EMBEDDED))
    with _creating:
        if name not in _factories and name not in backend_names():
            known = ", ".join(map(repr, ["auto", *backend_names()]))
            raise BackendUnavailableError(f"there is no backend named {name!r}; use one of {known}")
        if name not in _instances:
            _instances[name] = _factories[name]()
        return _instances[name]


def current_backend() -> Backend:
    """Where new tensors go: by `use_backend`, else `set_backend`, else MINIDL_BACKEND, else the embedded backend."""
    global _default
    scoped = _scoped.get()
    if scoped is not None:
        return scoped
    if _default is None:
        _default = get_backend(os.environ.get("MINIDL_BACKEND") or EMBEDDED)
    return _default


def set_backend(name: str | Backend) -> None:
    """Chooses where new tensors go, in every thread. Inside `use_backend` it lasts until that block ends."""
    global _default
    if _scoped.get() is None:
        _default = get_backend(name)
    else:
        _scoped.set(get_backend(name))


@contextmanager
def use_backend(name: str | Backend) -> Iterator[Backend]:
    """Chooses where this thread's new tensors go, inside a `with` block."""
    backend = get_backend(name)
    token = _scoped.set(backend)
    try:
        yield backend
    finally:
        _scoped.reset(token)
