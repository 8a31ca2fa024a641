"""The blocks that could serve a layer, and what they need: the host's side of block.cuh."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import WARP, ceil_div
from minidl_cupy.kernels.conv.strips import Stack
from minidl_cupy.tuning.problem import Epilogue

_HEADER = header("kernels/conv/rolling/block.cuh")
OCTET, _OCTET_BYTES = _HEADER.OCTET, _HEADER.OCTET_BYTES
_MOST_CHANNELS, _MOST_WEIGHTS = 192, 96 * 64  # of one group: on either side, and for one tap
_MOST_SHARERS, _MOST_TAPS = 8, 5


class Layer(NamedTuple):
    """As in block.cuh."""

    planes: int
    r: int
    s: int
    sources: int
    results: int
    group: int


class Block(NamedTuple):
    layer: Layer
    bundles: int
    sharers: int
    stretches: int
    fragments: int
    uses_wgmma: bool

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.bundles, self.sharers, self.stretches, self.fragments

    @property
    def warps(self) -> int:
        return self.bundles * self.sharers * self.stretches

    @property
    def own(self) -> int:
        return self.layer.results // self.sharers

    @property
    def columns(self) -> int:
        return _HEADER.MMA_M * self.stretches * self.fragments

    def row_bytes(self, octets: int) -> int:
        return self.columns * self.bundles * octets * _OCTET_BYTES

    def pieces(self, octets: int) -> int:
        """Of a row, that one thread moves."""
        return ceil_div(self.columns, self.warps * WARP // (self.bundles * octets))

    @property
    def filter_bytes(self) -> int:
        """With the most that its pitch, or the zeros for wgmma, may add."""
        planes, r, s, sources, results, _ = self.layer
        added = max(sources, r * results + 1)
        return self.bundles * (planes * r * s * sources * results + added) * OCTET * _OCTET_BYTES

    @property
    def handed_bytes(self) -> int:
        """Of the sums that one stretch of wgrad hands to the next."""
        sums = 4 * ceil_div(self.layer.r * self.own, 2) * self.layer.s * self.layer.sources
        return 4 * sums * self.bundles * self.sharers * WARP * (self.stretches > 1)

    def registers(self, is_wgrad: bool, epilogue: Epilogue) -> int:
        planes, r, s, sources, results, group = self.layer
        common = 34 + 2 * sources * (self.fragments + s - 1) + 2 * self.pieces(sources) + 2 * self.pieces(results)
        if is_wgrad:
            return common + 4 * ceil_div(r * self.own, 2) * (s * sources + self.fragments) + 12
        held = 4 * self.fragments * (sources % 2) * s if self.uses_wgmma else planes * r * s * sources * self.own
        drain = self.pieces(results) * (4 + 6 * epilogue.fetches) + 36 * epilogue.is_fused + 8 * (group > 0)
        turns = ceil_div(planes * self.bundles * r * results * OCTET, self.warps * WARP)
        reordering = self.uses_wgmma * (60 + 4 * turns * s * sources)  # the filter passes through registers
        return max(common + held + 4 * self.fragments * r * self.own + 2 * self.own + drain + 10, reordering)


def layer_of(stack: Stack) -> tuple[Layer, int] | None:
    """And its count of bundles."""
    groups, taps = stack.problem.geometry.groups, (stack.z.taps, stack.y.taps, stack.x.taps)
    sources, results = (channels // groups for channels in stack.channels)
    if max(taps) > _MOST_TAPS or max(sources, results) > _MOST_CHANNELS or sources * results > _MOST_WEIGHTS:
        return None
    if sources == results and sources in (1, 2, 4) and groups * sources % OCTET == 0:
        return Layer(*taps, 1, 1, sources), groups * sources // OCTET
    if sources % OCTET or results % OCTET:
        return None
    return Layer(*taps, sources // OCTET, results // OCTET, 0), groups


def blocks(layer: Layer, bundles: int, allows_wgmma: bool) -> Iterator[Block]:
    if allows_wgmma and layer.r * layer.results <= 32 and layer.sources * layer.results >= 4:
        for count, stretches, fragments in itertools.product((1, 2, 3, 4), (4, 8, 12), (1, 2)):
            if bundles % count == 0 and count * stretches <= 16:
                yield Block(layer, count, 1, stretches, fragments, True)
    sharings = [count for count in range(1, _MOST_SHARERS + 1) if layer.results % count == 0]
    counts = [count for count in range(1, 13) if bundles % count == 0 or (count == 8 < bundles)]
    for shape in itertools.product(counts, sharings, (1, 2, 4, 8), (1, 2, 4)):
        block = Block(layer, *shape, False)
        is_wide = block.bundles == bundles or block.bundles * min(layer.sources, layer.results) >= 4
        if 4 <= block.warps <= 12 and is_wide and block.columns >= 32:
            yield block
