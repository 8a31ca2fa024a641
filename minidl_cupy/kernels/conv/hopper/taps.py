"""The table that tells hopper/gather.cuh which run of pixels each tap of each phase reads."""

import itertools
import math
import struct
from typing import NamedTuple

from minidl_cupy.kernels.conv.hopper.runs import MAX_PHASES, MAX_RUN_PIXELS, MAX_TAPS, Runs, three

_TAP, _TAP_RANGE = struct.Struct("H2B4H"), struct.Struct("6H")


class TapTable(NamedTuple):
    """The kernel's `taps` and `ranges`, and what they amount to."""

    packed: bytes
    taps: int
    runs: int
    phases: int
    halo_rows: int


def tap_table(runs: Runs) -> TapTable | None:
    kernel = [axis.walk.kernel for axis in runs.axes]
    taps: list[tuple[int, ...]] = []
    ranges = []
    for phase in itertools.product(*(axis.phases for axis in runs.axes)):
        by_run: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for reads in itertools.product(*(axis_phase.taps for axis_phase in phase)):
            shifts, offsets = zip(
                *(axis.place(at) for axis, (_, at) in zip(runs.axes, reads, strict=True)), strict=True
            )
            filter_tap = sum(tap * math.prod(kernel[:index]) for index, (tap, _) in enumerate(reads))
            by_run.setdefault(offsets, []).append(
                (filter_tap, sum(shift * runs.pitch(i) for i, shift in enumerate(shifts)))
            )
        first_tap = len(taps)
        for offsets, sharers in by_run.items():
            taps += [
                (row, len(sharers) * (at == 0), at == len(sharers) - 1, *three(offsets), tap)
                for at, (tap, row) in enumerate(sharers)
            ]
        ranges.append((first_tap, len(taps), len(by_run), *three(tuple(axis_phase.first_cell for axis_phase in phase))))
    halo_rows = max((tap[0] for tap in taps), default=MAX_RUN_PIXELS)
    if halo_rows >= MAX_RUN_PIXELS:
        return None
    packed = b"".join(_TAP.pack(*tap) for tap in taps).ljust(MAX_TAPS * _TAP.size, b"\0")
    packed += b"".join(_TAP_RANGE.pack(*entry) for entry in ranges).ljust(MAX_PHASES * _TAP_RANGE.size, b"\0")
    return TapTable(packed, len(taps), sum(entry[2] for entry in ranges), len(ranges), halo_rows)
