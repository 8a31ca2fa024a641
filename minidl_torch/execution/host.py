"""Programs on CPU tensors, by the NumPy backend."""

from collections.abc import Sequence

import numpy as np
import torch

from minidl.core.program import Program
from minidl.core.registry import get_backend
from minidl.numpy_backend import dlpack
from minidl_torch.execution.card import Rehearsal
from minidl_torch.execution.tensors import TORCH_DTYPES, Strides, stand_in, strides_like


def _array(tensor: torch.Tensor) -> np.ndarray:
    return dlpack.adopt(tensor.detach())  # `Tensor.numpy` would forbid resizing the storage for good


class HostExecutable:
    def __init__(self, program: Program, strides: Sequence[Strides | None]) -> None:
        self.run = get_backend("numpy").compile(program)
        self.outputs = list(zip(program.outputs, strides, strict=True))

    def rehearse(self, inputs: list[torch.Tensor], rehearsal: Rehearsal) -> list[torch.Tensor]:
        """NumPy has nothing to compile, and tells its strides only by running."""
        return [
            stand_in(shape, strides or strides_like(shape, [0] * len(shape)), TORCH_DTYPES[dtype])
            for value, strides in self.outputs
            for shape, dtype in [value.spec]
        ]

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        results = list(self.run(*map(_array, inputs)))[::-1]
        inputs.clear()
        tensors = []
        for value, strides in self.outputs:
            (shape, dtype), result = value.spec, results.pop()
            if strides is None:
                strides = strides_like(shape, result.strides)
            tensors.append(torch.empty_strided(shape, strides, dtype=TORCH_DTYPES[dtype], device="cpu"))
            np.copyto(_array(tensors[-1]), result)
        return tensors
