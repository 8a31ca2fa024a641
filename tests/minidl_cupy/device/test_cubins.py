"""What is recompiled when, and the ways that a cache folder goes wrong."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl_cupy.device import cache, cubins
from minidl_cupy.device.headers import HEADER_FOLDER, declarations, header
from minidl_cupy.device.kernel import Kernel, fast_divmod

pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")

ROOT = Path(cubins.__file__).parents[2]
KERNEL = Kernel("reduce", header("kernels/conv/split_k.cuh").evaluate("SplitKReduce<half, 4, ChannelsLast, NoRepair>"))

# Prints the kernels of a small weight gradient that NVRTC had to compile.
COMPILING_SCRIPT = """
from minidl_cupy.kernels.conv import arguments, dispatch
from minidl_cupy.device import cubins, interface
gpu = interface.DeviceProperties("test", 80, 4, 99 << 10)
run_nvrtc = cubins.run_nvrtc
cubins.run_nvrtc = lambda kernel, *others: print(kernel.name) or run_nvrtc(kernel, *others)
problem = arguments.make_problem("test", "weight_grad", (1, 8, 8), (8, 1, 8), "float32", splits=2)
for launch in dispatch.plan_conv(problem, gpu, algorithm="fma").launches:
    cubins.compile_kernel(launch.kernel, 80)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE", str(tmp_path / "caché with spaces"))
    return cache.cache_folder()


@pytest.fixture
def compiles(monkeypatch):
    targets, run_nvrtc = [], cubins.run_nvrtc
    monkeypatch.setattr(
        cubins, "run_nvrtc", lambda kernel, target, *rest: targets.append(target) or run_nvrtc(kernel, target, *rest)
    )
    return targets


def compiled_in(checkout):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(checkout), *sys.path])}
    command = [sys.executable, "-c", COMPILING_SCRIPT]
    return subprocess.run(
        command, cwd=checkout, env=environment, check=True, capture_output=True, text=True
    ).stdout.split()


def test_an_edit_recompiles_only_the_kernels_that_include_it(tmp_path, folder):
    for package in ("minidl", "minidl_cupy"):
        shutil.copytree(ROOT / package, tmp_path / package)

    def after_editing(*paths):
        for path in paths:
            path.write_text(path.read_text(encoding="utf-8") + "\n", encoding="utf-8")
        return compiled_in(tmp_path)

    headers, both = tmp_path / "minidl_cupy", ["conv_weight_grad_gemm", "split_k_reduce"]
    assert after_editing() == both
    assert (
        after_editing(*(tmp_path / "minidl").rglob("*.py"), headers / "kernels/conv/implicit_gemm/fprop_dgrad.cuh")
        == []
    )
    assert after_editing(headers / "kernels/matmul/multistage.cuh") == both[:1]
    assert after_editing(headers / "kernels/kit/ptx.cuh") == both


def test_two_processes_fill_one_cache(folder):
    with ThreadPoolExecutor(2) as pool:
        assert any(list(pool.map(compiled_in, [ROOT, ROOT])))
    assert compiled_in(ROOT) == [] and len(list((folder / "kernels").iterdir())) == 2


def test_another_card_or_compiler_gets_an_entry_of_its_own(folder, compiles, monkeypatch):
    for target in (80, 90, 80):
        cubins.compile_kernel(KERNEL, target)
    monkeypatch.setattr(cubins, "nvrtc_version", lambda: (99, 0))
    cubins.compile_kernel(KERNEL, 80)
    cubins.compile_kernel(KERNEL, 80, host=90)
    cubins.compile_kernel(KERNEL, 75, host=90)
    assert compiles == [80, 90, 80, 80, 75]


def test_an_entry_cut_short_or_copied_from_another_is_compiled_again(folder, compiles):
    expected = cubins.compile_kernel(KERNEL, 80).cubin
    (entry,) = (folder / "kernels").iterdir()
    cubins.compile_kernel(KERNEL, 90)
    (foreign,) = set(entry.parent.iterdir()) - {entry}
    for damaged in (entry.read_bytes()[:-9], b"", foreign.read_bytes()):
        entry.write_bytes(damaged)
        assert cubins.compile_kernel(KERNEL, 80).cubin == expected
    assert compiles == [80, 90, 80, 80, 80]


def test_a_cache_that_cannot_be_written_only_costs_time(folder, compiles):
    folder.write_text("a file where the folder should be, which stops even root")
    assert cubins.compile_kernel(KERNEL, 80).cubin == cubins.compile_kernel(KERNEL, 80).cubin
    assert compiles == [80, 80]


@given(payload=st.binary(min_size=1), noise=st.binary(min_size=1), at=st.integers(0, 100))
def test_an_entry_is_read_whole_or_not_at_all(folder, payload, noise, at):
    cache.write("tuning", "key", payload)
    assert cache.read("tuning", "key") == payload
    entry = folder / "tuning" / "key"
    whole = entry.read_bytes()
    entry.write_bytes(whole[:at] + noise + whole[at:])
    assert cache.read("tuning", "key") is None


def test_a_compile_error_carries_the_compilers_words(folder):
    with pytest.raises(cubins.CompileError, match=r"(?s)did not compile for sm_80.*Missing"):
        cubins.compile_kernel(
            Kernel("broken", declarations("struct Broken { struct Params {}; Missing member; };").Broken), 80
        )


def test_inline_ptx_sits_in_one_header():
    using = [
        path.name
        for path in HEADER_FOLDER.rglob("*.cuh")
        if any(word in path.read_text() for word in ("asm(", "asm volatile"))
    ]
    assert using == ["ptx.cuh"]


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_fast_divmod_divides(value, number):
    _, multiplier, shift = fast_divmod(value).values()
    for case in (number, number // value * value, max(number // value * value - 1, 0), 2**31 - 1):
        assert ((case * multiplier >> 32) + case) % 2**32 >> shift == case // value


def test_machine_code_that_touches_accumulators_in_flight_is_refused():
    log = "ptxas info    : (C7517) warpgroup.wait is injected in around line 9\n"
    with pytest.raises(cubins.CompileError, match=r"(?s)wrong values.*C7517"):
        cubins.run_nvrtc(KERNEL, 90, lambda job: (b"code", log))
