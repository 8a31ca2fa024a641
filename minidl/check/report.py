"""Runs the cases, and prints what a bug report needs and nothing about its author."""

import getpass
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from minidl.check.cases import CASES, Case
from minidl.check.trial import Trial
from minidl.core.backend import Backend
from minidl.core.capabilities import CompilesAhead, DescribesDevice, SelectsDevice

ELEMENTS_PER_SM = 1 << 16  # two of the largest tiles, so that persistent blocks loop
_LONGEST_ERROR = 600


def anonymous(text: str) -> str:
    with suppress(RuntimeError):  # there may be no home, and no name
        if len(home := str(Path.home())) > 1:
            text = text.replace(home, "~")
    with suppress(KeyError, OSError):
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "<user>", text)
    return text


def _described(error: Exception) -> str:
    kind = "" if type(error) is AssertionError else f"{type(error).__name__}: "
    return kind + anonymous(" ".join(str(error).split()))[:_LONGEST_ERROR]


def _sm_count(backend: Backend) -> int:
    if isinstance(backend, DescribesDevice) and isinstance(backend, SelectsDevice):
        return backend.device_properties(backend.current_device())["multi_processor_count"]
    return 1


def check(backend: Backend, cases: Sequence[Case] = CASES) -> bool:
    """Whether all passed. A failure of any kind is reported, and the next case runs."""
    start, failed = time.perf_counter(), 0
    trials = [Trial(case, backend, ELEMENTS_PER_SM * _sm_count(backend)) for case in cases]
    kernels: list[list[str]] = [[] for _ in trials]
    try:
        if isinstance(backend, CompilesAhead):
            kernels = backend.compile_ahead([trial.program for trial in trials])
    except Exception as error:  # each case now compiles its own, so the fault is laid at the right one
        print(f"Compiling all kernels together failed: {_described(error)}")
    print(f"Compiled in {time.perf_counter() - start:.0f} s. An error is given as a share of its bound.", flush=True)
    for trial, names in zip(trials, kernels, strict=True):
        try:
            outcome, detail = "ok", f"error {trial.run():.2f}"
        except Exception as error:
            outcome, detail, failed = "FAIL", _described(error), failed + 1
        shape, dtype = trial.program.inputs[1].spec
        print(f"{outcome:5}{trial.case.name}; {dtype.name} {shape}: {detail}", flush=True)
        if names:
            print(f"       {', '.join(dict.fromkeys(names))}", flush=True)
    print(f"{len(trials) - failed} of {len(trials)} cases passed, in {time.perf_counter() - start:.0f} s")
    return not failed
