"""Races the PyTorch backend against Inductor on today's models, both in CUDA graphs, in bfloat16 autocast.

    python -m benchmarks.race [MODEL ...] [--measures training inference-64 inference-1] [--csv race.csv]

Training includes fused AdamW. In inference both have freezing. Results are checked against eager PyTorch first, and
a row that fails has no speed. Each row has a process of its own: they compile side by side, and take turns on the card.
"""

import argparse
import csv
import logging
import sys
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.model_zoo import MODELS, RACED, Model, full_size
from benchmarks.processes import Outcome, Turn, outcomes
from benchmarks.race_sides import Race, Timing
from benchmarks.training_report import Figures, figure, report, speeds
from benchmarks.training_sides import import_torch
from minidl_cupy.device.batch import usable_cores

TITLES = {
    "training": "A training step with AdamW, ms",
    "inference-64": "Inference at batch 64, both with freezing, ms",
    "inference-1": "Inference at batch 1, both with freezing, ms",
}
COLUMNS = ("model", "measure", "batch", *Timing._fields)
SMALL_BATCH = 4
FAILURES_SHOWN = 3

Case = tuple[str, str, int]  # a model, a measure and a batch size
Row = dict[str, Any]  # by column


def model_of(name: str, is_small: bool) -> Model:
    if is_small and name not in MODELS:
        raise ValueError(f"{name!r} has no small version; these have: {', '.join(MODELS)}")
    return MODELS[name] if is_small else full_size(name)


def batch_of(model: Model, measure: str, is_small: bool) -> int:
    size = model.batch if measure == "training" else int(measure.partition("-")[2])
    return min(size, SMALL_BATCH) if is_small else size


def settle(device: str) -> None:
    """Sets up a row's process."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = usable_cores()  # it was set before this process got its share of them
    import_torch(device)


def work(options: argparse.Namespace, lock: str, case: Case) -> Timing:
    settle(options.device)
    (name, measure, size), turn = case, Turn(lock, options.patience)
    return Race(model_of(name, options.small), measure == "training", size, options.device, turn).run()


def row_of(outcome: Outcome) -> Row:
    row, timing = dict(zip(COLUMNS, outcome.case, strict=False)), outcome.result
    if timing is None:
        return dict.fromkeys(COLUMNS, "") | row | {"failures": outcome.error.strip().splitlines()[-1]}
    more = [f"and {count} more" for count in [len(timing.failures) - FAILURES_SHOWN] if count > 0]
    texts = {"fallbacks": " ".join(timing.fallbacks), "failures": "; ".join(timing.failures[:FAILURES_SHOWN] + more)}
    return (
        row
        | {name: f"{value:.4f}" if isinstance(value, float) else value for name, value in timing._asdict().items()}
        | texts
    )


def summary(rows: list[Row]) -> str:
    """Of the latest row of each model and measure."""
    latest = {(row["model"], row["measure"]): row for row in rows}
    results: dict[str, Figures] = defaultdict(dict)
    for (name, measure), row in latest.items():
        if not row["failures"]:
            results[name] |= {f"{side} {measure}": float(row[f"{side}_ms"]) for side in ("backend", "inductor")}
    tables = {
        title: speeds(figure("Backend", f"backend {measure}", 3), figure("Inductor", f"inductor {measure}", 3))
        for measure, title in TITLES.items()
    }
    devices = " and ".join(sorted({row["device"] for row in latest.values() if row["device"]})) or "no device"
    failures = [f"- {' '.join(key)}: {row['failures']}" for key, row in latest.items() if row["failures"]]
    return "\n".join([f"\n## On {devices}\n", report(results, tables), *["\nFailures:"] * bool(failures), *failures])


def parse(arguments: list[str] | None) -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = f"any of timm's or torchvision's; by default {', '.join(RACED)}"
    parser.add_argument("models", nargs="*", metavar="MODEL", help=known)
    parser.add_argument("--measures", nargs="*", choices=list(TITLES), default=list(TITLES), help="none only reports")
    parser.add_argument("--csv", type=Path, help="gets each row as it comes; the report includes its earlier ones")
    parser.add_argument("--processes", type=int, default=max(usable_cores() // 2, 1))
    parser.add_argument("--seconds", type=float, default=3600, help="the time limit; what is left then fails")
    parser.add_argument("--patience", type=int, default=240, help="seconds for which a row may keep the card")
    parser.add_argument("--small", action="store_true", help="small models and batches, to try the script")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU only tries the script")
    options = parser.parse_args(arguments)
    for name in ("processes", "patience"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be 1 or more, got {getattr(options, name)}")
    if options.device == "cuda" and options.measures and not torch.version.cuda:
        parser.error("this PyTorch has no CUDA; to try the script on the CPU, add --device cpu --small")
    try:
        models = {name: model_of(name, options.small) for name in options.models or RACED}
    except ValueError as error:
        parser.error(str(error))
    return options, [
        (name, measure, batch_of(model, measure, options.small))
        for measure in dict.fromkeys(options.measures)
        for name, model in models.items()
    ]


def main(arguments: list[str] | None = None) -> int:
    options, cases = parse(arguments)
    with tempfile.TemporaryDirectory() as folder, open(options.csv or f"{folder}/rows", "a+", 1, newline="") as file:
        file.seek(0)
        rows, writer, left = list(csv.DictReader(file)), csv.DictWriter(file, COLUMNS), list(cases)
        if not file.tell():
            writer.writeheader()
        earlier, job = len(rows), partial(work, options, f"{folder}/turn")
        try:
            for outcome in outcomes(job, [[case] for case in cases], options.processes, options.seconds):
                left.remove(outcome.case)
                rows.append(row := row_of(outcome))
                writer.writerow(row)
                cells = ", ".join(f"{name} {value}" for name, value in row.items() if value)
                print(f"{outcome.error}[{outcome.seconds:.0f} s] {cells}", flush=True)
        finally:  # an interrupted run keeps its rows
            print(summary(rows), *(f"Not reached: {name} {measure}" for name, measure, _ in left), sep="\n", flush=True)
    return int(bool(left) or any(row["failures"] for row in rows[earlier:]))


if __name__ == "__main__":
    sys.exit(main())
