"""Runs timm's and torchvision's models through `torch.compile(backend="minidl")`, against eager PyTorch.

    python -m benchmarks.models [MODEL ...] [--device cpu] [--dtypes bfloat16 float32] [--modes train frozen inference]

Every output, gradient and running statistic must be about as near to float64's as eager PyTorch's is, and no classifier
may leave a convolution, product, norm, pool or activation to PyTorch. bfloat16 means autocast and channels-last, and
float32 means no TF32 and PyTorch's default strides. Each model has a process of its own, and several run at once.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from benchmarks.model_check import MODES, Verdict, check
from benchmarks.model_zoo import MODELS
from minidl_cupy.device.batch import usable_cores
from minidl_cupy.device.workers import AT_HOME

BATCH = {"cpu": 4, "cuda": 8}
FAILURES_SHOWN = 5

Case = tuple[str, str, str]  # a model, a dtype and a mode


def keep_to_cores(slot: int, processes: int) -> None:
    """Or each process would start a compiler for every core of the machine."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        first, count = slot * len(cores) // processes, max(len(cores) // processes, AT_HOME)
        os.sched_setaffinity(0, {cores[at % len(cores)] for at in range(first, first + count)})


def work(cases: list[Case], options: argparse.Namespace, slot: int, results: Connection) -> None:
    keep_to_cores(slot, options.processes)
    device = options.device
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # Dynamo's notes on graph breaks
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    for name, dtype, mode in cases:
        start = time.perf_counter()
        try:
            verdict = check(MODELS[name], device, getattr(torch, dtype), mode, BATCH[device], dtype != "float32")
        except Exception:
            verdict = Verdict(0, 0, 0.0, 0.0, [], [traceback.format_exc()])
        results.send(((name, dtype, mode), verdict, time.perf_counter() - start))


def outcomes(cases: list[Case], options: argparse.Namespace) -> Iterator[tuple[Case, Verdict, float]]:
    """As they come, until the time is up."""
    context = multiprocessing.get_context("fork")  # this process never uses the card, and has done the slow imports
    waiting = [list(group) for _, group in itertools.groupby(cases, key=lambda case: case[0])]
    running: dict[Any, tuple[Any, list[Case], int]] = {}
    deadline = time.monotonic() + options.seconds
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            while waiting and len(running) < options.processes:
                (receiver, sender), group = context.Pipe(duplex=False), waiting.pop(0)
                slot = min(set(range(options.processes)) - {taken for _, _, taken in running.values()})
                process = context.Process(target=work, args=(group, options, slot, sender))
                process.start()
                sender.close()
                running[receiver] = process, group, slot
            for receiver in wait(list(running), left):
                process, group, _ = running[receiver]
                try:
                    yield receiver.recv()
                    group.pop(0)
                except EOFError:
                    process.join()
                    del running[receiver]
                    ended = Verdict(0, 0, 0.0, 0.0, [], [f"its process ended with status {process.exitcode}"])
                    yield from ((case, ended, 0.0) for case in group)
    finally:
        for process, _, _ in running.values():
            process.kill()


def report(case: Case, verdict: Verdict, seconds: float) -> None:
    figures = f"{verdict.tensors:7} {verdict.batches:7} {verdict.eager_error:13.1e} {verdict.worst:11.2f}"
    outcome = "FAILED" if verdict.failures else "ok"
    lines = [f"{case[0]:34}{case[1]:10}{case[2]:10}{figures} {len(verdict.fallbacks):9} {seconds:7.1f}  {outcome}"]
    lines += [f"    {failure}" for failure in verdict.failures[:FAILURES_SHOWN]]
    if len(verdict.failures) > FAILURES_SHOWN:
        lines.append(f"    and {len(verdict.failures) - FAILURES_SHOWN} more")
    print("\n".join(lines), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"by default all of {', '.join(MODELS)}")
    parser.add_argument("--device", choices=list(BATCH), default="cuda" if torch.version.cuda else "cpu")
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["train"])
    parser.add_argument("--processes", type=int, default=usable_cores())
    parser.add_argument("--seconds", type=float, default=3600, help="the time limit; what is left then fails")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"no model is named {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    if options.processes < 1:
        parser.error(f"--processes must be 1 or more, got {options.processes}")
    dtypes = options.dtypes or (["bfloat16", "float32"] if options.device == "cuda" else ["float32"])
    cases = [
        (name, dtype, mode)
        for name, dtype, mode in itertools.product(options.models or MODELS, dtypes, options.modes)
        if mode == "train" or MODELS[name].task != "detection"  # whose choice of boxes rounding changes
    ]
    print(f"{'model':34}{'dtype':10}{'mode':10}tensors batches eager's error error/bound fallbacks seconds", flush=True)
    verdicts, users = {}, defaultdict(set)
    for case, verdict, seconds in outcomes(cases, options):
        report(case, verdict, seconds)
        verdicts[case] = verdict
        for fallback in verdict.fallbacks:
            users[fallback].add(case[0])
    for fallback, names in sorted(users.items()):
        print(f"in PyTorch: {fallback} ({', '.join(sorted(names))})")
    if late := [" ".join(case) for case in cases if case not in verdicts]:
        print(f"out of time: {', '.join(late)}")
    passed = sum(not verdict.failures for verdict in verdicts.values())
    print(f"{passed} of {len(cases)} runs agree, of {len({case[0] for case in cases})} models")
    return int(passed < len(cases))


if __name__ == "__main__":
    sys.exit(main())
