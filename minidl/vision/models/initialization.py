"""How the models' layers start."""

from collections.abc import Callable
from functools import partial
from typing import Any

from minidl import nn
from minidl.tensor import Tensor

he_normal = partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu")
small_normal = partial(nn.init.normal_, std=0.01)


def initialize(model: nn.Module, kind: Any, fill: Callable[[Tensor], Any]) -> None:
    """Fills the weight of every layer of that kind, and zeroes its bias."""
    for layer in model.modules():
        if isinstance(layer, kind):
            fill(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
