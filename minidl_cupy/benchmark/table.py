"""Convolution layers to time, from a table."""

import csv
from pathlib import Path
from typing import Any, NamedTuple

from minidl.core.geometry import ConvGeometry, conv_geometry

TABLE = Path(__file__).with_name("conv-shapes.csv")


class Layer(NamedTuple):
    family: str
    name: str
    geometry: ConvGeometry

    @property
    def options(self) -> dict[str, Any]:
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
