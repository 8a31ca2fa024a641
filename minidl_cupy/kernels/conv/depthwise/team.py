"""How a block's threads are shared between channels and pixels, as team.cuh reads it."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from minidl_cupy.device.kernel import WARP, ceil_div, round_up
from minidl_cupy.tuning.problem import Epilogue

MAX_GRID_ROWS = 65535
LINE_BYTES = 128


class Team(NamedTuple):
    channels: int
    width: int  # channels in a thread
    columns: int
    workers: int

    @property
    def slabs(self) -> int:
        return ceil_div(self.channels, self.width * self.columns)

    @property
    def threads(self) -> int:
        return round_up(self.columns * self.workers, WARP)

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (self.columns, self.workers, self.channels)

    def statistics_bytes(self, epilogue: Epilogue, word_bytes: int = 4) -> int:
        return self.threads * (3 * self.width + 2) * word_bytes if epilogue.gathers_statistics else 0

    def reduction_bytes(self, taps: int, word_bytes: int = 4) -> int:
        return self.threads * self.width * taps * word_bytes


@lru_cache(maxsize=1024)
def form_team(channels: int, width: int, itemsize: int, threads: int) -> Team:
    """Leaves few of `threads` idle, and avoids slabs that share cache lines, which costs much of the bandwidth."""
    vectors = channels // width

    def merit(team: Team) -> float:
        run_bytes = team.columns * width * itemsize
        alignment = math.gcd(run_bytes, channels * itemsize, LINE_BYTES)
        line_use = run_bytes / (run_bytes + LINE_BYTES - alignment) if team.slabs > 1 else 1
        return vectors / team.slabs * team.workers * math.sqrt(line_use)

    teams = (Team(channels, width, columns, threads // columns) for columns in range(1, min(vectors, threads) + 1))
    return max(teams, key=merit)
