"""How a block's threads are shared between channels and pixels: the host's side of thread_map.cuh."""

import math
from functools import lru_cache
from typing import NamedTuple

from minidl_cupy.device.kernel import WARP, ceil_div, round_up

LINE_BYTES = 128


class ThreadMap(NamedTuple):
    channels: int
    width: int  # channels in a thread
    columns: int
    rows: int

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.channels, self.width * self.columns)

    @property
    def threads(self) -> int:
        return round_up(self.columns * self.rows, WARP)


@lru_cache(maxsize=1024)
def map_threads(channels: int, width: int, itemsize: int, threads: int) -> ThreadMap:
    """Leaves few of `threads` idle, and avoids blocks that share cache lines, which costs much of the bandwidth."""
    vectors = channels // width

    def merit(candidate: ThreadMap) -> float:
        row_bytes = candidate.columns * width * itemsize
        alignment = math.gcd(row_bytes, channels * itemsize, LINE_BYTES)
        line_use = row_bytes / (row_bytes + LINE_BYTES - alignment) if candidate.channel_tiles > 1 else 1
        return vectors / candidate.channel_tiles * candidate.rows * math.sqrt(line_use)

    widths = range(1, min(vectors, threads) + 1)
    return max((ThreadMap(channels, width, columns, threads // columns) for columns in widths), key=merit)
