"""A convolution's forward and backward pass, each one program, for operands of given shapes, strides and dtypes."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from minidl.core import dtypes
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.geometry import conv_geometry
from minidl.core.primitives import Conv, ConvInputGrad, ConvWeightGrad, Pointwise, Precision, Primitive, Reduce, Reshape
from minidl.core.program import Node, Program, Value, make_node
from minidl.core.spec import Spec
from minidl.nn.functional.convolution import transposed_pass
from minidl_torch.aten import precisions
from minidl_torch.conversion.results import Settings, empty_gradients, empty_output, memory_format
from minidl_torch.execution import Executable, executable
from minidl_torch.execution.prebound import prebound
from minidl_torch.execution.tensors import TORCH_DTYPES

FLOATS = {TORCH_DTYPES[dtype]: dtype for dtype in dtypes.FLOATS}

_MAX_SIGNATURES = 4096


class _Nodes(list[Node]):
    def add(self, primitive: Primitive, *operands: Value) -> Value:
        self.append(make_node(primitive, *operands))
        return self[-1].results[0]

    def cast(self, value: Value, dtype: dtypes.DType) -> Value:
        return value if value.spec.dtype is dtype else self.add(Pointwise("cast", dtype), value)


class Passes:
    """The operands are meta tensors. They are cast to `dtype`, as autocast would cast them."""

    def __init__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.input, self.weight, self.bias, self.settings, self.device = input, weight, bias, settings, device
        stride, padding, dilation, transposed, output_padding, groups = settings
        name, shapes = f"conv{'_transpose' * transposed}{input.ndim - 2}d", (tuple(input.shape), tuple(weight.shape))
        if transposed:
            geometry = transposed_pass(
                name, *shapes, "high", groups, stride, padding, output_padding, dilation
            ).geometry
        else:
            geometry = conv_geometry(name, *shapes, stride, padding, dilation, groups)
        self.geometry, self.dtype = geometry, FLOATS[dtype]
        self.layout = memory_format(input, weight, settings, device)
        self.output = empty_output(input, weight, settings, self.layout)
        self.cast = [at for at, tensor in enumerate((input, weight)) if tensor.dtype is not dtype]
        self._rounds = dtype is torch.float32  # to TF32, if PyTorch's switch allows
        self._executables: dict[tuple[Any, Precision], Callable[[list[Tensor]], list[Tensor]]] = {}

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None, keeps_casts: bool = False) -> list[Tensor]:
        """The output and, if they are to be kept, the casts of the operands in `cast`."""
        key = (keeps_casts, precisions().conv if self._rounds else "high")
        run = self._executables.get(key) or self._executables.setdefault(key, prebound(self._make_forward(*key)))
        return run([input, weight] if bias is None else [input, weight, bias])

    def backward(self, grad: Tensor, input: Tensor, weight: Tensor, wanted: tuple[bool, ...]) -> list[Tensor]:
        """The wanted gradients, of input, weight and bias, each in its own dtype. The operands are cast already."""
        key = (wanted, precisions().conv if self._rounds else "high")
        run = self._executables.get(key) or self._executables.setdefault(key, prebound(self._make_backward(*key)))
        return run([grad, input, weight])

    def _make_forward(self, keeps_casts: bool, precision: Precision) -> Executable:
        given = (tensor for tensor in (self.input, self.weight, self.bias) if tensor is not None)
        nodes, inputs = _Nodes(), tuple(Value(Spec(tuple(tensor.shape), FLOATS[tensor.dtype])) for tensor in given)
        operands = [nodes.cast(value, self.dtype) for value in inputs]
        output = nodes.add((ConvInputGrad if self.settings.transposed else Conv)(self.geometry, precision), *operands)
        kept = [operands[at] for at in self.cast if keeps_casts]
        program = Program(inputs, tuple(nodes), (output, *kept))
        return executable(program, self.device, [self.output.stride(), *[None] * len(kept)])

    def _make_backward(self, wanted: tuple[bool, ...], precision: Precision) -> Executable:
        inputs = tuple(
            Value(Spec(tuple(tensor.shape), self.dtype)) for tensor in (self.output, self.input, self.weight)
        )
        (grad, input, weight), transposed, nodes, outputs = inputs, self.settings.transposed, _Nodes(), []
        if wanted[0]:
            product = nodes.add((Conv if transposed else ConvInputGrad)(self.geometry, precision), grad, weight)
            outputs.append(nodes.cast(product, FLOATS[self.input.dtype]))
        if wanted[1]:
            product = nodes.add(
                ConvWeightGrad(self.geometry, precision), *((grad, input) if transposed else (input, grad))
            )
            outputs.append(nodes.cast(product, FLOATS[self.weight.dtype]))
        if wanted[2]:
            dtype = self.dtype if self.bias is None else FLOATS[self.bias.dtype]
            sums = nodes.add(Reduce("sum", (0, *range(2, self.input.ndim)), dtype), grad)
            outputs.append(nodes.add(Reshape((self.output.shape[1],)), sums))
        strides = [
            item.stride() for item in empty_gradients(self.input, self.weight, self.settings, self.layout, wanted)
        ]
        return executable(Program(inputs, tuple(nodes), tuple(outputs)), self.device, strides)


def _meta(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype not in FLOATS:
        raise DTypeError(f"convolution: takes {', '.join(map(str, FLOATS))}, got {dtype}")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


@lru_cache(maxsize=_MAX_SIGNATURES)
def _passes(
    input: Any, weight: Any, bias: Any, settings: tuple[Any, ...], device: torch.device, dtype: torch.dtype
) -> Passes:
    rank, named = len(weight[0]) - 2, Settings(*settings)
    if len(input[0]) != rank + 2:
        raise ShapeError(f"convolution: weight {tuple(weight[0])} needs {rank + 2} input axes, got {tuple(input[0])}")
    for label in ("stride", "padding", "dilation", "output_padding"):
        if len(values := getattr(named, label)) != rank:
            raise ShapeError(f"convolution: {label} needs a value for each of {rank} spatial axes, got {values}")
    return Passes(_meta(*input), _meta(*weight), bias and _meta(*bias), named, device, dtype)


def passes_for(
    input: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple[Any, ...], dtype: torch.dtype
) -> Passes:
    """`settings` are the fields of `Settings`, with tuples for sequences."""
    return _passes(
        (input.shape, input.stride(), input.dtype),
        (weight.shape, weight.stride(), weight.dtype),
        None if bias is None else (bias.shape, bias.stride(), bias.dtype),
        settings,
        input.device,
        dtype,
    )
