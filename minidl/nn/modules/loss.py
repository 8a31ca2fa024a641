"""Loss and distance layers. Their formulas are in `nn.functional`."""

from typing import Any

from minidl.nn import functional as F
from minidl.nn.functional.arguments import reduction_of
from minidl.nn.modules.module import FunctionLayer
from minidl.tensor import Tensor

WEIGHTS = ("weight", "pos_weight")


class _Loss(FunctionLayer):
    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean", **settings: Any
    ) -> None:
        super().__init__(reduction=reduction_of(size_average, reduce, reduction), **settings)
        for name in WEIGHTS:
            if name in settings:  # as buffers, so that they move with the module
                self.register_buffer(name, self.__dict__.pop(name))


class L1Loss(_Loss, function=F.l1_loss):
    pass


class MSELoss(_Loss, function=F.mse_loss):
    pass


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss):
    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean", beta: float = 1.0
    ) -> None:
        super().__init__(size_average, reduce, reduction, beta=beta)


class HuberLoss(_Loss, function=F.huber_loss):
    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction, delta=delta)


class CrossEntropyLoss(_Loss, function=F.cross_entropy):
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            size_average, reduce, reduction, weight=weight, ignore_index=ignore_index, label_smoothing=label_smoothing
        )


class NLLLoss(_Loss, function=F.nll_loss):
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, weight=weight, ignore_index=ignore_index)


class BCELoss(_Loss, function=F.binary_cross_entropy):
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, weight=weight)


class BCEWithLogitsLoss(_Loss, function=F.binary_cross_entropy_with_logits):
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction, weight=weight, pos_weight=pos_weight)


class KLDivLoss(_Loss, function=F.kl_div):
    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        super().__init__(size_average, reduce, reduction, log_target=log_target)


class TripletMarginLoss(_Loss, function=F.triplet_margin_loss):
    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction, margin=margin, p=p, eps=eps, swap=swap)


class CosineSimilarity(FunctionLayer, function=F.cosine_similarity):
    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__(dim=dim, eps=eps)


class PairwiseDistance(FunctionLayer, function=F.pairwise_distance):
    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__(p=p, eps=eps, keepdim=keepdim)
