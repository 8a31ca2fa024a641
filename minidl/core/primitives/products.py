"""Matrix products and the three convolution passes. Sums are float32 (float64 for float64), rounded once."""

from typing import Literal

from minidl.core.errors import ShapeError
from minidl.core.geometry import ConvGeometry
from minidl.core.primitives.base import Primitive, common_float_dtype, require_shape, with_fields
from minidl.core.spec import Shape, Spec

# "high" lets float32 operands be rounded to TF32. It means nothing for other dtypes.
Precision = Literal["highest", "high"]


@with_fields
class Matmul(Primitive):
    """[..., M, K] times [..., K, N], with equal leading axes."""

    precision: Precision = "highest"

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        left, right = operands
        dtype = common_float_dtype("matmul", left=left, right=right)
        if min(len(left.shape), len(right.shape)) < 2 or right.shape[:-1] != (*left.shape[:-2], left.shape[-1]):
            raise ShapeError(f"matmul: needs shapes [..., M, K] and [..., K, N], got {left.shape} and {right.shape}")
        return (Spec((*left.shape[:-1], right.shape[-1]), dtype),)


@with_fields
class ConvPass(Primitive):
    """One of the three passes over a geometry. The gradients of each are the other two."""

    geometry: ConvGeometry
    precision: Precision = "high"

    def _check(self, operands: tuple[Spec, ...], result: Shape, **shapes: Shape) -> tuple[Spec, ...]:
        name = f"conv{self.geometry.window.rank}d"
        if not 2 <= len(operands) <= len(shapes):
            raise TypeError(f"{self.name}: takes ({', '.join(shapes)}), got {len(operands)} operands")
        given = dict(zip(shapes, operands, strict=False))
        for label, spec in given.items():
            require_shape(name, label, spec, shapes[label])
        return (Spec(result, common_float_dtype(name, **given)),)


class Conv(ConvPass):
    """(input, weight) or (input, weight, bias) -> output."""

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        shapes = self.geometry
        bias = (shapes.out_channels,)
        return self._check(
            operands, shapes.output_shape, input=shapes.input_shape, weight=shapes.weight_shape, bias=bias
        )


class ConvInputGrad(ConvPass):
    """(output gradient, weight) -> input gradient. With a bias as third operand it is a transposed convolution."""

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        shapes = self.geometry
        bias = (shapes.in_channels,)
        return self._check(
            operands, shapes.input_shape, input=shapes.output_shape, weight=shapes.weight_shape, bias=bias
        )


class ConvWeightGrad(ConvPass):
    """(input, output gradient) -> weight gradient."""

    def infer(self, *operands: Spec) -> tuple[Spec, ...]:
        shapes = self.geometry
        return self._check(operands, shapes.weight_shape, input=shapes.input_shape, gradient=shapes.output_shape)
