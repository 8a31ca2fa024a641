"""The layer benchmark's tables, in Markdown."""

from collections.abc import Callable, Iterable
from statistics import geometric_mean
from typing import NamedTuple


class Row(NamedTuple):
    dtype: str
    choice: str  # "default", "tuned", or a forced algorithm
    family: str
    layer: str
    conv_pass: str
    algorithm: str
    floor_us: float
    cudnn_us: float | None
    ours_us: float

    @property
    def baseline_us(self) -> float:
        return self.floor_us if self.cudnn_us is None else self.cudnn_us

    @property
    def speed(self) -> float:
        return self.baseline_us / self.ours_us

    @property
    def cells(self) -> list[str]:
        return [f"{cell:.1f}" if isinstance(cell, float) else str(cell or "") for cell in self]


def grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _print_table(header: list[str], lines: Iterable[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *lines):
        print(f"| {' | '.join(cells)} |")
    print()


def _ratios(rows: list[Row]) -> str:
    summed = sum(row.baseline_us for row in rows) / sum(row.ours_us for row in rows)
    return f"{geometric_mean(row.speed for row in rows):.2f} ({summed:.2f})"


def print_report(rows: list[Row]) -> None:
    for title, run in grouped(rows, lambda row: f"{row.dtype}, {row.choice}").items():
        baseline = "the floor" if run[0].cudnn_us is None else "cuDNN"
        print(f"\n{title}: speed over {baseline}'s, as the geometric mean (and by summed time)\n")
        passes = list(grouped(run, lambda row: row.conv_pass))
        families = {**grouped(run, lambda row: row.family), "all": run}
        _print_table(
            ["family", *passes, "all", "worst row"],
            (
                [
                    name,
                    *map(_ratios, grouped(members, lambda row: row.conv_pass).values()),
                    _ratios(members),
                    f"{min(row.speed for row in members):.2f}",
                ]
                for name, members in families.items()
            ),
        )
        if run[0].cudnn_us is None:
            continue
        losses = sorted((row for row in run if row.speed < 1), key=lambda row: row.speed)
        print(
            f"{len(losses)} of {len(run)} rows lose: "
            + ", ".join(f"{r.layer} {r.conv_pass} {r.speed:.2f}" for r in losses)
        )
