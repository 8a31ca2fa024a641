"""Times the three passes of a table of convolution layers: beside cuDNN, if a PyTorch with CUDA is installed."""

import argparse
import csv
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

from minidl.core import dtypes
from minidl.core.errors import BackendUnavailableError
from minidl_cupy.benchmark.report import Row, print_report
from minidl_cupy.benchmark.table import TABLE, Layer, table_layers
from minidl_cupy.benchmark.timer import Timer
from minidl_cupy.device.availability import require_card
from minidl_cupy.device.interface import Device, DeviceProperties
from minidl_cupy.kernels.conv.autotune import shortlist, tuned_algorithm
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import PASSES, Problem

TIMERS = "minidl.layer_timers"  # the entry points of `Timer`s that have a baseline
DTYPES = ("bfloat16", "float16", "float32")

# Measured on an H100 and an H200: a large copy as a share of the driver's figure, and a large product by wgmma.
_COPY_SHARE, _WGMMA_MULTIPLY_ADDS = 0.894, 1511


def floor_us(problem: Problem, gpu: DeviceProperties) -> float:
    rates = gpu.rates
    multiply_adds = (_WGMMA_MULTIPLY_ADDS if gpu.has.wgmma else rates.mma) * 2 / problem.dtype.itemsize
    streaming = problem.moved_bytes / (_COPY_SHARE * rates.bytes_per_us_per_sm)
    return max(streaming, problem.geometry.flops / (2 * multiply_adds * rates.cycles_per_us)) / gpu.sm_count


def _problems(layer: Layer, dtype: str) -> list[Problem]:
    return [Problem(conv_pass, layer.geometry, dtypes.from_name(dtype)) for conv_pass in PASSES]


def _choices(problem: Problem, device: Device, options: argparse.Namespace) -> dict[str, Plan]:
    plans = candidate_plans(problem, device.properties)
    names = {"default": plans[0].algorithm} | ({"tuned": tuned_algorithm(problem, device)} if options.tuned else {})
    return {
        choice: matching[0]
        for choice, name in (names | {name: name for name in options.also}).items()
        if (matching := [plan for plan in plans if name in (plan.algorithm, plan.family)])
    }


def _measure(layer: Layer, dtype: str, timer: Timer, options: argparse.Namespace) -> Iterator[Row]:
    chosen = {problem: _choices(problem, timer.device, options) for problem in _problems(layer, dtype)}
    distinct = {problem: {plan.algorithm: plan for plan in plans.values()} for problem, plans in chosen.items()}
    for problem, (cudnn_us, ours_us) in zip(chosen, timer.times(layer, distinct), strict=True):
        floor, names = floor_us(problem, timer.device.properties), (layer.family, layer.name, problem.conv_pass)
        for choice, plan in chosen[problem].items():
            yield Row(dtype, choice, *names, plan.algorithm, floor, cudnn_us, ours_us[plan.algorithm])


def run(layers: Sequence[Layer], timer: Timer, options: argparse.Namespace) -> list[Row]:
    """Prints each row as it is timed, and then a summary."""
    device, rows = timer.device, []
    layers = [layer for layer in layers if not options.only or {layer.family, layer.name} & set(options.only)]
    if not layers:
        sys.exit(f"--only takes families or layers of the table, got {' '.join(options.only or [])}")
    default = DTYPES[0] if device.properties.has.bfloat16 else DTYPES[1]
    cases = [(layer, dtype) for dtype in options.dtypes or [default] for layer in layers]
    ranked = (candidate_plans(problem, device.properties) for case in cases for problem in _problems(*case))
    wanted = (plan for plans in ranked for plan in (shortlist(plans) if options.tuned else plans[:1]))
    device.prepare(launch.kernel for plan in wanted for launch in plan.launches)
    print(timer.title(), ",".join(Row._fields), sep="\n\n")
    with timer.running(), open(options.csv or os.devnull, "w", newline="", buffering=1) as file:
        csv.writer(file).writerow(Row._fields)
        for layer, dtype in cases:
            if not timer.has_room(_problems(layer, dtype)[0]):
                print(f"{layer.name} in {dtype} is left out: the card has too little memory to time it")
                continue
            for row in _measure(layer, dtype, timer, options):
                rows.append(row)
                csv.writer(file).writerow(row.cells)
                print(",".join(row.cells), flush=True)
    print_report(rows)
    return rows


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--table", type=Path, default=TABLE)
    parser.add_argument("--only", nargs="+", help="families or layers, by name")
    parser.add_argument(
        "--dtypes", nargs="+", choices=DTYPES, help="by default the first that the card has; float32 is TF32"
    )
    parser.add_argument("--tuned", action="store_true", help="also time the autotuner's choice")
    parser.add_argument(
        "--also", nargs="+", default=[], help="also time these algorithms, or the best of these families"
    )
    parser.add_argument("--csv", type=Path)


def card() -> Device:
    try:
        require_card()
        from minidl_cupy.device.cupy_device import current_device  # imports CuPy

        return current_device()
    except (BackendUnavailableError, ValueError) as error:
        sys.exit(f"Nothing was timed: {error}")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m minidl layers", description=__doc__)
    add_options(parser)
    parser.add_argument("--alone", action="store_true", help="leave cuDNN out")
    options = parser.parse_args(arguments)
    timer = Timer(card())
    for entry in () if options.alone else entry_points(group=TIMERS):
        with suppress(ImportError, BackendUnavailableError):
            timer = entry.load()(timer.device)
    run(table_layers(options.table), timer, options)
    return 0
