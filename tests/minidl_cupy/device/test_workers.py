"""Compiling in other processes gives the same kernels, and leaves nothing behind."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from minidl.core.dtypes import float16, float32
from minidl_cupy.device import cubins, workers
from minidl_cupy.device.headers import declarations, header
from minidl_cupy.device.kernel import Kernel

pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
pytestmark = pytest.mark.filterwarnings("error")

KERNELS = [Kernel("resize", header("kernels/conv/padded/resize.cuh").Resize(dtype)) for dtype in (float16, float32)]

# It has no guard on __main__.
SCRIPT = """
from minidl_cupy.device import workers
print("began", flush=True)
workers.AT_HOME = 0
pool = workers.Workers()
assert pool.run(("__global__ void empty() {}", {}, ("-arch=sm_80",)))[0] and not pool.failure
pool.close()
"""


@pytest.fixture(scope="module")
def expected():
    return [cubins.run_nvrtc(kernel, 80).cubin for kernel in KERNELS]


@pytest.fixture
def busy(expected, monkeypatch):
    """Workers, while this process compiles all that it may."""
    monkeypatch.setattr(workers, "AT_HOME", 0)
    with closing(workers.Workers()) as pool:
        yield pool
        pool.failure = None


def compiled_by(pool):
    return [cubins.run_nvrtc(kernel, 80, pool.run).cubin for kernel in KERNELS]


def test_lone_kernels_start_no_process(expected):
    pool = workers.Workers()
    assert compiled_by(pool) == expected and not pool.started


def test_one_worker_gives_the_same_cubins_one_after_another_and_ends(expected, busy, monkeypatch):
    monkeypatch.delattr(workers, "run_job")
    assert compiled_by(busy) == expected
    (worker,) = busy.started
    assert os.getsid(worker.pid) != os.getsid(0)  # out of reach of a terminal's Ctrl-C
    busy.close()
    assert worker.returncode is not None


def test_a_worker_ends_with_its_input(busy):
    compiled_by(busy)
    busy.started[0].stdin.close()
    assert busy.started[0].wait(30) == 0


def test_a_script_runs_once(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("began\n", 0), done.stderr


def test_a_worker_loads_the_nvrtc_of_this_process(busy, tmp_path, monkeypatch):
    libraries = workers.nvrtc_libraries()
    assert Path(libraries[0]).name.startswith("libnvrtc-builtins")
    monkeypatch.setattr(workers, "nvrtc_libraries", lambda: [shutil.copy(path, tmp_path) for path in libraries])
    compiled_by(busy)
    maps = Path(f"/proc/{busy.started[0].pid}/maps").read_text().splitlines()
    assert {Path(line.split(maxsplit=5)[5]).parent for line in maps if "/libnvrtc" in line} == {tmp_path}


def test_a_killed_worker_costs_time_and_says_so(expected, busy):
    compiled_by(busy)
    busy.started[0].kill()
    assert compiled_by(busy) == expected and len(busy.started) == 1
    with pytest.warns(RuntimeWarning, match=f"status {-signal.SIGKILL}"):
        busy.close()


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (sys, "executable", "no such program", "no such program"),
        (sys, "executable", "false", "status 1"),
        (sys, "executable", "echo", "status 0"),
        (sys, "frozen", True, "no Python interpreter"),
        (workers, "nvrtc_libraries", lambda: ["missing.so"], "missing.so"),
    ],
)
def test_a_worker_that_cannot_serve_costs_time_and_says_why(expected, busy, monkeypatch, owner, name, value, cause):
    monkeypatch.setattr(owner, name, value, raising=False)
    assert compiled_by(busy) == expected
    with pytest.warns(RuntimeWarning, match=cause):
        busy.close()
    assert all(worker.returncode is not None for worker in busy.started)


def test_a_compile_error_is_the_same_from_a_worker(busy):
    with pytest.raises(cubins.CompileError, match=r"(?s)did not compile for sm_80.*Missing"):
        cubins.run_nvrtc(
            Kernel("broken", declarations("struct Broken { struct Params {}; Missing member; };").Broken), 80, busy.run
        )
