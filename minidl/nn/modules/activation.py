"""Activation layers. Their formulas are in `nn.functional`."""

from typing import Any

from minidl.nn import functional as F
from minidl.nn import init
from minidl.nn.modules.module import FunctionLayer, Layer
from minidl.tensor import Tensor


class _Plain(FunctionLayer):
    def __init__(self) -> None:
        super().__init__()


class _InPlace(FunctionLayer):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class _AlongAxis(FunctionLayer):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__(dim=dim)


class ReLU(_InPlace, function=F.relu):
    pass


class ReLU6(_InPlace, function=F.relu6):
    pass


class SELU(_InPlace, function=F.selu):
    pass


class SiLU(_InPlace, function=F.silu):
    pass


class Mish(_InPlace, function=F.mish):
    pass


class Hardswish(_InPlace, function=F.hardswish):
    pass


class Hardsigmoid(_InPlace, function=F.hardsigmoid):
    pass


class Sigmoid(_Plain, function=F.sigmoid):
    pass


class Tanh(_Plain, function=F.tanh):
    pass


class LogSigmoid(_Plain, function=F.logsigmoid):
    pass


class Softsign(_Plain, function=F.softsign):
    pass


class Softmax(_AlongAxis, function=F.softmax):
    pass


class LogSoftmax(_AlongAxis, function=F.log_softmax):
    pass


class LeakyReLU(FunctionLayer, function=F.leaky_relu):
    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(negative_slope=negative_slope, inplace=inplace)


class ELU(FunctionLayer, function=F.elu):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha=alpha, inplace=inplace)


class CELU(FunctionLayer, function=F.celu):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha=alpha, inplace=inplace)


class GELU(FunctionLayer, function=F.gelu):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__(approximate=approximate)


class GLU(FunctionLayer, function=F.glu):
    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim=dim)


class Hardtanh(FunctionLayer, function=F.hardtanh):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(min_val=min_val, max_val=max_val, inplace=inplace)


class Softplus(FunctionLayer, function=F.softplus):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__(beta=beta, threshold=threshold)


class Threshold(FunctionLayer, function=F.threshold):
    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(threshold=threshold, value=value, inplace=inplace)


class PReLU(Layer):
    """A leaky ReLU whose slope is trained: one for all channels, or one for each."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None) -> None:
        super().__init__(num_parameters=num_parameters, init=init)
        self._add_parameter("weight", (num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)
