"""ResNet, and its grouped and wide forms. A bottleneck strides in its 3 x 3 convolution."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from minidl import nn
from minidl.tensor import Tensor
from minidl.vision.models.initialization import he_normal, initialize
from minidl.vision.models.weights import Builder, Weights, WeightsEnum
from minidl.vision.ops.layers import MakeLayer


def conv3x3(in_planes: int, out_planes: int, stride: int = 1, groups: int = 1, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_planes, out_planes, 3, stride, dilation, dilation, groups, bias=False)


def conv1x1(in_planes: int, out_planes: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_planes, out_planes, 1, stride, bias=False)


class _Block(nn.Module):
    expansion: int

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        downsample: nn.Module | None = None,
        groups: int = 1,
        base_width: int = 64,
        dilation: int = 1,
        norm_layer: MakeLayer | None = None,
    ) -> None:
        super().__init__()
        convolutions = self._convolutions(inplanes, planes, stride, groups, base_width, dilation)
        for number, conv in enumerate(convolutions, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", (norm_layer or nn.BatchNorm2d)(conv.out_channels))
        self.relu = nn.ReLU(inplace=True)
        self.downsample, self.stride = downsample, stride

    def _convolutions(self, inplanes: int, planes: int, stride: int, *settings: int) -> list[nn.Conv2d]:
        raise NotImplementedError

    def _with_shortcut(self, residual: Tensor, x: Tensor) -> Tensor:
        return self.relu(residual + (x if self.downsample is None else self.downsample(x)))


class BasicBlock(_Block):
    expansion = 1

    def _convolutions(self, inplanes: int, planes: int, stride: int, *settings: int) -> list[nn.Conv2d]:
        if settings != (1, 64, 1):
            raise ValueError(f"BasicBlock: groups, base_width and dilation must be (1, 64, 1), got {settings}")
        return [conv3x3(inplanes, planes, stride), conv3x3(planes, planes)]

    def forward(self, x: Tensor) -> Tensor:
        return self._with_shortcut(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))), x)


class Bottleneck(_Block):
    expansion = 4

    def _convolutions(self, inplanes: int, planes: int, stride: int, *settings: int) -> list[nn.Conv2d]:
        groups, base_width, dilation = settings
        inner = planes * base_width // 64 * groups
        middle = conv3x3(inner, inner, stride, groups, dilation)
        return [conv1x1(inplanes, inner), middle, conv1x1(inner, planes * self.expansion)]

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))
        return self._with_shortcut(self.bn3(self.conv3(narrow)), x)


class ResNet(nn.Module):
    """`layers` counts the blocks of the four stages. `width`, minidl's own argument, is the stem's channels."""

    def __init__(
        self,
        block: Any,
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        groups: int = 1,
        width_per_group: int = 64,
        replace_stride_with_dilation: Sequence[bool] | None = None,
        norm_layer: MakeLayer | None = None,
        *,
        width: int = 64,
    ) -> None:
        super().__init__()
        dilated = (False,) * 3 if replace_stride_with_dilation is None else replace_stride_with_dilation
        if len(dilated) != 3:
            raise ValueError(f"ResNet: replace_stride_with_dilation takes None or 3 flags, got {dilated}")
        self._norm_layer = norm_layer or nn.BatchNorm2d
        self.inplanes, self.dilation, self.groups, self.base_width = width, 1, groups, width_per_group
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = self._norm_layer(width)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = self._make_layer(block, width, layers[0])
        self.layer2, self.layer3, self.layer4 = (
            self._make_layer(block, width << stage, layers[stage], 2, dilated[stage - 1]) for stage in (1, 2, 3)
        )
        self.avgpool = nn.AdaptiveAvgPool2d((1, 1))
        self.fc = nn.Linear(self.inplanes, num_classes)
        initialize(self, nn.Conv2d, he_normal)
        for part in self.modules() if zero_init_residual else ():
            if isinstance(part, _Block) and (last := getattr(part, "bn3", part.bn2)).weight is not None:
                nn.init.zeros_(last.weight)

    def _make_layer(self, block: Any, planes: int, blocks: int, stride: int = 1, dilate: bool = False) -> nn.Sequential:
        stage, outputs, step = nn.Sequential(), planes * block.expansion, 1 if dilate else stride
        for _ in range(blocks):
            shortcut = None
            if step > 1 or self.inplanes != outputs:
                shortcut = nn.Sequential(conv1x1(self.inplanes, outputs, step), self._norm_layer(outputs))
            settings = self.groups, self.base_width, self.dilation, self._norm_layer
            stage.append(block(self.inplanes, planes, step, shortcut, *settings))
            if dilate and len(stage) == 1:  # the blocks after it see the pixels that the stride would have dropped
                self.dilation *= stride
            self.inplanes, step = outputs, 1
        return stage

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


class ResNet18_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/resnet18.tv_in1k")
    A1_IN1K = Weights("timm/resnet18.a1_in1k", 235, "bicubic")
    DEFAULT = IMAGENET1K_V1


class ResNet34_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/resnet34.tv_in1k")
    DEFAULT = IMAGENET1K_V1


class ResNet50_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/resnet50.tv_in1k")
    IMAGENET1K_V2 = Weights("timm/resnet50.tv2_in1k", 232)
    A1_IN1K = Weights("timm/resnet50.a1_in1k", 235, "bicubic")
    DEFAULT = IMAGENET1K_V2


class ResNet101_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/resnet101.tv_in1k")
    IMAGENET1K_V2 = Weights("timm/resnet101.tv2_in1k", 232)
    DEFAULT = IMAGENET1K_V2


class ResNet152_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/resnet152.tv_in1k")
    IMAGENET1K_V2 = Weights("timm/resnet152.tv2_in1k", 232)
    DEFAULT = IMAGENET1K_V2


class ResNeXt50_32X4D_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/resnext50_32x4d.tv_in1k")
    IMAGENET1K_V2 = Weights("timm/resnext50_32x4d.tv2_in1k", 232)
    DEFAULT = IMAGENET1K_V2


class ResNeXt101_32X8D_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/resnext101_32x8d.tv_in1k")
    IMAGENET1K_V2 = Weights("timm/resnext101_32x8d.tv2_in1k", 232)
    DEFAULT = IMAGENET1K_V2


class ResNeXt101_64X4D_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/resnext101_64x4d.tv_in1k", 232)
    DEFAULT = IMAGENET1K_V1


class Wide_ResNet50_2_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/wide_resnet50_2.tv_in1k")
    IMAGENET1K_V2 = Weights("timm/wide_resnet50_2.tv2_in1k", 232)
    DEFAULT = IMAGENET1K_V2


class Wide_ResNet101_2_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights("timm/wide_resnet101_2.tv_in1k")
    IMAGENET1K_V2 = Weights("timm/wide_resnet101_2.tv2_in1k", 232)
    DEFAULT = IMAGENET1K_V2


_50_layers, _101_layers = partial(ResNet, Bottleneck, (3, 4, 6, 3)), partial(ResNet, Bottleneck, (3, 4, 23, 3))

resnet18 = Builder(partial(ResNet, BasicBlock, (2, 2, 2, 2)), ResNet18_Weights)
resnet34 = Builder(partial(ResNet, BasicBlock, (3, 4, 6, 3)), ResNet34_Weights)
resnet50 = Builder(_50_layers, ResNet50_Weights)
resnet101 = Builder(_101_layers, ResNet101_Weights)
resnet152 = Builder(partial(ResNet, Bottleneck, (3, 8, 36, 3)), ResNet152_Weights)
resnext50_32x4d = Builder(partial(_50_layers, groups=32, width_per_group=4), ResNeXt50_32X4D_Weights)
resnext101_32x8d = Builder(partial(_101_layers, groups=32, width_per_group=8), ResNeXt101_32X8D_Weights)
resnext101_64x4d = Builder(partial(_101_layers, groups=64, width_per_group=4), ResNeXt101_64X4D_Weights)
wide_resnet50_2 = Builder(partial(_50_layers, width_per_group=128), Wide_ResNet50_2_Weights)
wide_resnet101_2 = Builder(partial(_101_layers, width_per_group=128), Wide_ResNet101_2_Weights)
