"""The layers that the check runs, forward and backward. Their shapes lead a card's planner to each of its families."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import minidl.nn.functional as F
from minidl.core.dtypes import DType, bfloat16, float16, float32, float64
from minidl.core.primitives import Precision
from minidl.core.spec import Shape
from minidl.ops import cat
from minidl.tensor import Tensor


class Case(NamedTuple):
    """`function(x, *weights)`. Repeating x along its first axis repeats the result, as it does for a batch."""

    name: str
    function: Callable[..., Tensor]
    dtype: DType
    input: Shape
    weights: tuple[Shape, ...] = ()
    roundings: int = 2  # about how many, each of a typical value, a result may be off by
    precision: Precision = "highest"
    grows: bool = True  # whether x is repeated until the card is full


def _conv(name: str, dtype: DType, input: Shape, weight: Shape, stride: int = 1, **options: Any) -> Case:
    conv = (F.conv1d, F.conv2d, F.conv3d)[len(input) - 3]
    function = partial(conv, stride=stride, padding=weight[-1] // 2, groups=input[1] // weight[1])
    return Case(f"conv, {name}", function, dtype, input, (weight,), **options)


def _block(name: str, input: Shape, weight: Shape) -> Case:
    def block(x: Tensor, kernel: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        y = F.conv2d(x, kernel, padding="same", groups=input[1] // weight[1])
        return F.silu(F.batch_norm(y, None, None, gain + 1, bias, training=True) + x)

    return Case(f"conv and batch norm, {name}", block, bfloat16, input, (weight, weight[:1], weight[:1]), roundings=12)


def _linear(name: str, dtype: DType, rows: int, inputs: int, outputs: int, **options: Any) -> Case:
    return Case(f"linear, {name}", F.linear, dtype, (rows, inputs), ((outputs, inputs), (outputs,)), **options)


def _attention(name: str, dtype: DType, length: int, width: int, causal: bool) -> Case:
    def attend(x: Tensor) -> Tensor:
        query, key, value = x.reshape(-1, length, 3, 2, width).permute(2, 0, 3, 1, 4).unbind()
        return F.scaled_dot_product_attention(query, key, value, is_causal=causal).transpose(1, 2).flatten(2)

    return Case(f"attention, {name}", attend, dtype, (3 * length, 3 * 2 * width), roundings=24)


def _normed_softmax(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return F.log_softmax(F.layer_norm(x, x.shape[1:], gain + 1, bias), 1)


def _decoder(x: Tensor, kernel: Tensor, gain: Tensor) -> Tensor:
    y = F.silu(F.group_norm(F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), kernel), 4, gain + 1))
    return F.pixel_shuffle(F.interpolate(cat([x, y], 1), scale_factor=2, mode="bilinear"), 2)


def _sorted_sums(x: Tensor) -> Tensor:
    return x.sort(dim=1, stable=True).values.cumsum(1)


CASES = (
    _conv("wide", bfloat16, (3, 128, 14, 15), (256, 128, 3, 3)),
    _conv("wide and strided", float16, (3, 136, 17, 18), (136, 136, 3, 3), stride=2),
    _conv("wide in TF32", float32, (3, 128, 12, 11), (128, 128, 3, 3), precision="high"),
    _conv("small images", bfloat16, (3, 256, 5, 6), (256, 256, 3, 3)),
    _conv("a small batch", bfloat16, (2, 512, 7, 7), (256, 512, 3, 3), grows=False),
    _conv("pointwise", float16, (3, 96, 14, 13), (384, 96, 1, 1)),
    _conv("pointwise and thin", float16, (3, 24, 28, 27), (144, 24, 1, 1)),
    _conv("narrow", bfloat16, (3, 32, 28, 27), (32, 32, 3, 3)),
    _conv("narrow groups", float16, (3, 64, 28, 27), (64, 4, 3, 3), stride=2),
    _conv("narrow groups at stride 1", bfloat16, (3, 64, 28, 27), (64, 4, 3, 3)),
    _conv("stem", bfloat16, (3, 3, 64, 64), (64, 3, 7, 7), stride=2),
    _conv("stem on large images", float16, (3, 3, 224, 224), (64, 3, 7, 7), stride=2),
    _conv("depthwise", bfloat16, (3, 96, 28, 27), (96, 1, 3, 3), stride=2),
    _conv("depthwise 7x7", bfloat16, (3, 64, 42, 41), (64, 1, 7, 7)),
    _conv("depthwise and large", float16, (3, 32, 28, 28), (32, 1, 13, 13)),
    _conv("depthwise in 3-D", bfloat16, (3, 24, 6, 9, 10), (48, 1, 3, 3, 3)),
    _conv("odd channels", bfloat16, (3, 75, 14, 13), (91, 75, 3, 3)),
    _conv("full float32", float32, (3, 40, 200), (72, 40, 5)),
    _block("wide", (3, 128, 14, 13), (128, 128, 3, 3)),
    _block("narrow", (3, 32, 20, 21), (32, 32, 3, 3)),
    _linear("large", bfloat16, 291, 768, 1024),
    _linear("odd sizes", float16, 211, 333, 250),
    _linear("few rows", float16, 24, 4096, 256, grows=False),
    _linear("TF32", float32, 291, 256, 384, precision="high"),
    _linear("full float32", float32, 291, 256, 384),
    _linear("float64", float64, 291, 96, 160),
    _attention("64 wide", float16, 197, 64, causal=False),
    _attention("128 wide and causal", bfloat16, 300, 128, causal=True),
    Case("layer norm and softmax", _normed_softmax, float32, (37, 768), ((768,), (768,)), roundings=4),
    Case("max pool", partial(F.max_pool2d, kernel_size=3, stride=2, padding=1), bfloat16, (3, 40, 28, 27)),
    Case("pad, join and resize", _decoder, float32, (3, 16, 9, 10), ((16, 16, 3, 3), (16,)), roundings=4),
    Case("sort and scan", _sorted_sums, float32, (5, 3000)),
)
