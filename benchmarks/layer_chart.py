"""The layer benchmark's chart."""

from pathlib import Path
from statistics import geometric_mean

from minidl_cupy.benchmark.report import Row, grouped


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
