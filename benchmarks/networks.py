"""The networks of the training benchmark, written once for `torch.nn` and `minidl.nn`.

The last three have the layers of torchvision's models of the same names.
"""

from typing import Any

INPUT_SHAPES = {
    "fashion": (512, 1, 28, 28),
    "airbench": (1024, 3, 32, 32),
    "resnet18": (128, 3, 224, 224),
    "resnet50": (128, 3, 224, 224),
    "mobilenet_v2": (128, 3, 224, 224),
}

# Expansion, channels, blocks and the first block's stride.
_MOBILENET_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def build(name: str, nn: Any) -> Any:
    class Residual(nn.Module):
        def __init__(self, branch: list[Any], shortcut: list[Any]) -> None:
            super().__init__()
            self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

        def forward(self, x: Any) -> Any:
            return self.branch(x) + self.shortcut(x)

    def conv_norm(channels: int, width: int, size: int = 3, stride: int = 1, groups: int = 1) -> list[Any]:
        return [nn.Conv2d(channels, width, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(width)]

    def relu() -> Any:
        return nn.ReLU(inplace=True)

    def relu6() -> Any:
        return nn.ReLU6(inplace=True)

    def pooled() -> list[Any]:
        return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]

    def fashion() -> list[Any]:
        layers = []
        for channels, width, pools in (1, 32, False), (32, 32, True), (32, 64, False), (64, 64, True), (64, 128, False):
            layers += [*conv_norm(channels, width), relu(), *([nn.MaxPool2d(2)] if pools else [])]
        return [*layers, *pooled(), nn.Linear(128, 10)]

    def airbench() -> list[Any]:
        layers = [nn.Conv2d(3, 24, 2), nn.GELU()]
        for channels, width in (24, 64), (64, 256), (256, 256):
            conv, norm = conv_norm(channels, width)
            layers += [conv, nn.MaxPool2d(2), norm, nn.GELU(), *conv_norm(width, width), nn.GELU()]
        return [*layers, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(256, 10, bias=False)]

    def resnet(depths: tuple[int, ...], bottleneck: bool) -> list[Any]:
        layers, channels = [*conv_norm(3, 64, 7, 2), relu(), nn.MaxPool2d(3, 2, 1)], 64
        for stage, depth in enumerate(depths):
            for block in range(depth):
                inner, stride = 64 << stage, 2 if stage and not block else 1
                width = 4 * inner if bottleneck else inner
                if bottleneck:
                    branch = [*conv_norm(channels, inner, 1), relu(), *conv_norm(inner, inner, 3, stride), relu()]
                    branch += conv_norm(inner, width, 1)
                else:
                    branch = [*conv_norm(channels, width, 3, stride), relu(), *conv_norm(width, width)]
                layers += [Residual(branch, conv_norm(channels, width, 1, stride) if channels != width else []), relu()]
                channels = width
        return [*layers, *pooled(), nn.Linear(channels, 1000)]

    def mobilenet_v2() -> list[Any]:
        layers, channels = [*conv_norm(3, 32, 3, 2), relu6()], 32
        for expansion, width, depth, first_stride in _MOBILENET_STAGES:
            for block in range(depth):
                inner = expansion * channels
                branch = [*conv_norm(channels, inner, 1), relu6()] if expansion > 1 else []
                branch += [*conv_norm(inner, inner, 3, 1 if block else first_stride, inner), relu6()]
                branch += conv_norm(inner, width, 1)
                layers += [Residual(branch, [])] if block else branch
                channels = width
        return [*layers, *conv_norm(channels, 1280, 1), relu6(), *pooled(), nn.Dropout(0.2), nn.Linear(1280, 1000)]

    builders = {
        "fashion": fashion,
        "airbench": airbench,
        "resnet18": lambda: resnet((2, 2, 2, 2), bottleneck=False),
        "resnet50": lambda: resnet((3, 4, 6, 3), bottleneck=True),
        "mobilenet_v2": mobilenet_v2,
    }
    return nn.Sequential(*builders[name]())
