"""PyTorch's names for places, and the backends that they stand for."""

from typing import Any

from minidl.core.backend import Backend
from minidl.core.capabilities import SelectsDevice
from minidl.core.registry import DEVICE_NAMES, backend_names, current_backend, get_backend

_DEVICE_TYPES = {backend: device_type for device_type, backend in DEVICE_NAMES.items()}


class device:
    """A place for tensors: "cpu", "cuda", "cuda:0", or the name of any backend. Naming one doesn't start it."""

    type: str
    index: int | None

    def __init__(self, type: "str | int | device | Backend", index: int | None = None) -> None:
        self._backend: Backend | None = None
        if isinstance(type, device):
            self._backend, name, own_index = type._backend, type._name, type.index
        elif isinstance(type, Backend):
            self._backend, name = type, type.name
            own_index = type.current_device() if type.device_type != "cpu" and isinstance(type, SelectsDevice) else None
        elif isinstance(type, int) and not isinstance(type, bool):
            name, own_index = "cuda", type
        elif isinstance(type, str):
            name, colon, number = type.partition(":")
            if name == "auto":
                name = get_backend(name).name
            known = name in DEVICE_NAMES or name in _DEVICE_TYPES or name in backend_names()
            if not known or (colon and not number.isdecimal()):
                choices = ", ".join(map(repr, [*DEVICE_NAMES, "cuda:0", *backend_names()]))
                raise RuntimeError(f"device: minidl has no device {type!r}; use one of {choices}")
            own_index = int(number) if colon else None
        else:
            raise TypeError(f"device: takes a name, a card's number or a device, got {type!r}")
        self._name: str = _DEVICE_TYPES.get(name, name)
        self.index = own_index if index is None else index
        if self.index is not None and self.index < 0:
            raise RuntimeError(f"device: the index must not be negative, got {self.index}")
        self.type = self._name if self._name in DEVICE_NAMES else (self._backend or get_backend(name)).device_type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and (self._name, self.index) == (other._name, other.index)

    def __hash__(self) -> int:
        return hash((self._name, self.index))

    def __str__(self) -> str:
        return self._name if self.index is None else f"{self._name}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self._name!r}" + (")" if self.index is None else f", index={self.index})")

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)


DeviceLike = str | int | device | Backend


def backend_for(place: DeviceLike | None) -> Backend:
    """The backend that a `device=` argument asks for. None is the current one."""
    if place is None:
        return current_backend()
    if isinstance(place, Backend):
        return place
    if not isinstance(place, device):
        place = device(place)
    backend = place._backend or get_backend(place._name)
    if place._backend is None and place.index is not None and backend.device_type != "cpu":
        current = backend.current_device() if isinstance(backend, SelectsDevice) else 0
        if place.index != current:
            raise RuntimeError(
                f"device {place}: a process computes on one card, now number {current}; "
                f"call minidl.cuda.set_device({place.index}) before making any tensor"
            )
    return backend


def card_with(capability: Any, place: DeviceLike | None = None) -> Any:
    """The backend at `place`, by default "cuda", which must have that capability."""
    backend = backend_for("cuda" if place is None else place)
    if not isinstance(backend, capability):
        raise RuntimeError(f"the {backend.name!r} backend does not implement {capability.__name__}")
    return backend
