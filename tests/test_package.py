import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import minidl
from minidl.core.switches import switches

ROOT = Path(__file__).parent.parent


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_import_loads_nothing_heavy_and_takes_at_most_twice_numpys_time(monkeypatch):
    script = (
        "import sys, time; start = time.thread_time(); import numpy; middle = time.thread_time(); import minidl;"
        "print(middle - start, time.thread_time() - start, *sys.modules)"
    )
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    runs = [python("-c", script).split() for _ in range(15)]
    assert not {"cupy", "minidl_cupy", "scipy", "tqdm", "safetensors", "mpi4py", "hypothesis", "torch"} & {*runs[0]}
    # Within a run the load on the machine sways both times alike.
    assert statistics.median(float(run[1]) / float(run[0]) for run in runs) <= 2


def test_python_m_minidl_reports_the_version_and_every_backend():
    report = python("-m", "minidl")
    assert f"minidl {minidl.__version__}" in report and "backend numpy: works" in report and "backend cupy:" in report


@pytest.mark.parametrize("owner", [minidl, minidl.cuda, minidl.amp, minidl.autograd, minidl.backends, minidl.ones(1)])
def test_a_missing_name_says_that_minidl_lacks_it(owner):
    with pytest.raises(AttributeError, match=r"'fft'.*minidl does not implement it"):
        owner.fft  # noqa: B018


def test_a_missing_name_points_to_the_pytorch_backend_and_to_no_lookalike():
    program = (
        "import minidl, sys\n"
        "for name in 'fx', 'nn.LSTM', 'linalg.svd', 'ones(1).conj_physical', 'nn.Conv2D', 'cuda.nvtx_range':\n"
        "    try: eval(f'minidl.{name}')\n"
        "    except AttributeError: sys.stderr = sys.stdout; sys.excepthook(*sys.exc_info())"
    )
    errors = [line for line in python("-c", program).splitlines() if line.startswith("AttributeError")]
    assert [error.endswith("backend='minidl')") for error in errors] == [True] * 4 + [False] * 2
    assert errors[4].endswith("try Conv2d") and errors[5].endswith("does not implement it")


def test_pytorchs_flags_are_our_switches(monkeypatch):
    cudnn = minidl.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)
    assert switches.autotune
    monkeypatch.setattr(cudnn, "deterministic", True)
    assert not switches.autotune
    monkeypatch.setattr(cudnn, "allow_tf32", False)
    monkeypatch.setattr(minidl.backends.cuda.matmul, "allow_tf32", True)
    assert (minidl.get_float32_conv_precision(), minidl.get_float32_matmul_precision()) == ("highest", "high")
    with pytest.raises(AttributeError, match="try benchmark"):
        cudnn.benchmarks = True
    with pytest.raises(ValueError, match="got 'low'"):
        minidl.set_float32_conv_precision("low")
