"""The tables that tell fprop_dgrad.cuh which box each tap of each phase reads."""

import itertools
from typing import NamedTuple

from minidl_cupy.device.kernel import Fields
from minidl_cupy.kernels.conv.im2col import MAX_BOX_POINTS, Im2col, Im2colAxis


class TapTable(NamedTuple):
    im2col: Im2col
    taps: list[Fields]
    phases: list[Fields]
    boxes: int  # of one chunk, in all phases together
    halo_rows: int
    outside_share: float


def tap_table(im2col: Im2col) -> TapTable | None:
    taps: list[Fields] = []
    phases = []
    for phase in itertools.product(*(axis.phases for axis in im2col.axes)):
        by_box: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for reads in itertools.product(*(axis_phase.taps for axis_phase in phase)):
            filter_taps, positions = zip(*reads, strict=True)
            shifts, offset = zip(*map(Im2colAxis.place, im2col.axes, positions), strict=True)
            by_box.setdefault(offset, []).append((im2col.tap_number(filter_taps), im2col.rows_to(shifts)))
        first_tap = len(taps)
        for offset, sharers in by_box.items():
            for at, (tap, row) in enumerate(sharers):
                use = Fields(first_row=row, begins_box=len(sharers) * (at == 0), ends_box=at == len(sharers) - 1)
                taps.append(Fields(use=use, offset=offset, filter_tap=tap))
        first_position = [axis_phase.first_position for axis_phase in phase]
        phases.append(Fields(first_tap=first_tap, end_tap=len(taps), boxes=len(by_box), first_position=first_position))
    halo_rows = max((tap["use"]["first_row"] for tap in taps), default=MAX_BOX_POINTS)
    boxes = sum(phase["boxes"] for phase in phases)
    return (
        TapTable(im2col, taps, phases, boxes, halo_rows, im2col.outside_share) if halo_rows < MAX_BOX_POINTS else None
    )
