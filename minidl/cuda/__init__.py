"""PyTorch's `cuda` namespace, answered by whichever backend goes by that name."""

from abc import ABC
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

from minidl import ops
from minidl.core import capabilities, dtypes
from minidl.core.capabilities import DescribesDevice, HasStreams, OrdersStreams, ReportsMemory, SelectsDevice
from minidl.core.errors import BackendUnavailableError
from minidl.core.registry import get_backend
from minidl.cuda import amp
from minidl.namespaces import missing_names
from minidl.ops.tensor_types import tensor_type
from minidl.tensor import DeviceLike, Tensor, backend_for
from minidl.tensor import device as _device
from minidl.tensor.devices import card_with
from minidl.tensor.transfers import pool_of
from minidl.tracing import refuse_tracing

__all__ = [
    "BoolTensor", "ByteTensor", "DoubleTensor", "Event", "FloatTensor", "HalfTensor", "IntTensor", "LongTensor",
    "OutOfMemoryError", "Stream", "amp", "current_device", "current_stream", "default_stream", "device", "device_count",
    "empty_cache", "get_device_capability", "get_device_name", "get_device_properties", "get_rng_state",
    "get_rng_state_all", "init", "is_available", "is_bf16_supported", "manual_seed", "manual_seed_all",
    "max_memory_allocated", "mem_get_info", "memory_allocated", "memory_reserved", "reset_peak_memory_stats",
    "set_device", "set_rng_state", "set_rng_state_all", "set_stream", "stream", "synchronize",
]  # fmt: skip

OutOfMemoryError = MemoryError  # what every backend raises
DoubleTensor = tensor_type(dtypes.float64, "cuda")
FloatTensor = tensor_type(dtypes.float32, "cuda")
HalfTensor = tensor_type(dtypes.float16, "cuda")
LongTensor = tensor_type(dtypes.int64, "cuda")
IntTensor = tensor_type(dtypes.int32, "cuda")
ByteTensor = tensor_type(dtypes.uint8, "cuda")
BoolTensor = tensor_type(dtypes.bool_, "cuda")


def _index(place: DeviceLike | None) -> int:
    named = _device("cuda" if place is None else place)
    if named.type != "cuda":
        raise ValueError(f"expected a cuda device, got {named}")
    return current_device() if named.index is None else named.index


def is_available() -> bool:
    try:
        get_backend("cuda")
    except BackendUnavailableError:
        return False
    return True


def init() -> None:
    """Starts the card now, and not at its first use."""
    get_backend("cuda")


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Every card can run bfloat16. Those from Ampere on have tensor cores for it."""
    return is_available() and (including_emulation or get_device_capability() >= (8, 0))


def synchronize(device: DeviceLike | None = None) -> None:
    refuse_tracing("cuda.synchronize()")
    backend_for("cuda" if device is None else device).synchronize()


def device_count() -> int:
    return card_with(SelectsDevice).device_count() if is_available() else 0


def current_device() -> int:
    return card_with(SelectsDevice).current_device()


def set_device(device: DeviceLike) -> None:
    """Chooses this process's card. Call it before making any tensor there."""
    card_with(SelectsDevice).set_device(_index(device))


@contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    """Checks that `device` is this process's card."""
    backend_for(device)
    yield


def get_device_name(device: DeviceLike | None = None) -> str:
    return card_with(SelectsDevice).device_name(_index(device))


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, int]:
    return card_with(SelectsDevice).device_capability(_index(device))


class DeviceProperties(SimpleNamespace):
    """`name`, `major`, `minor`, `total_memory`, `multi_processor_count` and more, under PyTorch's names."""


def get_device_properties(device: DeviceLike | None = None) -> DeviceProperties:
    index, count = _index(device), device_count()
    if index >= count:
        raise ValueError(f"get_device_properties: there are cards 0 to {count - 1}, got {index}")
    return DeviceProperties(**card_with(DescribesDevice).device_properties(index))


def mem_get_info(device: DeviceLike | None = None) -> tuple[int, int]:
    """The card's free and total bytes, as its driver counts them."""
    return card_with(DescribesDevice, device).free_and_total_memory()


def Stream(device: DeviceLike | None = None, priority: int = 0) -> capabilities.Stream:
    """A lower `priority` runs sooner."""
    if priority:
        return card_with(OrdersStreams, device).new_stream(priority)
    return card_with(HasStreams, device).new_stream()


class Event(ABC):  # noqa: B024 - the backend's own class is what implements it
    """A place in a stream, with `record`, `wait`, `query`, `synchronize` and `elapsed_time`."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> Any:
        if interprocess or external:
            raise NotImplementedError(f"Event: interprocess and external must be False, got {interprocess}, {external}")
        return card_with(OrdersStreams).new_event(enable_timing, blocking)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return (cls is Event and hasattr(other, "cuda_event")) or NotImplemented


def current_stream(device: DeviceLike | None = None) -> capabilities.Stream:
    return card_with(HasStreams, device).current_stream()


def default_stream(device: DeviceLike | None = None) -> capabilities.Stream:
    return card_with(OrdersStreams, device).default_stream()


def set_stream(stream: capabilities.Stream | None) -> None:
    """From now on, this thread's work goes to that stream."""
    if stream is not None:
        card_with(OrdersStreams).set_stream(stream)


def stream(stream: capabilities.Stream | None) -> Any:
    """Inside `with`, this thread's work goes to that stream."""
    if stream is None:
        return nullcontext()
    backend = backend_for("cuda")
    return backend.as_stream(stream) if isinstance(backend, OrdersStreams) else stream


def memory_allocated(device: DeviceLike | None = None) -> int:
    return card_with(ReportsMemory, device).memory_figures().allocated if is_available() else 0


def max_memory_allocated(device: DeviceLike | None = None) -> int:
    return card_with(ReportsMemory, device).memory_figures().peak if is_available() else 0


def memory_reserved(device: DeviceLike | None = None) -> int:
    return card_with(ReportsMemory, device).memory_figures().reserved if is_available() else 0


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    card_with(ReportsMemory, device).reset_peak_memory()


def empty_cache() -> None:
    """Gives back the free memory that is kept for reuse: the card's, and the host's that is pinned."""
    if is_available():
        card_with(ReportsMemory).empty_cache()
        if pool := pool_of(get_backend("cuda")):
            pool.release()


def manual_seed(seed: int) -> None:
    """One generator serves every backend, so this is `minidl.manual_seed`."""
    ops.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: DeviceLike = "cuda") -> Tensor:
    return ops.get_rng_state()


def set_rng_state(new_state: Tensor, device: DeviceLike = "cuda") -> None:
    ops.set_rng_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    """One state, since a process has one card."""
    return [ops.get_rng_state()]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for state in new_states:
        ops.set_rng_state(state)


__getattr__ = missing_names(globals())
