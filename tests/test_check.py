"""python -m minidl check"""

import contextlib
import getpass
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from minidl import __main__ as command
from minidl.check import report
from minidl.check.cases import CASES
from minidl.check.trial import Trial
from minidl.core.registry import get_backend
from minidl_cupy.executor.backend import CupyBackend
from tests.cards import H200, RTX_4090, RTX_5090
from tests.emulator import EmulatedDevice, emulated_device

SMALL = [
    case._replace(input=input)
    for name, input in {"conv, narrow": (2, 32, 5, 6), "max pool": (3, 8, 6, 7)}.items()
    for case in CASES
    if case.name == name
]


class PlanningOnly(EmulatedDevice):
    def preparing(self):
        return contextlib.nullcontext(lambda kernels: None)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command on an emulated card, whose launches pass through `fault`."""

    def run(fault=lambda launch: launch):
        class Card(EmulatedDevice):
            def start(self, function, launch, params):
                super().start(function, fault(launch), params)

        backend = CupyBackend(Card(emulated_device().properties))
        monkeypatch.setattr(report, "ELEMENTS_PER_SM", 5000)
        monkeypatch.setattr(command, "get_backend", lambda name: backend)
        monkeypatch.setattr(command, "check", lambda backend: report.check(backend, SMALL))
        return command.main(["check"]), capsys.readouterr().out

    return run


def test_a_sound_card_passes_and_its_kernels_are_named(run):
    status, text = run()
    assert status == 0 and "2 of 2 cases passed" in text and "conv_" in text and "fused_" in text


def test_a_block_that_never_runs_fails_its_case_and_no_other(run):
    def lose_a_block(launch):
        is_hit = launch.kernel.name.startswith("conv") and max(launch.grid) > 1
        return replace(launch, grid=tuple(max(size - 1, 1) for size in launch.grid)) if is_hit else launch

    status, text = run(lose_a_block)
    assert status == 1 and re.search(r"FAIL conv, narrow.* is wrong in \d+ places", text) and "ok   max pool" in text


def test_an_error_is_reported_without_the_users_name_or_home(run, monkeypatch):
    def fail(launch):
        raise RuntimeError(f"cannot read {Path.home()}/x.cubin or /tmp/cache_{getpass.getuser()}")

    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("LOGNAME", "ada")
    status, text = run(fail)
    assert status == 1 and text.count("RuntimeError: cannot read ~/x.cubin or /tmp/cache_<user>") == 2


@pytest.mark.parametrize("fault", ["a percent off", "other bits"])
def test_small_faults_are_caught_too(monkeypatch, fault):
    (case,) = (case for case in CASES if case.name == "linear, full float32")
    backend, seen = type(get_backend("numpy"))(), []
    trial = Trial(case, backend, elements=200_000)
    assert trial.repeats == 2 and trial.run() < 1

    def to_host(buffer):
        seen.append(array := type(backend).to_host(backend, buffer).copy())
        array.flat[-1] += 0.01 if fault == "a percent off" else 1e-6 * len(seen)
        return array

    monkeypatch.setattr(backend, "to_host", to_host)
    with pytest.raises(AssertionError, match="is wrong in 1 places" if fault == "a percent off" else fault):
        trial.run()


@pytest.mark.parametrize("gpu", [H200, RTX_4090, RTX_5090], ids=lambda gpu: gpu.name)
def test_the_cases_reach_every_family_that_a_card_has(gpu):
    backend = CupyBackend(PlanningOnly(gpu))
    programs = [Trial(case, backend, report.ELEMENTS_PER_SM * gpu.sm_count).program for case in CASES]
    text = " ".join(name for names in backend.compile_ahead(programs) for name in names)
    wanted = [
        "narrow:",
        "rolling:",
        "stem:",
        "banded",
        "thin:",
        "depthwise:sliding",
        "toeplitz",
        "hankel",
        "padded:",
        "fma",
        "split_k",
        "sort",
    ]
    wanted += ["wgmma:", "shifted", "window:", "matmul_wgmma", "attention"] if gpu.has.wgmma else ["mma:stacked"]
    wanted += [] if gpu.has.wgmma else ["-tma" if gpu.has.tma else "mma:abreast"]
    assert [name for name in wanted if name not in text] == []


def test_with_no_card_nothing_passes():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", "minidl", "check"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "backend numpy: works" in done.stdout and "Nothing was checked" in done.stderr


@pytest.mark.gpu
def test_the_card_passes():
    assert report.check(get_backend("cupy"))
