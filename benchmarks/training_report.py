"""The tables of the training benchmark. A figure that a failed side did not give is a dash."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

Figures = dict[str, float]  # of one network, by "side step", "side first" and "side peak"


class Column(NamedTuple):
    title: str
    value: Callable[[Figures], float]
    digits: int = 2
    loses: Callable[[float], bool] | None = None  # for a ratio


def figure(title: str, key: str, digits: int = 2) -> Column:
    return Column(title, lambda found: found[key], digits)


def speed(theirs: Callable[[Figures], float], ours: Callable[[Figures], float]) -> Column:
    return Column("Speed", lambda found: theirs(found) / ours(found), loses=lambda value: value < 1)


def speeds(ours: Column, theirs: Column) -> list[Column]:
    return [ours, theirs, speed(theirs.value, ours.value)]


def costs(ours: Column, theirs: Column) -> list[Column]:
    ratio = Column("Ours over it", lambda found: ours.value(found) / theirs.value(found), loses=lambda value: value > 1)
    return [ours, theirs, ratio]


def better_mode(side: str) -> Callable[[Figures], float]:
    return lambda found: min(found[f"{side} default"], found[f"{side} reduce-overhead"])


TABLES = {
    "minidl.compile against PyTorch's best, ms": [
        *speeds(figure("Compiled step", "minidl compiled", 3), figure("PyTorch's best", "inductor graph", 3)),
        figure("Autotuned", "minidl tuned", 3),
    ],
    "minidl's eager step against PyTorch's, ms": [
        *costs(figure("Eager step", "minidl eager"), figure("PyTorch eager", "inductor eager")),
        figure("Recorded", "minidl recorded"),
        figure("Recorded, with item()", "minidl reading"),
        figure("Eager, with item()", "minidl eager reading"),
    ],
    "minidl.compile's first step, {cold}, s": [
        *costs(figure("Empty caches", "minidl first"), figure("torch.compile", "inductor first")),
        figure("Warm cache", "warm first"),
    ],
    "minidl.compile's peak memory, MiB": costs(
        figure("Peak", "minidl peak", 0), figure("PyTorch eager", "inductor eager peak", 0)
    ),
    "The backend and Inductor, each in one CUDA graph, ms": speeds(
        figure("Backend", "backend graph", 3), figure("Inductor", "inductor graph", 3)
    ),
    "The backend and Inductor as users write it, each in its better mode, ms": [
        figure("Backend", "backend default"),
        figure("With reduce-overhead", "backend reduce-overhead"),
        figure("Inductor", "inductor default"),
        figure("With reduce-overhead", "inductor reduce-overhead"),
        speed(better_mode("inductor"), better_mode("backend")),
    ],
    "The backend's first step with empty caches, {cold}, s": costs(
        figure("Backend", "backend first"), figure("Inductor", "inductor first")
    ),
    "The backend's peak memory, MiB": costs(
        figure("Backend", "backend peak", 0), figure("Inductor", "inductor peak", 0)
    ),
    "convert against PyTorch, both eager, ms": speeds(
        figure("Converted", "convert converted"), figure("PyTorch", "convert eager")
    ),
}


def _value(column: Column, found: Figures) -> float:
    try:
        return column.value(found)
    except KeyError:
        return math.nan


def _cell(column: Column, value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.{column.digits}f}"


def report(results: dict[str, Figures], tables: dict[str, list[Column]]) -> str:
    """Each table that has a figure of ours, and then the rows that we lose."""
    lines, lost = [], []
    for title, columns in tables.items():
        rows = {name: [_value(column, found) for column in columns] for name, found in results.items()}
        if all(math.isnan(row[0]) for row in rows.values()):
            continue
        rows = {name: row for name, row in rows.items() if not all(map(math.isnan, row))}
        shown = [at for at in range(len(columns)) if not all(math.isnan(row[at]) for row in rows.values())]
        lines += [f"### {title}", "", f"| Network | {' | '.join(columns[at].title for at in shown)} |"]
        lines.append("|---" * (len(shown) + 1) + "|")
        lines += [
            f"| {name} | {' | '.join(_cell(columns[at], row[at]) for at in shown)} |" for name, row in rows.items()
        ]
        for at in shown:
            if loses := columns[at].loses:
                ratios = {name: row[at] for name, row in rows.items() if not math.isnan(row[at])}
                mean, low, high = (of(ratios.values()) for of in (statistics.geometric_mean, min, max))
                lines += ["", f"Geometric mean of {len(ratios)}: {mean:.2f}, from {low:.2f} to {high:.2f}."]
                lost += [f"- {title}: {name}, {ratio:.2f}" for name, ratio in ratios.items() if loses(ratio)]
        lines.append("")
    return "\n".join([*lines, "Rows that we lose:" if lost else "We lose none of the rows above.", *lost])
