"""Tensor itself, made of its bases: its place and strides, its conversions, and its moves between backends."""

from __future__ import annotations

import copy
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.tensor.dispatch import apply, from_host  # first: the gradient rules expect it to be loading

# isort: split
from minidl.autograd.modes import modes, no_grad
from minidl.autograd.nodes import TransferNode, ViewNode
from minidl.core import dtypes
from minidl.core.backend import Backend
from minidl.core.capabilities import OrdersStreams, SharesMemory
from minidl.core.dtypes import DType
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.primitives import Pointwise
from minidl.core.registry import EMBEDDED, get_backend
from minidl.namespaces import missing
from minidl.ops.methods import TensorMethods
from minidl.tensor import devices, formats, strides, transfers
from minidl.tensor.devices import DeviceLike, backend_for
from minidl.tensor.gradients import Differentiable
from minidl.tensor.printing import format_tensor
from minidl.tensor.size import Size
from minidl.tensor.storage import Storage


class Tensor(Differentiable, TensorMethods):
    """An array on some backend, with PyTorch's methods.

    `Tensor(other)` is on the memory of another tensor, `Tensor(data)` copies data as float32, and `Tensor(2, 3)` has
    that shape. `minidl.tensor` is the usual way to make one.
    """

    __array_priority__ = 1000  # so that `array * tensor` asks the tensor
    _OWN_ATTRIBUTES = frozenset(
        {
            "_storage",
            "_view",
            "_spec",
            "_counter",
            "_edge",
            "_base",
            "_base_edge",
            "_untracked",
            "_viewed",
            "_leaf",
            "_grad",
        }
    )

    def __init__(self, *data: Any, device: DeviceLike | None = None) -> None:
        if len(data) == 1 and isinstance(data[0], Tensor):
            source = data[0] if device is None else data[0].to(device)
        else:
            if len(data) == 1 and not isinstance(data[0], int | np.integer | Size):
                with no_grad():  # or a loss in a list would refuse to be read
                    array = np.array(data[0], np.float32)
            else:
                array = np.zeros(data[0] if len(data) == 1 else data or 0, np.float32)
            source = from_host(array, backend_for(device), private=True)
        self._storage, self._view, self._spec = source._storage, source._view, source._spec
        self._counter, self._edge, self._base = source._counter, None, None

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> Any:
            raise missing(f"{type(self).__name__!r} object", name, () if name.startswith("_") else dir(type(self)))

    __hash__ = object.__hash__  # by identity, although `==` compares elements

    @property
    def device(self) -> devices.device:
        return devices.device(self._storage.backend)

    @property
    def is_cuda(self) -> bool:
        return self._storage.backend.device_type == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self._storage.backend.device_type == "cpu"

    @property
    def is_xpu(self) -> bool:
        return self._storage.backend.device_type == "xpu"

    @property
    def layout(self) -> formats.layout:
        return formats.strided

    @property
    def is_sparse(self) -> bool:
        return False

    def stride(self, dim: int | None = None) -> Any:
        """The strides that PyTorch would have. How the backend lays out its memory is its own affair."""
        return self._layout.strides if dim is None else self._of_axis(self._layout.strides, dim)

    def is_contiguous(self, memory_format: formats.memory_format | None = None) -> bool:
        """What PyTorch would say, going by `stride()`."""
        shape, own = self._spec.shape, (self._view or self._storage).strides
        if memory_format is None:
            return own is None or strides.is_contiguous(shape, own)
        format = strides.checked_format("is_contiguous", memory_format, formats.contiguous_format, len(shape))
        return memory_format in (format, formats.preserve_format) and strides.is_contiguous(shape, own, format)

    def _strides_of_copy(self, format: formats.memory_format = formats.preserve_format) -> strides.Strides | None:
        own = (self._view or self._storage).strides
        return (
            None
            if own is None and format is formats.preserve_format
            else strides.of_copy(self._spec.shape, own, format)
        )

    def _cast(self, dtype: DType) -> Tensor:
        return self if self._spec.dtype is dtype else apply(Pointwise("cast", dtype), self)[0]

    def _moved(self, backend: Backend, non_blocking: bool = False) -> Tensor:
        source = self._storage.backend
        if backend is source:
            return self
        if modes.tracer is not None:
            modes.tracer.cut(f"moving a tensor from {source.name!r} to {backend.name!r}", self._storage)
        storage = None
        if source.name == EMBEDDED and backend.device_type != "cpu":
            storage = Storage(
                backend, self._spec, transfers.upload(backend, self._buffer(), self._storage, non_blocking)
            )
        elif non_blocking and backend.name == EMBEDDED:
            storage = transfers.download(source, self._spec, self._buffer())
        if storage is None:
            array = source.to_host(self._buffer())
            if source.device_type == backend.device_type:  # both might use the array's memory as it is
                array = array.copy()
            storage = Storage(backend, self._spec, backend.from_host(array))
        edge = self._history() if modes.grad_enabled else None
        return storage.tensor(edge=edge and (TransferNode(edge, source), 0))._restride(self._strides_of_copy())

    def to(
        self,
        *args: Any,
        device: DeviceLike | None = None,
        dtype: DType | type | None = None,
        non_blocking: bool = False,
        copy: bool = False,
        memory_format: formats.memory_format | None = None,
    ) -> Tensor:
        """This tensor on a device, in a dtype, or both, or like another tensor. Itself, if it is so already."""
        flags = [arg for arg in args if isinstance(arg, bool)]  # non_blocking, then copy
        for arg in args:
            if isinstance(arg, Tensor):
                device, dtype = arg._backend, arg.dtype
            elif isinstance(arg, DType | type):
                dtype = arg
            elif arg is not None and not isinstance(arg, bool):
                device = arg
        if isinstance(dtype, type):
            dtype = dtypes.FOR_PYTHON_TYPES.get(dtype, dtype)
        if dtype is not None and not isinstance(dtype, DType):
            raise DTypeError(f"to: dtype must be a minidl dtype such as minidl.float32, got {dtype!r}")
        result = self if device is None else self._moved(backend_for(device), non_blocking or any(flags[:1]))
        result = result if dtype is None else result._cast(dtype)
        if memory_format is None and not copy and len(flags) < 2:
            return result
        return self._converted("to", result, memory_format, copy or any(flags[1:]))

    def _converted(self, name: str, result: Tensor, memory_format: object, copy: bool = False) -> Tensor:
        """Ends a conversion of this tensor to `result`, which may be the tensor itself."""
        if memory_format is None and not copy:
            return result
        format = strides.checked_format(name, memory_format, formats.preserve_format, self.ndim)
        if result is not self:
            return result._restride(self._strides_of_copy(format))
        if copy or format not in (formats.preserve_format, strides.suggested_format(self._spec.shape, self._strides)):
            return self._lazy_copy(self._strides_of_copy(format))
        return self

    def cuda(
        self,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        memory_format: formats.memory_format | None = None,
    ) -> Tensor:
        moved = self._moved(backend_for("cuda" if device is None else device), non_blocking)
        return self._converted("cuda", moved, memory_format)

    def cpu(self, memory_format: formats.memory_format | None = None) -> Tensor:
        return self._converted("cpu", self._moved(get_backend(EMBEDDED)), memory_format)

    def record_stream(self, stream: Any) -> None:
        """Keeps this memory from reuse until `stream` has done what it holds when the tensor is freed."""
        backend = self._backend
        if not isinstance(backend, OrdersStreams):
            raise NotImplementedError(f"record_stream: the {backend.name!r} backend has no streams")
        if modes.tracer is not None:
            modes.tracer.cut("record_stream()", self._storage)
        backend.record_stream(self._storage.buffer, stream)

    def pin_memory(self, device: DeviceLike | None = None) -> Tensor:
        """A copy in page-locked memory. Itself, if it is there already, or is on a card, or if there is no card."""
        pool = transfers.default_pool() if self._backend.name == EMBEDDED else None
        if pool is None or self.is_pinned():
            return self
        edge = self._history() if modes.grad_enabled else None
        storage = transfers.pin(pool, self._spec, self._buffer(), self._strides_of_copy())
        return storage.tensor(edge=edge and (ViewNode(edge, ()), 0))

    def is_pinned(self, device: DeviceLike | None = None) -> bool:
        if self._backend.name != EMBEDDED:
            return False
        if modes.tracer is not None:
            modes.tracer.cut("pinned memory", self._storage)
        return transfers.is_page_locked(self._storage)

    def _receives(self, other: Tensor) -> bool:
        """Starts `copy_` from a card straight into this tensor's memory, if nothing else has to be done."""
        tracked = modes.grad_enabled and (self.requires_grad or other.requires_grad)
        if tracked or modes.tracer is not None or self._view is not None or self._spec != other._spec:
            return False
        started = transfers.download_into(self._storage, other._backend, other._buffer())
        self._counter.version += started
        return started

    def _to_host(self, purpose: str = "reading a tensor's values") -> np.ndarray:
        """The values, for reading only."""
        if modes.tracer is not None:
            modes.tracer.cut(purpose, self._storage)
        return self._storage.backend.to_host(self._buffer())

    def _share(self, name: str) -> None:
        if modes.tracer is not None:
            modes.tracer.cut(name)
        if self.requires_grad and modes.grad_enabled:
            raise RuntimeError(f"can't call {name} on a tensor that requires grad; call detach() first")
        storage = self._storage
        if self.is_cpu and not storage.shared:  # now that the layout shows, views must alias as their strides say
            array = storage.backend.to_host(storage.buffer)
            if (arranged := _arranged(array, storage.strides)) is not array:
                storage.replace(storage.backend.from_host(arranged))
        storage.share()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """An array on this tensor's memory. With `force`, the tensor is detached and brought to the host first."""
        if force:
            return self.detach().cpu().numpy()
        if not self.is_cpu:
            raise TypeError(f"can't convert a tensor on {self.device} to numpy; call .cpu() first")
        self._share("numpy()")
        return self._to_host()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def _sharing_backend(self) -> SharesMemory:
        backend = self._storage.backend
        if not isinstance(backend, SharesMemory):
            raise BufferError(f"the {backend.name!r} backend has no DLPack support; use .cpu()")
        return backend

    def __dlpack__(self, **options: Any) -> Any:
        backend = self._sharing_backend()
        self._share("__dlpack__()")
        return backend.to_dlpack(self._buffer(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._sharing_backend().dlpack_device()

    def _values(self, purpose: str) -> np.ndarray:
        array = self._to_host(purpose)
        return array.astype(np.float32) if self._spec.dtype is dtypes.bfloat16 else array

    def _only_value(self, purpose: str) -> Any:
        if self.numel() != 1:
            raise ShapeError(f"{purpose} needs a tensor with one element, and is ambiguous for shape {self.shape}")
        return self._values(purpose).item()

    def item(self) -> Any:
        return self._only_value("item()")

    def tolist(self) -> Any:
        return self._values("tolist()").tolist()

    def __bool__(self) -> bool:
        return bool(self._only_value("a Python branch on a tensor"))

    def __int__(self) -> int:
        return int(self._only_value("int()"))

    def __float__(self) -> float:
        return float(self._only_value("float()"))

    def __index__(self) -> int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError(f"only an integer tensor of one element is an index, got {self.dtype.name} {self.shape}")
        return operator.index(self._only_value("using a tensor as a Python integer"))

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if not self._spec.shape else object.__format__(self, specification)

    def __repr__(self) -> str:
        return format_tensor(self)

    def _user_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._OWN_ATTRIBUTES}

    def __copy__(self) -> Tensor:
        return _rebuild(type(self), self, self.requires_grad, self._user_attributes())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("deepcopy: only leaf tensors can be copied; use detach() or clone()")
        if id(self._storage) not in memo:  # tensors on one storage are on one storage afterwards
            with no_grad():
                memo[id(self._storage)] = self._storage.tensor()._lazy_copy(self._storage.strides)._storage
        data = memo[id(self._storage)].tensor(self._view, self._spec)
        result = memo[id(self)] = _rebuild(type(self), data, self.requires_grad, {})
        vars(result).update(copy.deepcopy(self._user_attributes(), memo))
        result._grad = copy.deepcopy(self.grad, memo)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        array = np.array(self._to_host("pickling a tensor"), order="C")
        state = (type(self), array, self._backend.name, self.requires_grad, self._user_attributes())
        own = self._strides_of_copy() if self._layout.overlaps else self._strides
        return _unpickle, state if own is None else (*state, own)


def _rebuild(kind: type[Tensor], data: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    tensor = object.__new__(kind)
    Tensor.__init__(tensor, data)
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


def _arranged(array: np.ndarray, wanted: strides.Strides | None) -> np.ndarray:
    """The array, or a copy of it, dense and with its axes in the order of those strides."""
    wanted = strides.of_copy(array.shape, wanted)
    order = range(array.ndim) if wanted is None else strides.memory_order(wanted)
    turned = array.transpose(order)
    return array if turned.flags.c_contiguous else turned.copy().transpose(np.argsort(order))


def _unpickle(
    kind: type[Tensor],
    array: np.ndarray,
    backend: str,
    requires_grad: bool,
    attributes: dict[str, Any],
    strides: strides.Strides | None = None,
) -> Tensor:
    data = from_host(np.require(_arranged(array, strides), requirements="W"), get_backend(backend))
    return _rebuild(kind, data._restride(strides), requires_grad, attributes)
