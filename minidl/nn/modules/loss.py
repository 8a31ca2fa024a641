"""Loss and distance layers. Their formulas are in `nn.functional`."""

from typing import Any

from minidl.nn import functional as F
from minidl.nn.functional.arguments import reduction_of
from minidl.nn.modules.module import FunctionLayer
from minidl.tensor import Tensor


class _Loss(FunctionLayer):
    _settings: tuple[str, ...]

    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction_of(size_average, reduce, reduction))

    def _add_settings(self, **settings: Any) -> None:
        self.__dict__.update(settings, _settings=(*self._settings, *settings))

    def _add_weight(self, name: str, weight: Tensor | None) -> None:
        """A setting that is a buffer, so that it moves with the module."""
        self.register_buffer(name, weight)
        self._settings += (name,)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input, target)


class _WeightedLoss(_Loss):
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._add_weight("weight", weight)


class _PairLoss(_Loss):
    def __init__(
        self, margin: float = 0.0, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._add_settings(margin=margin)

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        return FunctionLayer.forward(self, input1, input2, target)


class L1Loss(_Loss, function=F.l1_loss):
    pass


class MSELoss(_Loss, function=F.mse_loss):
    pass


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss):
    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean", beta: float = 1.0
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._add_settings(beta=beta)


class HuberLoss(_Loss, function=F.huber_loss):
    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self._add_settings(delta=delta)


class CrossEntropyLoss(_WeightedLoss, function=F.cross_entropy):
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self._add_settings(ignore_index=ignore_index, label_smoothing=label_smoothing)


class NLLLoss(_WeightedLoss, function=F.nll_loss):
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self._add_settings(ignore_index=ignore_index)


class BCELoss(_WeightedLoss, function=F.binary_cross_entropy):
    pass


class BCEWithLogitsLoss(_Loss, function=F.binary_cross_entropy_with_logits):
    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._add_weight("weight", weight)
        self._add_weight("pos_weight", pos_weight)


class KLDivLoss(_Loss, function=F.kl_div):
    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._add_settings(log_target=log_target)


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
        super().__init__(size_average, reduce, reduction)
        self._add_settings(margin=margin, p=p, eps=eps, swap=swap)

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:  # type: ignore[override]
        return FunctionLayer.forward(self, anchor, positive, negative)


class MarginRankingLoss(_PairLoss, function=F.margin_ranking_loss):
    pass


class CosineEmbeddingLoss(_PairLoss, function=F.cosine_embedding_loss):
    pass


class CosineSimilarity(FunctionLayer, function=F.cosine_similarity):
    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__(dim=dim, eps=eps)


class PairwiseDistance(FunctionLayer, function=F.pairwise_distance):
    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__(p=p, eps=eps, keepdim=keepdim)
