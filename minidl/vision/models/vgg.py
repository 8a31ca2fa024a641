"""VGG, with and without batch norm. Perceptual losses use its `features`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from minidl import nn
from minidl.tensor import Tensor
from minidl.vision.models.initialization import he_normal, initialize, small_normal
from minidl.vision.models.weights import Builder, Weights, WeightsEnum

_WIDTHS, _POOLED, _HIDDEN = (64, 128, 256, 512, 512), 7, 4096
_FROM_TIMM = {r"^pre_logits\.fc1": "classifier.0", r"^pre_logits\.fc2": "classifier.3", r"^head\.fc": "classifier.6"}


class VGG(nn.Module):
    def __init__(
        self, features: nn.Module, num_classes: int = 1000, init_weights: bool = True, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.features = features
        self.avgpool = nn.AdaptiveAvgPool2d((_POOLED, _POOLED))
        self.classifier = nn.Sequential()
        for inputs in (_WIDTHS[-1] * _POOLED**2, _HIDDEN):
            self.classifier.extend([nn.Linear(inputs, _HIDDEN), nn.ReLU(inplace=True), nn.Dropout(dropout)])
        self.classifier.append(nn.Linear(_HIDDEN, num_classes))
        if init_weights:
            initialize(self, nn.Conv2d, he_normal)
            initialize(self, nn.Linear, small_normal)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


def _vgg(depths: Sequence[int], batch_norm: bool, **options: Any) -> VGG:
    features, channels = nn.Sequential(), 3
    for depth, width in zip(depths, _WIDTHS, strict=True):
        for _ in range(depth):
            norm = [nn.BatchNorm2d(width)] if batch_norm else []
            features.extend([nn.Conv2d(channels, width, 3, padding=1), *norm, nn.ReLU(inplace=True)])
            channels = width
        features.append(nn.MaxPool2d(2, 2))
    return VGG(features, **options)


class VGG11_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/vgg11.tv_in1k")
    DEFAULT = IMAGENET1K_V1


class VGG11_BN_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/vgg11_bn.tv_in1k")
    DEFAULT = IMAGENET1K_V1


class VGG13_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/vgg13.tv_in1k")
    DEFAULT = IMAGENET1K_V1


class VGG13_BN_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/vgg13_bn.tv_in1k")
    DEFAULT = IMAGENET1K_V1


class VGG16_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/vgg16.tv_in1k")
    DEFAULT = IMAGENET1K_V1


class VGG16_BN_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/vgg16_bn.tv_in1k")
    DEFAULT = IMAGENET1K_V1


class VGG19_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/vgg19.tv_in1k")
    DEFAULT = IMAGENET1K_V1


class VGG19_BN_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/vgg19_bn.tv_in1k")
    DEFAULT = IMAGENET1K_V1


vgg11 = Builder(partial(_vgg, (1, 1, 2, 2, 2), False), VGG11_Weights, _FROM_TIMM)
vgg11_bn = Builder(partial(_vgg, (1, 1, 2, 2, 2), True), VGG11_BN_Weights, _FROM_TIMM)
vgg13 = Builder(partial(_vgg, (2, 2, 2, 2, 2), False), VGG13_Weights, _FROM_TIMM)
vgg13_bn = Builder(partial(_vgg, (2, 2, 2, 2, 2), True), VGG13_BN_Weights, _FROM_TIMM)
vgg16 = Builder(partial(_vgg, (2, 2, 3, 3, 3), False), VGG16_Weights, _FROM_TIMM)
vgg16_bn = Builder(partial(_vgg, (2, 2, 3, 3, 3), True), VGG16_BN_Weights, _FROM_TIMM)
vgg19 = Builder(partial(_vgg, (2, 2, 4, 4, 4), False), VGG19_Weights, _FROM_TIMM)
vgg19_bn = Builder(partial(_vgg, (2, 2, 4, 4, 4), True), VGG19_BN_Weights, _FROM_TIMM)
