"""Compiling in other processes gives the same kernels, and leaves nothing behind."""

import subprocess
import sys
from contextlib import closing

import pytest

from minidl.core.dtypes import float16, float32
from minidl_cupy.device import cubins, workers
from minidl_cupy.device.headers import declarations, header
from minidl_cupy.device.kernel import Kernel

pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")

KERNELS = [Kernel("resize", header("kernels/conv/padded/resize.cuh").Resize(dtype)) for dtype in (float16, float32)]


@pytest.fixture(scope="module")
def expected():
    return [cubins.run_nvrtc(kernel, 80).cubin for kernel in KERNELS]


@pytest.fixture
def started(monkeypatch):
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1])
    return processes


@pytest.fixture
def busy(expected):
    """Workers, while another thread compiles in this process."""
    with closing(workers.Workers()) as pool, pool.here:
        yield pool


def compiled_by(pool):
    return [cubins.run_nvrtc(kernel, 80, pool.run).cubin for kernel in KERNELS]


def test_lone_kernels_start_no_process(expected, started):
    assert compiled_by(workers.Workers()) == expected and not started


def test_one_worker_gives_the_same_cubins_one_after_another_and_ends(expected, busy, started, monkeypatch):
    monkeypatch.delattr(workers, "run_job")
    assert compiled_by(busy) == expected
    busy.close()
    assert len(started) == 1 and started[0].returncode is not None


def test_a_worker_ends_with_its_input(busy, started):
    compiled_by(busy)
    started[0].stdin.close()
    assert started[0].wait(30) == 0


def test_a_killed_worker_only_costs_time(expected, busy, started):
    compiled_by(busy)
    started[0].kill()
    assert compiled_by(busy) == expected and len(started) == 1


@pytest.mark.parametrize("executable", ["no such program", "false", "echo"])
def test_an_interpreter_that_does_not_serve_only_costs_time(expected, busy, started, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert compiled_by(busy) == expected and all(process.returncode is not None for process in started)


def test_a_frozen_application_is_not_started_again(expected, started, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    pool = workers.Workers()
    with pool.here:
        assert compiled_by(pool) == expected and not started


def test_a_compile_error_is_the_same_from_a_worker(busy):
    with pytest.raises(cubins.CompileError, match=r"(?s)NVRTC_ERROR_COMPILATION.*Missing"):
        cubins.run_nvrtc(
            Kernel("broken", declarations("struct Broken { struct Params {}; Missing member; };").Broken), 80, busy.run
        )
