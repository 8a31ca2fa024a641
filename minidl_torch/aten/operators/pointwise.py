"""Arithmetic, comparisons and the other operators that work element by element."""

from minidl import ops
from minidl.core.dtypes import Number
from minidl.ops.elementary import broadcast, cast
from minidl.tensor import Tensor
from minidl_torch.aten.table import Call, same_as, translates

# By the overloads that minidl's function of the same name covers.
_NAMESAKES = {
    "default": """
        abs neg sign sgn reciprocal sqrt rsqrt exp exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan atan2 sinh
        cosh tanh asinh acosh atanh sigmoid erf erfc floor ceil round trunc frac hypot logaddexp maximum minimum fmax
        fmin isnan isinf isposinf isneginf nan_to_num logical_and logical_or logical_xor logical_not bitwise_not
        addcmul addcdiv floor_divide
    """,
    "Tensor Scalar": """
        add sub rsub mul div remainder fmod eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor lerp masked_fill
    """,
    "default Tensor": "clamp clamp_min clamp_max",
    "Tensor_mode Scalar_mode": "div",
    "Tensor_Tensor Tensor_Scalar Scalar": "pow",
    "self": "where",
}

for _overloads, _names in _NAMESAKES.items():
    for _name in _names.split():
        same_as(getattr(ops, _name), " ".join(f"{_name}.{overload}" for overload in _overloads.split()))


@translates("fill.Tensor")
def _fill(call: Call, input: Tensor, value: Tensor) -> Tensor:
    return broadcast(cast(value, input.dtype), input.shape)


@translates("native_dropout_backward")
def _dropout_backward(call: Call, gradient: Tensor, kept: Tensor, scale: Number) -> Tensor:
    return gradient * kept * scale
