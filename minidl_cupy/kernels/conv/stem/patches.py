"""The tiles and input patches of fprop and wgrad: the host's side of patches.cuh."""

import math

from minidl_cupy.device.headers import Scope, header
from minidl_cupy.device.kernel import WARP, Fields, ceil_div, round_up
from minidl_cupy.kernels.conv.sizing import even_part
from minidl_cupy.kernels.conv.stem.layer import Layer
from minidl_cupy.tuning.problem import INPUT

_HEADER = header("kernels/conv/stem/patches.cuh")
_TILE_PIXELS = (32, 64, 128, 192, 256, 384, 512, 768, 1024)
# A pitch of 20 words modulo 32 puts the few patch rows that one read touches in different banks.
_BANKS_BYTES, _PITCH_REMAINDER = 128, 80


class Patches:
    """For tiles of `tile_rows` whole rows of the output, or of `tile_columns` pixels of one row."""

    def __init__(self, layer: Layer, tile_rows: int, tile_columns: int) -> None:
        y, x, channels = layer.y, layer.x, layer.in_channels
        self.layer, self.tile_rows, self.tile_columns = layer, tile_rows, tile_columns
        self.name, self.pixels = f"{tile_rows}x{tile_columns}", tile_rows * tile_columns
        self.tiles_down, self.tiles_across = ceil_div(y.output, tile_rows), ceil_div(x.output, tile_columns)
        self.tiles = layer.batch * self.tiles_down * self.tiles_across

        paired = layer.itemsize == 2 and x.dilation == 1 and x.stride * channels % 2 == 0
        self.whole_words = paired or layer.itemsize == 4
        self.leading_entries = x.before * channels % 2 if paired else 0
        self.row_entries = round_up(self.leading_entries + x.kernel * channels, 2 if paired else 1)
        self.entries = y.kernel * self.row_entries
        self.fragment_reads = 4 if self.whole_words else 8  # to gather 16 pixels or entries by one K step

        self.pixel_bytes = pixel_bytes = channels * layer.itemsize
        self.alignment = math.gcd(x.input * pixel_bytes, 16)
        self.left_bytes = round_up(x.before * pixel_bytes, max(self.alignment, 4))
        skipped_bytes = self.left_bytes - x.before * pixel_bytes
        self.origin = skipped_bytes - self.leading_entries * layer.itemsize
        self.rows, columns = (tile_rows - 1) * y.stride + y.span, (tile_columns - 1) * x.stride + x.span
        row_bytes = round_up(skipped_bytes + columns * pixel_bytes, max(self.alignment, 4))
        self.pitch = row_bytes + (_PITCH_REMAINDER - row_bytes) % _BANKS_BYTES
        self.nbytes, self.row_copies = self.rows * self.pitch, row_bytes // self.alignment
        self.warp_copies = self.rows * self.row_copies / WARP

    @property
    def layout(self) -> Scope:
        step = 0 if self.tile_columns % _HEADER.MMA_M else self.layer.x.stride * self.pixel_bytes
        return _HEADER.PatchLayout(self.alignment, WORDS=self.whole_words, STEP=step)

    def params(self) -> Fields:
        y, x, channels, pixel_bytes = self.layer.y, self.layer.x, self.layer.in_channels, self.pixel_bytes
        params = Fields(input=INPUT, height=y.input, row_bytes=x.input * pixel_bytes, channels=channels)
        params.update(out_height=y.output, out_width=x.output, tile_rows=self.tile_rows, tile_columns=self.tile_columns)
        params.update(tiles=self.tiles, tiles_down=self.tiles_down, tiles_across=self.tiles_across)
        params.update(row_stride=y.stride, column_stride_bytes=x.stride * pixel_bytes, pad_top=y.before)
        params.update(left_bytes=self.left_bytes, origin=self.origin)
        params.update(rows=self.rows, pitch=self.pitch, row_copies=self.row_copies)
        params.update(row_entries=self.row_entries, leading_entries=self.leading_entries)
        params.update(filter_rows=y.kernel, filter_row_elements=x.kernel * channels)
        return Fields(params, tap_bytes=x.dilation * pixel_bytes, filter_row_bytes=y.dilation * self.pitch)


def patch_choices(layer: Layer) -> list[Patches]:
    height, width = layer.y.output, layer.x.output
    # Parts of a row that are multiples of 16 pixels all start equally aligned.
    shapes = [
        (even_part(height, pixels // width), width) if pixels >= width else (1, even_part(width, pixels, 16))
        for pixels in _TILE_PIXELS
    ]
    return [Patches(layer, *shape) for shape in dict.fromkeys(shapes)]
