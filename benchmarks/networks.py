"""The networks of the training benchmark, written once for `torch.nn` and `minidl.nn`.

The last three are torchvision's, and minidl.vision's.
"""

from typing import Any

INPUT_SHAPES = {
    "fashion": (512, 1, 28, 28),
    "airbench": (1024, 3, 32, 32),
    "resnet18": (128, 3, 224, 224),
    "resnet50": (128, 3, 224, 224),
    "mobilenet_v2": (128, 3, 224, 224),
}


def _torchvisions(nn: Any) -> Any:
    if nn.__name__ == "torch.nn":
        from benchmarks.vision import torchvision

        return torchvision.models
    from minidl.vision import models

    return models


def build(name: str, nn: Any) -> Any:
    def conv_norm(channels: int, width: int) -> list[Any]:
        return [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)]

    def fashion() -> list[Any]:
        layers = []
        for channels, width, pools in (1, 32, False), (32, 32, True), (32, 64, False), (64, 64, True), (64, 128, False):
            layers += [*conv_norm(channels, width), nn.ReLU(inplace=True), *([nn.MaxPool2d(2)] if pools else [])]
        return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)]

    def airbench() -> list[Any]:
        layers = [nn.Conv2d(3, 24, 2), nn.GELU()]
        for channels, width in (24, 64), (64, 256), (256, 256):
            conv, norm = conv_norm(channels, width)
            layers += [conv, nn.MaxPool2d(2), norm, nn.GELU(), *conv_norm(width, width), nn.GELU()]
        return [*layers, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(256, 10, bias=False)]

    own = {"fashion": fashion, "airbench": airbench}
    return nn.Sequential(*own[name]()) if name in own else getattr(_torchvisions(nn), name)()
