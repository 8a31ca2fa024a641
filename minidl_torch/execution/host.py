"""Programs on CPU tensors, by the NumPy backend."""

from typing import Any

import numpy as np
import torch

from minidl.core.registry import get_backend
from minidl.numpy_backend import dlpack
from minidl_cupy.compiler.layout import dense_layout, row_major
from minidl_torch.execution.card import Rehearsal
from minidl_torch.execution.request import Request
from minidl_torch.execution.stash import Place, Stash
from minidl_torch.execution.tensors import TORCH_DTYPES, stand_in, strides_like


def _array(tensor: torch.Tensor) -> np.ndarray:
    return dlpack.adopt(tensor.detach())  # `Tensor.numpy` would forbid resizing the storage for good


class HostExecutable:
    def __init__(self, request: Request) -> None:
        self.run, self.places = get_backend("numpy").compile(request.program), request.places
        self.outputs = list(zip(request.program.outputs, request.strides, strict=True))
        specs = tuple(value.spec for value in request.program.outputs[request.returned :])  # each is its own bundle
        places = tuple(Place(at, 0, dense_layout(spec, row_major(len(spec.shape)))) for at, spec in enumerate(specs))
        self.stashes = [] if request.stashed is None else [Stash(specs, places)]

    def rehearse(self, inputs: list[torch.Tensor], rehearsal: Rehearsal) -> list[Any]:
        """NumPy has nothing to compile, and tells its strides only by running."""
        return [
            stand_in(shape, strides or strides_like(shape, [0] * len(shape)), TORCH_DTYPES[dtype])
            for value, strides in self.outputs
            for shape, dtype in [value.spec]
        ] + self.stashes

    def __call__(self, inputs: list[torch.Tensor]) -> list[Any]:
        results = list(self.run(*map(_array, [*inputs, *(inputs[place.holder] for place in self.places)])))[::-1]
        inputs.clear()
        tensors: list[Any] = []
        for value, strides in self.outputs:
            (shape, dtype), result = value.spec, results.pop()
            if strides is None:
                strides = strides_like(shape, result.strides)
            tensors.append(torch.empty_strided(shape, strides, dtype=TORCH_DTYPES[dtype], device="cpu"))
            np.copyto(_array(tensors[-1]), result)
        return tensors + self.stashes
