"""Dropout layers, which do nothing in `eval()` mode."""

from minidl.nn import functional as F
from minidl.nn.functional.dropout import require_probability
from minidl.nn.modules.module import FunctionLayer
from minidl.tensor import Tensor


class _DropoutNd(FunctionLayer):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        require_probability(p)
        super().__init__(p=p, inplace=inplace)

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input, self.p, self.training, self.inplace)


class Dropout(_DropoutNd, function=F.dropout):
    pass


class Dropout1d(_DropoutNd, function=F.dropout1d):
    pass


class Dropout2d(_DropoutNd, function=F.dropout2d):
    pass


class Dropout3d(_DropoutNd, function=F.dropout3d):
    pass
