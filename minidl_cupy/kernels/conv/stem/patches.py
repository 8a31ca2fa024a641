"""The tiles and input patches of the forward pass and the weight gradient: the host's side of patches.cuh."""

import math
from collections.abc import Iterator
from typing import Any

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.kernel import ceil_div, round_up
from minidl_cupy.kernels.conv.stem.layer import Layer, even_parts
from minidl_cupy.tuning.problem import INPUT

_HEADER = header("kernels/conv/stem/patches.cuh")
_TILE_PIXELS = (32, 64, 128, 192, 256, 384, 512, 768, 1024)
# A pitch of 20 words modulo 32 puts the few patch rows that one read touches in different banks.
_BANK_BYTES, _PITCH_REMAINDER = 128, 80


class Slots:
    """The GEMM axis that runs over the filter: one run for each of its rows."""

    def __init__(self, layer: Layer) -> None:
        horizontal, channels = layer.horizontal, layer.in_channels
        paired = layer.itemsize == 2 and horizontal.dilation == 1 and horizontal.stride * channels % 2 == 0
        self.whole_words = paired or layer.itemsize == 4
        self.lead = horizontal.before * channels % 2 if paired else 0
        self.run = round_up(self.lead + horizontal.kernel * channels, 2 if paired else 1)
        self.count = layer.vertical.kernel * self.run


class Patches:
    """Tiles of `tile_rows` whole rows of the output, or of `tile_columns` pixels of one row."""

    def __init__(self, layer: Layer, slots: Slots, tile_rows: int, tile_columns: int) -> None:
        vertical, horizontal = layer.vertical, layer.horizontal
        self.layer, self.slots, self.tile_rows, self.tile_columns = layer, slots, tile_rows, tile_columns
        self.pixels = tile_rows * tile_columns
        self.bands, self.segments = ceil_div(vertical.output, tile_rows), ceil_div(horizontal.output, tile_columns)
        self.tiles = layer.batch * self.bands * self.segments
        self.unit = math.gcd(horizontal.input * layer.pixel_bytes, 16)
        self.left_bytes = round_up(horizontal.before * layer.pixel_bytes, max(self.unit, 4))
        skipped = self.left_bytes - horizontal.before * layer.pixel_bytes
        self.origin = skipped - slots.lead * layer.itemsize
        columns = (tile_columns - 1) * horizontal.stride + horizontal.span
        self.rows = (tile_rows - 1) * vertical.stride + vertical.span
        self.row_bytes = round_up(skipped + columns * layer.pixel_bytes, max(self.unit, 4))
        self.pitch = self.row_bytes + (_PITCH_REMAINDER - self.row_bytes) % _BANK_BYTES
        self.nbytes = self.rows * self.pitch

    @property
    def name(self) -> str:
        return f"{self.tile_rows}x{self.tile_columns}"

    @property
    def pixel_step(self) -> int:
        return 0 if self.tile_columns % 16 else self.layer.horizontal.stride * self.layer.pixel_bytes

    @property
    def layout(self) -> Scope:
        return _HEADER.PatchLayout(self.slots.whole_words, self.pixel_step)

    @property
    def copies(self) -> float:
        """How many copy instructions bring a patch, counted by the warp."""
        return self.rows * self.row_bytes / self.unit / 32

    @property
    def arguments(self) -> tuple[Any, ...]:
        layer, vertical, horizontal = self.layer, self.layer.vertical, self.layer.horizontal
        return (
            INPUT,
            *(vertical.input, horizontal.input * layer.pixel_bytes, vertical.output, horizontal.output),
            *(self.tiles, self.tile_rows, self.tile_columns, self.bands, self.segments),
            *(vertical.stride, vertical.before, horizontal.stride * layer.pixel_bytes, self.left_bytes, self.origin),
            *(self.rows, self.pitch, self.unit, self.row_bytes // self.unit),
            *(self.slots.run, layer.in_channels),
            *(self.slots.lead, vertical.kernel, horizontal.kernel * layer.in_channels),
            *(horizontal.dilation * layer.pixel_bytes, vertical.dilation * self.pitch),
        )


def patch_choices(layer: Layer, slots: Slots) -> Iterator[Patches]:
    height, width = layer.vertical.output, layer.horizontal.output
    # Segments of a multiple of 16 pixels all start at the same place within a unit.
    shapes = [
        (even_parts(height, pixels // width), width) if pixels >= width else (1, even_parts(width, pixels, 16))
        for pixels in _TILE_PIXELS
    ]
    for shape in dict.fromkeys(shapes):
        yield Patches(layer, slots, *shape)
