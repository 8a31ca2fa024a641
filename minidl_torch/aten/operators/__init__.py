"""The rules, by kind of operator. Importing a module enters its rules in the table."""

from minidl_torch.aten.operators import (
    activations,
    attention,
    creation,
    indexing,
    losses,
    movement,
    normalization,
    numbers,
    pointwise,
    pooling,
    products,
    reductions,
    resampling,
    sampling,
)

__all__ = [
    "activations", "attention", "creation", "indexing", "losses", "movement", "normalization", "numbers", "pointwise",
    "pooling", "products", "reductions", "resampling", "sampling",
]  # fmt: skip
