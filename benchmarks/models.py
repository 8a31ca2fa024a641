"""Runs timm's and torchvision's models through `torch.compile(backend="minidl")`, against eager PyTorch.

    python -m benchmarks.models [MODEL ...] [--device cpu] [--dtypes bfloat16 float32] [--modes train frozen inference]

Every output, gradient and running statistic must be about as near to float64's as eager PyTorch's is, and no classifier
may leave a convolution, product, norm, pool or activation to PyTorch. bfloat16 means autocast and channels-last, and
float32 means no TF32 and PyTorch's default strides. Each model has a process of its own, and several run at once.
"""

import argparse
import itertools
import logging
import sys
import warnings
from collections import defaultdict
from functools import partial

import torch

from benchmarks.model_check import MODES, Verdict, check
from benchmarks.model_zoo import MODELS
from benchmarks.processes import outcomes
from minidl_cupy.device.batch import usable_cores

BATCH = {"cpu": 4, "cuda": 8}
FAILURES_SHOWN = 5

Case = tuple[str, str, str]  # a model, a dtype and a mode


def work(options: argparse.Namespace, case: Case) -> Verdict:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # Dynamo's notes on graph breaks
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    (name, dtype, mode), device = case, options.device
    return check(MODELS[name], device, getattr(torch, dtype), mode, BATCH[device], dtype != "float32")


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
    groups = [list(group) for _, group in itertools.groupby(cases, key=lambda case: case[0])]
    for case, verdict, error, seconds in outcomes(partial(work, options), groups, options.processes, options.seconds):
        verdict = verdict or Verdict(0, 0, 0.0, 0.0, [], [error])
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
