"""What each compute capability has. Planners ask `gpu.has.tma`, and headers `#if HAS_TMA`; neither tests a number."""

from functools import cache
from typing import NamedTuple, TypeVar

Row = TypeVar("Row")


class Capabilities(NamedTuple):
    """Every card has ldmatrix, and mma.sync in the shape m16n8k8 for float16."""

    block_shared_bytes: int  # the most that one block may have
    sm_shared_bytes: int  # the rest is what the driver reserves for each block
    sm_threads: int
    sm_blocks: int
    extra_registers: int = 0  # about how many more a thread takes than planners count: Blackwell has another compiler

    cp_async: bool = False
    mma_k16: bool = False  # mma.sync in the shape m16n8k16
    bfloat16: bool = False  # its conversions, and its MMAs
    tf32: bool = False
    nan_extremes: bool = False  # max.NaN and min.NaN
    l2_discard: bool = False
    tf32_nearest_even: bool = False
    stmatrix: bool = False
    dependent_launch: bool = False
    tma: bool = False  # with its mbarriers, the proxy fence, elect.sync and setmaxnreg
    tma_multicast: bool = False  # TMA writes the shared memory of other blocks
    clusters: bool = False
    wgmma: bool = False

    def blocks_of(self, threads: int) -> int:
        """How many blocks of so many threads one SM can schedule."""
        return min(self.sm_blocks, self.sm_threads // threads)

    @property
    def instructions(self) -> frozenset[str]:
        return frozenset(name for name, value in self._asdict().items() if value is True)

    @property
    def macros(self) -> dict[str, int]:
        """What the compiler defines for the headers."""
        return {f"HAS_{name.upper()}": int(value) for name, value in self._asdict().items() if type(value) is bool}


def _row(block_kib: int, sm_kib: int, threads: int, blocks: int, extra: int, instructions: str) -> Capabilities:
    flags = dict.fromkeys(instructions.split(), True)
    return Capabilities(block_kib << 10, sm_kib << 10, threads, blocks, extra, **flags)


_FROM_AMPERE = "cp_async mma_k16 bfloat16 tf32 nan_extremes l2_discard"
_FROM_HOPPER = f"{_FROM_AMPERE} tf32_nearest_even stmatrix dependent_launch tma clusters"

CAPABILITIES = {
    75: _row(64, 64, 1024, 16, 0, ""),
    80: _row(163, 164, 2048, 32, 0, _FROM_AMPERE),
    86: _row(99, 100, 1536, 16, 0, _FROM_AMPERE),
    87: _row(163, 164, 1536, 16, 0, _FROM_AMPERE),
    89: _row(99, 100, 1536, 24, 0, _FROM_AMPERE),
    90: _row(227, 228, 2048, 32, 0, f"{_FROM_HOPPER} tma_multicast wgmma"),
    100: _row(227, 228, 2048, 32, 24, f"{_FROM_HOPPER} tma_multicast"),
    110: _row(227, 228, 1536, 24, 24, f"{_FROM_HOPPER} tma_multicast"),
    120: _row(99, 100, 1536, 24, 24, _FROM_HOPPER),
}


def row_of(table: dict[int, Row], architecture: int) -> Row:
    """`architecture` is 90 for compute capability 9.0. One with no row of its own takes the row before it."""
    return table[max((known for known in table if known <= architecture), default=min(table))]


@cache
def capabilities_of(architecture: int) -> Capabilities:
    return row_of(CAPABILITIES, architecture)
