"""ConvNeXt: depthwise 7 x 7 convolutions, each followed by a transformer's MLP."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from minidl import nn, ops
from minidl.tensor import Tensor
from minidl.vision.models.initialization import initialize
from minidl.vision.models.weights import Builder, Renaming, Weights, WeightsEnum
from minidl.vision.ops.layers import Conv2dNormActivation, MakeLayer, Permute, StochasticDepth

_EPSILON = 1e-6
_FROM_TIMM: Renaming = {
    r"^stem": "features.0",
    r"^stages\.(\d)\.downsample": lambda found: f"features.{2 * int(found[1])}",
    r"^stages\.(\d)\.blocks": lambda found: f"features.{2 * int(found[1]) + 1}",
    r"^head\.norm": "classifier.0",
    r"^head\.fc": "classifier.2",
    r"conv_dw": "block.0",
    r"norm": "block.2",
    r"mlp\.fc1": "block.3",
    r"mlp\.fc2": "block.5",
    r"gamma": "layer_scale",
}


class LayerNorm2d(nn.LayerNorm):
    """Over the channels of [N, C, H, W]."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class CNBlock(nn.Module):
    def __init__(self, dim: int, layer_scale: float, stochastic_depth_prob: float) -> None:
        super().__init__()
        mlp = nn.LayerNorm(dim, _EPSILON), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim)
        depthwise = nn.Conv2d(dim, dim, 7, padding=3, groups=dim)
        self.block = nn.Sequential(depthwise, Permute([0, 2, 3, 1]), *mlp, Permute([0, 3, 1, 2]))
        self.layer_scale = nn.Parameter(ops.full((dim, 1, 1), float(layer_scale)))
        self.stochastic_depth = StochasticDepth(stochastic_depth_prob, "row")

    def forward(self, input: Tensor) -> Tensor:
        return self.stochastic_depth(self.layer_scale * self.block(input)) + input


class CNBlockConfig(NamedTuple):
    """A stage. With `out_channels`, it ends by halving the image."""

    input_channels: int
    out_channels: int | None
    num_layers: int


class ConvNeXt(nn.Module):
    def __init__(
        self,
        block_setting: Sequence[CNBlockConfig],
        stochastic_depth_prob: float = 0.0,
        layer_scale: float = 1e-6,
        num_classes: int = 1000,
        block: MakeLayer | None = None,
        norm_layer: MakeLayer | None = None,
    ) -> None:
        super().__init__()
        norm, channels = norm_layer or partial(LayerNorm2d, eps=_EPSILON), block_setting[0].input_channels
        stem = Conv2dNormActivation(3, channels, 4, 4, 0, norm_layer=norm, activation_layer=None, bias=True)
        self.features = nn.Sequential(stem)
        count = sum(stage.num_layers for stage in block_setting)
        chances = (stochastic_depth_prob * at / max(count - 1, 1) for at in range(count))
        for channels, wider, depth in block_setting:
            blocks = [(block or CNBlock)(channels, layer_scale, next(chances)) for _ in range(depth)]
            self.features.append(nn.Sequential(*blocks))
            if wider is not None:
                self.features.append(nn.Sequential(norm(channels), nn.Conv2d(channels, wider, 2, stride=2)))
                channels = wider
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(norm(channels), nn.Flatten(1), nn.Linear(channels, num_classes))
        initialize(self, nn.Conv2d | nn.Linear, partial(nn.init.normal_, std=0.02))

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.avgpool(self.features(x)))


def _convnext(width: int, depth: int, **options: Any) -> ConvNeXt:
    stages = [(width, 2 * width, 3), (2 * width, 4 * width, 3), (4 * width, 8 * width, depth), (8 * width, None, 3)]
    return ConvNeXt([CNBlockConfig(*stage) for stage in stages], **options)


class ConvNeXt_Tiny_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None, 236)
    FB_IN1K = Weights("timm/convnext_tiny.fb_in1k", 256, "bicubic")
    DEFAULT = IMAGENET1K_V1


class ConvNeXt_Small_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None, 230)
    FB_IN1K = Weights("timm/convnext_small.fb_in1k", 256, "bicubic")
    DEFAULT = IMAGENET1K_V1


class ConvNeXt_Base_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None, 232)
    FB_IN1K = Weights("timm/convnext_base.fb_in1k", 256, "bicubic")
    DEFAULT = IMAGENET1K_V1


class ConvNeXt_Large_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None, 232)
    FB_IN1K = Weights("timm/convnext_large.fb_in1k", 256, "bicubic")
    DEFAULT = IMAGENET1K_V1


convnext_tiny = Builder(partial(_convnext, 96, 9, stochastic_depth_prob=0.1), ConvNeXt_Tiny_Weights, _FROM_TIMM)
convnext_small = Builder(partial(_convnext, 96, 27, stochastic_depth_prob=0.4), ConvNeXt_Small_Weights, _FROM_TIMM)
convnext_base = Builder(partial(_convnext, 128, 27, stochastic_depth_prob=0.5), ConvNeXt_Base_Weights, _FROM_TIMM)
convnext_large = Builder(partial(_convnext, 192, 27, stochastic_depth_prob=0.5), ConvNeXt_Large_Weights, _FROM_TIMM)
