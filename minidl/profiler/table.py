"""Events as a table, with PyTorch's columns."""

from collections.abc import Callable, Sequence
from typing import Any


def _duration(microseconds: float) -> str:
    scale, unit = (1e6, "s") if microseconds >= 1e6 else (1e3, "ms") if microseconds >= 1e3 else (1, "us")
    return f"{microseconds / scale:.3f}{unit}"


def _text(label: str, width: int | None) -> str:
    """On one line, and with nothing that a terminal would act on."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in label)
    return text if width is None or len(text) <= width else f"{text[: max(width - 3, 0)]}..."


def format_table(
    rows: Sequence[Any], on_host: float, on_card: float, name_width: int | None, shapes_width: int | None
) -> str:
    columns: dict[str, Callable[[Any], str]] = {
        "Name": lambda row: _text(row.key, name_width),
        "Self CPU %": lambda row: f"{row.self_cpu_time_total / (on_host or 1):.2%}",
        "Self CPU": lambda row: _duration(row.self_cpu_time_total),
        "CPU total %": lambda row: f"{row.cpu_time_total / (on_host or 1):.2%}",
        "CPU total": lambda row: _duration(row.cpu_time_total),
        "CPU time avg": lambda row: _duration(row.cpu_time),
    }
    footer = [f"Self CPU time total: {_duration(on_host)}"]
    if on_card:
        columns["Self CUDA"] = lambda row: _duration(row.self_device_time_total)
        columns["Self CUDA %"] = lambda row: f"{row.self_device_time_total / on_card:.2%}"
        columns["CUDA total"] = lambda row: _duration(row.device_time_total)
        columns["CUDA time avg"] = lambda row: _duration(row.device_time)
        footer.append(f"Self CUDA time total: {_duration(on_card)}")
    columns["# of Calls"] = lambda row: str(row.count)
    if any(row.input_shapes for row in rows):
        columns["Input Shapes"] = lambda row: _text(str(row.input_shapes), shapes_width)
    cells = [[title, *map(cell, rows)] for title, cell in columns.items()]
    widths = [max(map(len, column)) for column in cells]
    titles, *lines = ("  ".join(map(str.rjust, line, widths)) for line in zip(*cells, strict=True))
    rule = "  ".join("-" * width for width in widths)
    return "\n".join([rule, titles, rule, *lines, rule, *footer, ""])
