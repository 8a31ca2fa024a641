"""The layer benchmark's tables, in Markdown, and its chart."""

from collections.abc import Callable, Iterable
from pathlib import Path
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
    cudnn_us: float
    ours_us: float

    @property
    def speed(self) -> float:
        return self.cudnn_us / self.ours_us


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
    summed = sum(row.cudnn_us for row in rows) / sum(row.ours_us for row in rows)
    return f"{geometric_mean(row.speed for row in rows):.2f} ({summed:.2f})"


def print_report(rows: list[Row]) -> None:
    for title, run in grouped(rows, lambda row: f"{row.dtype}, {row.choice}").items():
        print(f"\n{title}: speed over cuDNN's, as the geometric mean (and by summed time)\n")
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
        losses = sorted((row for row in run if row.speed < 1), key=lambda row: row.speed)
        print(
            f"{len(losses)} of {len(run)} rows lose: "
            + ", ".join(f"{r.layer} {r.conv_pass} {r.speed:.2f}" for r in losses)
        )


def draw_chart(rows: list[Row], card: str, path: Path) -> None:
    """One panel a pass, for the first dtype with the default dispatch."""
    import matplotlib.pyplot as plt

    rows = [row for row in rows if (row.dtype, row.choice) == (rows[0].dtype, "default")]
    passes = grouped(rows, lambda row: row.conv_pass)
    figure, panels = plt.subplots(1, len(passes), figsize=(12, 1.5 + len(rows) / 17), sharey=True, layout="constrained")
    for panel, (conv_pass, members) in zip(panels, passes.items(), strict=True):
        places = range(len(members))
        panel.hlines(places, [row.ours_us for row in members], [row.cudnn_us for row in members], color="0.8", zorder=1)
        panel.scatter([row.floor_us for row in members], places, marker="|", color="0.3", label="floor")
        panel.scatter([row.cudnn_us for row in members], places, s=22, color="tab:orange", label="cuDNN")
        panel.scatter([row.ours_us for row in members], places, s=22, color="tab:blue", label="minidl")
        panel.set_yticks(places, [f"{row.family} / {row.layer}" for row in members], fontsize=8)
        mean = geometric_mean(row.speed for row in members)
        panel.set(
            xscale="log",
            xlabel="microseconds (less is better)",
            title=f"{conv_pass}: {mean:.2f}x",
            ylim=(len(members), -1),
        )
    panels[0].legend(loc="upper right")
    figure.suptitle(f"{rows[0].dtype} on {card}")
    figure.savefig(path, dpi=90)
