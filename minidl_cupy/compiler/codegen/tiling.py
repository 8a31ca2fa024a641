"""How many threads go where: the run-time half of `Tiling` in sweeps.cuh."""

from functools import lru_cache
from typing import NamedTuple

from minidl_cupy.compiler.codegen.domain import Domain
from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import Fields, ceil_div, round_up

_HEADER = header("compiler/codegen/sweeps.cuh")
THREADS: int = _HEADER.SWEEP_THREADS
MAP_BLOCKS_PER_SM = 16  # enough waves that the last, partly filled one matters little
MAP_STEPS = 16  # at most, for each thread; more would not thin out the loads of fixed values any further
RESIDENT_BLOCKS: int = _HEADER.RESIDENT_BLOCKS
REDUCE_WAVES = 3  # at most: each block ends with a merge, and leaves a partial result
FULL_WAVES = 0.9  # the share of their places that blocks should fill
REDUCE_STEPS = 8  # at least, before a reduction is split and needs a second kernel
MERGE_STEPS = 4  # as many as `Merging` has in flight


class Tiling(NamedTuple):
    """In threads: `steps` is how many each sharer takes, in each of the `splits`."""

    columns: int
    sharers: int
    tiles: int
    steps: int
    splits: int

    @property
    def blocks(self) -> int:
        return self.tiles * self.splits

    def params(self, domain: Domain) -> Fields:
        along_sweep = domain.lanes_are_swept
        share = self.steps * self.sharers * (domain.lanes if along_sweep else 1)
        params = Fields(fixed_size=domain.fixed_size, swept_size=domain.swept_size, share=share, tiles=self.tiles)
        inner = self.sharers if along_sweep else self.columns
        return Fields(params, inner=inner, columns=self.columns, sharers=self.sharers)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@lru_cache(maxsize=1024)
def _columns_per_block(columns: int, most: int) -> int:
    """The width that leaves the fewest threads idle, of those that still read whole cache lines."""
    widths = range(min(columns, most), min(columns, most // 2, 16) - 1, -1)
    return max(widths, key=lambda width: THREADS // width / ceil_div(columns, width) if width else 0)


def _split(columns: int, sharers: int, tiles: int, rows: int, steps: int, unroll: int) -> Tiling:
    steps = round_up(max(steps, 1), unroll)
    return Tiling(columns, sharers, tiles, steps, max(1, ceil_div(rows, steps * sharers)))


def _in_whole_waves(columns: int, sharers: int, tiles: int, rows: int, unroll: int, wave: int) -> Tiling:
    """The fewest waves that blocks fill well."""

    def filled(tiling: Tiling) -> float:
        return min(tiling.blocks / round_up(tiling.blocks, wave), FULL_WAVES)

    shares = (ceil_div(rows, sharers * max(1, waves * wave // tiles)) for waves in range(1, REDUCE_WAVES + 1))
    return max(
        (_split(columns, sharers, tiles, rows, max(steps, REDUCE_STEPS), unroll) for steps in shares), key=filled
    )


def tile_map(domain: Domain, sm_count: int, unroll: int, pipelined: bool) -> Tiling:
    total, rows = domain.fixed_size // domain.lanes, domain.swept_size
    columns = _columns_per_block(total, THREADS)
    sharers, tiles = THREADS // columns, ceil_div(total, columns)
    if pipelined and tiles * rows >= sharers * sm_count * RESIDENT_BLOCKS * REDUCE_STEPS:
        return _in_whole_waves(columns, sharers, tiles, rows, unroll, sm_count * RESIDENT_BLOCKS)
    steps = min(MAP_STEPS, tiles * rows // (sharers * sm_count * MAP_BLOCKS_PER_SM))
    return _split(columns, sharers, tiles, rows, steps, unroll)


def tile_reduction(domain: Domain, sm_count: int, unroll: int) -> Tiling:
    wave = sm_count * RESIDENT_BLOCKS
    if domain.lanes_are_swept:
        total, rows = domain.fixed_size, domain.swept_size // domain.lanes
        sharers = min(_power_of_two(rows), 32)
        while sharers < min(THREADS, rows) and total * sharers < REDUCE_WAVES * wave * THREADS:
            sharers *= 2
        columns = THREADS // sharers
    else:
        total, rows = domain.fixed_size // domain.lanes, domain.swept_size
        columns = _columns_per_block(total, max(32, THREADS // _power_of_two(rows // REDUCE_STEPS)))
        sharers = max(1, min(THREADS // columns, rows))
    return _in_whole_waves(columns, sharers, ceil_div(total, columns), rows, unroll, wave)


def tile_merge(outputs: int, slots: int) -> Tiling:
    sharers = min(_power_of_two(ceil_div(slots, MERGE_STEPS)), THREADS // 2)
    columns = THREADS // sharers
    return Tiling(columns, sharers, ceil_div(outputs, columns), ceil_div(slots, sharers), 1)
