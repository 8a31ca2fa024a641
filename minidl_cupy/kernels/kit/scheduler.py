"""The parameters of scheduler.cuh."""

import math

from minidl_cupy.device.kernel import Fields


def persistent_blocks(work_tiles: int, most: int, phases: int) -> int:
    """As many blocks as can each meet every phase, in turn or by their rotation."""
    blocks = min(work_tiles, most)
    while blocks < work_tiles and math.gcd(blocks, phases) not in (1, phases):
        blocks -= 1
    return blocks


def rotating_phases(work_tiles: int, blocks: int, phases: int) -> Fields:
    """The phases need not rotate if a block meets them all in turn as it is."""
    return Fields(count=phases, tiles_in_a_wave=work_tiles if blocks % phases else blocks // phases)


def k_splits_of(k_tiles: int, splits: int) -> Fields:
    return Fields(k_tiles=k_tiles // splits, longer_splits=k_tiles % splits)
