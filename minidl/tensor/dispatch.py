"""`apply`: the one road from a tensor operation to a backend, a trace and the tape."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from minidl.autograd.anomaly import note_origin
from minidl.autograd.modes import modes
from minidl.autograd.nodes import PrimitiveNode
from minidl.core import dtypes
from minidl.core.backend import Backend
from minidl.core.dtypes import Number
from minidl.core.primitives import Broadcast, Permute, Pointwise, Primitive, Reshape, Slice
from minidl.core.registry import EMBEDDED, current_backend
from minidl.core.spec import Spec, check_shape
from minidl.core.switches import switches
from minidl.tensor import view_rules
from minidl.tensor.aliasing import mixed_backends
from minidl.tensor.declaration import Tensor
from minidl.tensor.storage import Storage, new_tensors
from minidl.tensor.strides import Strides, of_copy, of_foreign, of_result, row_major

_VIEWS = frozenset({Reshape, Permute, Broadcast, Slice})  # quicker than isinstance on an abstract class


@lru_cache(maxsize=8192)
def _infer(primitive: Primitive, *operands: Any) -> tuple[tuple[Spec, ...], Strides | None]:
    """The results' specs and strides. An operand is a number, a spec if it is row-major, or (spec, strides)."""
    if tuple not in map(type, operands):
        return primitive.infer(*operands), None
    pairs = [operand if type(operand) is tuple else (operand, None) for operand in operands]
    specs = primitive.infer(*[spec for spec, _ in pairs])
    given = [(spec.shape, strides or row_major(spec.shape)) if spec else None for spec, strides in pairs]
    return specs, of_result(primitive, specs[0].shape, given)


def with_host_scalars_moved(name: str, operands: Sequence[Any]) -> list[Any]:
    """Operands from several backends, brought to one. As in PyTorch, only 0-d tensors on the host go by themselves."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    fixed = [tensor._backend for tensor in tensors if tensor._spec.shape or tensor._backend.name != EMBEDDED]
    for backend in fixed:
        if backend is not fixed[0]:
            raise mixed_backends(name, fixed[0], backend)
    return [operand._moved(fixed[0]) if isinstance(operand, Tensor) else operand for operand in operands]


def apply(primitive: Primitive, *operands: Tensor | Number, backend: Backend | None = None) -> tuple[Tensor, ...]:
    """Runs or traces a primitive, and records it for backward. `backend` is for when no operand is a tensor."""
    if type(primitive) in _VIEWS:
        source: Any = operands[0]
        if type(primitive) is Reshape:
            return (source._take_view(view_rules.reshaped, primitive.shape),)
        return (source._take_view(view_rules.primitive, primitive),)
    tracer, recording = modes.tracer, False
    specs: list[Any] = []
    arguments: list[Any] = []
    edges = []
    for operand in operands:
        if isinstance(operand, Tensor):
            storage, view = operand._storage, operand._view
            if storage.backend is not backend:
                if backend is None:
                    backend = storage.backend
                elif type(primitive) is Pointwise:
                    return apply(primitive, *with_host_scalars_moved(primitive.name, operands))
                else:
                    raise mixed_backends(primitive.name, backend, storage.backend)
            strides = storage.strides if view is None else view.strides
            specs.append(operand._spec if strides is None else (operand._spec, strides))
            if tracer is None:
                arguments.append(storage.buffer if view is None else operand._buffer())
            edge = operand._edge if operand._base is None else operand._history()
            recording = recording or edge is not None
            edges.append(edge)
        else:
            specs.append(0)  # no result's spec depends on a number, so all share one cache entry
            arguments.append(operand)
            edges.append(None)
    result_specs, strides = _infer(primitive, *specs)
    if backend is None:
        backend = current_backend()
    if tracer is not None:
        results = tuple([storage.tensor() for storage in tracer.apply(primitive, operands, backend)])
    else:
        results = tuple(new_tensors(backend, result_specs, backend.run(primitive, *arguments)))
    if strides is not None:
        for result in results:
            result._storage.strides = strides
    if recording and modes.grad_enabled and result_specs[0].dtype.kind == "float":
        given = [operand._spec if isinstance(operand, Tensor) else operand for operand in operands]
        node = PrimitiveNode(primitive, edges, given, operands, results)
        for index, result in enumerate(results):
            if result._spec.dtype.kind == "float":
                result._edge = (node, index)
        if switches.detect_anomaly:
            note_origin(node, results)
    return results


def from_host(array: np.ndarray, backend: Backend | None = None, *, private: bool = False) -> Tensor:
    """A tensor with the array's values. A host backend may share its memory. Nothing else holds a `private` array."""
    backend = backend or current_backend()
    spec = Spec(check_shape("tensor", array.shape), dtypes.from_numpy(array.dtype))
    tracer, strides = modes.tracer, None
    if not array.flags.c_contiguous or 1 in array.shape:
        strides = of_foreign(array.shape, array.strides, array.itemsize)
        if backend.device_type != "cpu" or not array.flags.writeable:
            strides = of_copy(array.shape, strides)
    storage = Storage(backend, spec, backend.from_host(array))
    if backend.device_type == "cpu" and not private:
        storage.shared = True
    if tracer is not None:
        storage = tracer.constant(storage)
    return storage.tensor()._restride(strides)
