"""MobileNet V2 and V3, which are made of inverted residual blocks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from minidl import nn
from minidl.nn import functional as F
from minidl.tensor import Tensor
from minidl.vision.models.initialization import he_normal, initialize, small_normal
from minidl.vision.models.weights import Builder, Renaming, Weights, WeightsEnum
from minidl.vision.ops.layers import Conv2dNormActivation, MakeLayer, SqueezeExcitation

# Expansion, channels, blocks, and the first block's stride.
_V2_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
_V2_FROM_TIMM: Renaming = {
    r"^conv_stem": "features.0.0",
    r"^bn1": "features.0.1",
    r"^conv_head": "features.18.0",
    r"^bn2": "features.18.1",
    r"^classifier": "classifier.1",
    r"^blocks\.0\.0\.conv_dw": "features.1.conv.0.0",  # the first block does not expand
    r"^blocks\.0\.0\.conv_pw": "features.1.conv.1",
    r"^blocks\.0\.0\.bn2": "features.1.conv.2",
    r"^blocks\.(\d)\.(\d)": lambda at: (
        f"features.{1 + sum(row[2] for row in _V2_STAGES[: int(at[1])]) + int(at[2])}.conv"
    ),
    r"conv_pwl": "2",
    r"conv_pw": "0.0",
    r"conv_dw": "1.0",
    r"bn1": "0.1",
    r"bn2": "1.1",
    r"bn3": "3",
}


def _rounded(channels: float, multiple: int = 8) -> int:
    """To the nearest multiple, unless that loses more than a tenth."""
    nearest = max(int(channels + multiple / 2) // multiple, 1) * multiple
    return nearest + multiple * (nearest < 0.9 * channels)


class InvertedResidual(nn.Module):
    def __init__(
        self, inp: int, oup: int, stride: int, expand_ratio: float, norm_layer: MakeLayer | None = None
    ) -> None:
        super().__init__()
        norm, wide = norm_layer or nn.BatchNorm2d, round(inp * expand_ratio)
        conv = partial(Conv2dNormActivation, norm_layer=norm, activation_layer=nn.ReLU6)
        expansion = [conv(inp, wide, 1)] if expand_ratio != 1 else []
        depthwise = conv(wide, wide, 3, stride, groups=wide)
        self.conv = nn.Sequential(*expansion, depthwise, nn.Conv2d(wide, oup, 1, bias=False), norm(oup))
        self.use_res_connect, self.out_channels = stride == 1 and inp == oup, oup

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x) if self.use_res_connect else self.conv(x)


class MobileNetV2(nn.Module):
    def __init__(
        self,
        num_classes: int = 1000,
        width_mult: float = 1.0,
        inverted_residual_setting: Sequence[Sequence[int]] | None = None,
        round_nearest: int = 8,
        block: MakeLayer | None = None,
        norm_layer: MakeLayer | None = None,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        norm, channels = norm_layer or nn.BatchNorm2d, _rounded(32 * width_mult, round_nearest)
        conv = partial(Conv2dNormActivation, norm_layer=norm, activation_layer=nn.ReLU6)
        self.features = nn.Sequential(conv(3, channels, stride=2))
        for expansion, width, blocks, first_stride in inverted_residual_setting or _V2_STAGES:
            outputs = _rounded(width * width_mult, round_nearest)
            for stride in [first_stride] + [1] * (blocks - 1):
                self.features.append((block or InvertedResidual)(channels, outputs, stride, expansion, norm))
                channels = outputs
        self.last_channel = _rounded(1280 * max(width_mult, 1), round_nearest)
        self.features.append(conv(channels, self.last_channel, 1))
        self.classifier = nn.Sequential(nn.Dropout(dropout), nn.Linear(self.last_channel, num_classes))
        initialize(self, nn.Conv2d, he_normal)
        initialize(self, nn.Linear, small_normal)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(F.adaptive_avg_pool2d(self.features(x), 1).flatten(1))


class _Row(NamedTuple):
    kernel: int
    expanded: int
    channels: int
    gated: bool
    hardswish: bool
    stride: int = 1


_V3_LARGE = (
    _Row(3, 16, 16, False, False),
    _Row(3, 64, 24, False, False, 2),
    _Row(3, 72, 24, False, False),
    _Row(5, 72, 40, True, False, 2),
    *[_Row(5, 120, 40, True, False)] * 2,
    _Row(3, 240, 80, False, True, 2),
    _Row(3, 200, 80, False, True),
    *[_Row(3, 184, 80, False, True)] * 2,
    _Row(3, 480, 112, True, True),
    _Row(3, 672, 112, True, True),
    _Row(5, 672, 160, True, True, 2),
    *[_Row(5, 960, 160, True, True)] * 2,
)
_V3_SMALL = (
    _Row(3, 16, 16, True, False, 2),
    _Row(3, 72, 24, False, False, 2),
    _Row(3, 88, 24, False, False),
    _Row(5, 96, 40, True, True, 2),
    *[_Row(5, 240, 40, True, True)] * 2,
    _Row(5, 120, 48, True, True),
    _Row(5, 144, 48, True, True),
    _Row(5, 288, 96, True, True, 2),
    *[_Row(5, 576, 96, True, True)] * 2,
)


class InvertedResidualV3(nn.Module):
    def __init__(self, inputs: int, row: _Row, norm: MakeLayer) -> None:
        super().__init__()
        wide, activation = row.expanded, nn.Hardswish if row.hardswish else nn.ReLU
        conv = partial(Conv2dNormActivation, norm_layer=norm, activation_layer=activation)
        self.block = nn.Sequential(*([conv(inputs, wide, 1)] if wide != inputs else []))
        self.block.append(conv(wide, wide, row.kernel, row.stride, groups=wide))
        if row.gated:
            self.block.append(SqueezeExcitation(wide, _rounded(wide // 4), scale_activation=nn.Hardsigmoid))
        self.block.append(conv(wide, row.channels, 1, activation_layer=None))
        self.use_res_connect, self.out_channels = row.stride == 1 and inputs == row.channels, row.channels

    def forward(self, input: Tensor) -> Tensor:
        return input + self.block(input) if self.use_res_connect else self.block(input)


class MobileNetV3(nn.Module):
    """Made by `mobilenet_v3_large` and `mobilenet_v3_small`."""

    def __init__(
        self,
        rows: Sequence[_Row],
        last_channel: int,
        *,
        num_classes: int = 1000,
        width_mult: float = 1.0,
        norm_layer: MakeLayer | None = None,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        norm: Any = norm_layer or partial(nn.BatchNorm2d, eps=1e-3, momentum=0.01)
        conv = partial(Conv2dNormActivation, norm_layer=norm, activation_layer=nn.Hardswish)
        channels, hidden = _rounded(16 * width_mult), _rounded(last_channel * width_mult)
        self.features = nn.Sequential(conv(3, channels, stride=2))
        for row in rows:
            row = row._replace(
                expanded=_rounded(row.expanded * width_mult), channels=_rounded(row.channels * width_mult)
            )
            self.features.append(InvertedResidualV3(channels, row, norm))
            channels = row.channels
        self.features.append(conv(channels, 6 * channels, 1))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(
            nn.Linear(6 * channels, hidden), nn.Hardswish(), nn.Dropout(dropout), nn.Linear(hidden, num_classes)
        )
        initialize(self, nn.Conv2d, he_normal)
        initialize(self, nn.Linear, small_normal)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


class MobileNet_V2_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None)
    IMAGENET1K_V2 = Weights(None, 232)
    RA_IN1K = Weights("timm/mobilenetv2_100.ra_in1k", 256, "bicubic")
    DEFAULT = IMAGENET1K_V2


class MobileNet_V3_Large_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None)
    IMAGENET1K_V2 = Weights(None, 232)
    DEFAULT = IMAGENET1K_V2


class MobileNet_V3_Small_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None)
    DEFAULT = IMAGENET1K_V1


mobilenet_v2 = Builder(MobileNetV2, MobileNet_V2_Weights, _V2_FROM_TIMM)
mobilenet_v3_large = Builder(partial(MobileNetV3, _V3_LARGE, 1280), MobileNet_V3_Large_Weights)
mobilenet_v3_small = Builder(partial(MobileNetV3, _V3_SMALL, 1024), MobileNet_V3_Small_Weights)
