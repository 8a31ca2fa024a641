"""The operations that a backend runs, as frozen data, each with its own shape and dtype rule."""

from minidl.core.primitives.arithmetic import (
    COMPARISONS,
    POINTWISE_OPS,
    REDUCE_OPS,
    Iota,
    Pointwise,
    RandomBits,
    Reduce,
)
from minidl.core.primitives.attention import Attention, AttentionGrad
from minidl.core.primitives.base import Primitive, View
from minidl.core.primitives.checking import Check
from minidl.core.primitives.collectives import Collective
from minidl.core.primitives.indexing import Gather, Nonzero, Scatter, Sort
from minidl.core.primitives.masks import PackBits, UnpackBits
from minidl.core.primitives.movement import Broadcast, Concat, Pad, Permute, Reshape, Slice
from minidl.core.primitives.pooling import MaxPool, MaxPoolGrad
from minidl.core.primitives.products import Conv, ConvInputGrad, ConvPass, ConvWeightGrad, Matmul, Precision
from minidl.core.primitives.resampling import Resample

__all__ = [
    "COMPARISONS",
    "POINTWISE_OPS",
    "REDUCE_OPS",
    "Attention",
    "AttentionGrad",
    "Broadcast",
    "Check",
    "Collective",
    "Concat",
    "Conv",
    "ConvInputGrad",
    "ConvPass",
    "ConvWeightGrad",
    "Gather",
    "Iota",
    "Matmul",
    "MaxPool",
    "MaxPoolGrad",
    "Nonzero",
    "PackBits",
    "Pad",
    "Permute",
    "Pointwise",
    "Precision",
    "Primitive",
    "RandomBits",
    "Reduce",
    "Resample",
    "Reshape",
    "Scatter",
    "Slice",
    "Sort",
    "UnpackBits",
    "View",
]
