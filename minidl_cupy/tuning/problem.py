"""What is to be computed, as plain data."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.geometry import ConvGeometry
from minidl.core.primitives import Precision
from minidl.core.spec import Shape
from minidl_cupy.device.headers import Scope
from minidl_cupy.device.kernel import Fields, Pointer
from minidl_cupy.tuning.cost import Cost, CostModel

Pass = Literal["forward", "input_grad", "weight_grad"]
PartialOrder = Literal["channels_last", "spatial_last"]

PASSES: tuple[Pass, ...] = ("forward", "input_grad", "weight_grad")
PARTIAL_ORDERS: tuple[PartialOrder, ...] = ("channels_last", "spatial_last")

# The buffers that a plan's launches name. All are dense, channels-last and aligned to 16 bytes. In the gradient
# passes "output" is the output's gradient, and the result takes the place of "input" or "weight".
INPUT, WEIGHT, OUTPUT, BIAS, WORKSPACE = map(Pointer, ("input", "weight", "output", "bias", "workspace"))

_ROLES: dict[Pass, tuple[Pointer, Pointer, Pointer]] = {
    "forward": (INPUT, WEIGHT, OUTPUT),
    "input_grad": (OUTPUT, WEIGHT, INPUT),
    "weight_grad": (INPUT, OUTPUT, WEIGHT),
}


@dataclass(frozen=True)
class Problem:
    conv_pass: Pass
    geometry: ConvGeometry
    dtype: DType
    precision: Precision = "high"
    splits: int | None = None  # of the weight gradient's K; None leaves it to the plan
    partial_order: PartialOrder = "channels_last"

    @property
    def operands(self) -> tuple[Pointer, Pointer]:
        return _ROLES[self.conv_pass][:2]

    @property
    def result(self) -> Pointer:
        return _ROLES[self.conv_pass][2]

    def shape_of(self, buffer: Pointer) -> Shape:
        geometry = self.geometry
        shapes = {INPUT: geometry.input_shape, WEIGHT: geometry.weight_shape, OUTPUT: geometry.output_shape}
        leading, channels, *spatial = shapes[buffer]
        return (leading, *spatial, channels)

    def size_of(self, buffer: Pointer) -> int:
        return math.prod(self.shape_of(buffer))

    @property
    def sizes(self) -> dict[Pointer, int]:
        return {buffer: self.size_of(buffer) for buffer in (INPUT, WEIGHT, OUTPUT)}

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values()) * self.dtype.itemsize

    @property
    def moved_bytes(self) -> int:
        """Less than `nbytes` where a stride skips pixels, which need no reading."""
        if self.result == INPUT:
            return self.nbytes
        read = math.prod(min(axis.input, axis.output * axis.kernel) for axis in self.geometry.window.axes)
        skipped = self.size_of(INPUT) - self.geometry.batch * read * self.geometry.in_channels
        return self.nbytes - skipped * self.dtype.itemsize

    @property
    def is_empty(self) -> bool:
        return not all(self.sizes.values())

    @property
    def allows_tensor_cores(self) -> bool:
        return self.dtype.itemsize == 2 or (self.dtype is dtypes.float32 and self.precision == "high")


class Epilogue(NamedTuple):
    """A functor with the interface of epilogue.cuh, for the forward pass or the input gradient."""

    type: Scope
    params: Fields  # its members
    gathers_statistics: bool = False
    operations: int = 0  # about how many instructions it spends on an element
    fetches: bool = False  # whether it loads anything for each pixel
    samples: int = 1  # equal runs of the pixels, whose statistics are kept apart: slot s has those of run s % samples

    def cost(self, cost: CostModel) -> Cost:
        """Of some unit of its work, beyond a plain store, by a model that has these three features."""
        return cost(operation=self.operations, statistic=self.gathers_statistics, fetch=self.fetches)

    @property
    def is_fused(self) -> bool:
        """Whether it does more than add a bias, and so needs registers of its own."""
        return self.operations > 0 or not self.type.name.startswith("StoreEpilogue<")
