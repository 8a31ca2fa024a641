"""Convolution layers to time: from a table, or traced out of a timm model."""

import csv
from pathlib import Path
from typing import NamedTuple

from minidl.core.geometry import ConvGeometry, conv_geometry

TABLE = Path(__file__).with_name("conv-shapes.csv")


class Layer(NamedTuple):
    family: str
    name: str
    geometry: ConvGeometry

    @property
    def options(self) -> dict[str, object]:
        window = self.geometry.window
        padding = tuple(before for before, _ in window.padding)
        return {
            "stride": window.stride,
            "padding": padding,
            "dilation": window.dilation,
            "groups": self.geometry.groups,
        }


def table_layers(path: Path = TABLE) -> list[Layer]:
    layers = []
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            size, kernel = (tuple(map(int, row[column].split("x"))) for column in ("size", "kernel"))
            batch, in_channels, out_channels, *options = (
                int(row[column])
                for column in ("batch", "in_channels", "out_channels", "stride", "padding", "dilation", "groups")
            )
            shapes = (batch, in_channels, *size), (out_channels, in_channels // options[-1], *kernel)
            layers.append(Layer(row["family"], row["name"], conv_geometry(row["name"], *shapes, *options)))
    return layers


def model_layers(model_name: str, batches: list[int]) -> list[Layer]:
    """Each distinct convolution of the model, on a 224 x 224 image."""
    import timm
    import torch

    seen = {}

    def record(conv, inputs):
        options = (conv.stride, conv.padding, conv.dilation, conv.groups)
        seen.setdefault((tuple(inputs[0].shape[1:]), tuple(conv.weight.shape), options), names[conv])

    model = timm.create_model(model_name).eval()
    names = {module: name for name, module in model.named_modules() if isinstance(module, torch.nn.Conv2d)}
    for conv in names:
        conv.register_forward_pre_hook(record)
    with torch.no_grad():
        model(torch.zeros(1, 3, 224, 224))
    return [
        Layer(f"{model_name} at {batch}", name, conv_geometry(name, (batch, *image), weight, *options))
        for batch in batches
        for (image, weight, options), name in seen.items()
    ]
