"""MINIDL_ACT_AS. tests/minidl_cupy/device/test_cupy_device.py has what reaches the driver."""

import re

import pytest

from minidl.core.dtypes import float16, float32
from minidl_cupy.device.acting import VARIABLE, acting
from minidl_cupy.device.cubins import run_nvrtc
from minidl_cupy.device.nvrtc import checked
from minidl_cupy.kernels.conv.dispatch import plan_conv
from tests.cards import A100, B200, H200, RTX_4090, RTX_5090, T4
from tests.minidl_cupy.kernels.conv.harness import make_problem

# The first compute capability that has each, by the PTX manual; and what Hopper alone has.
SINCE = {
    80: r"cp\.async|mbarrier|m16n8k16|\.bf16|\.tf32|\.NaN|\.f16x2\.f32|redux|\.L2::",
    90: r"cp\.async\.bulk|griddepcontrol|elect\.|stmatrix|fence\.proxy|cvt\.rn\.tf32|try_wait|expect_tx|tensormap",
}
HOPPERS_OWN = r"wgmma|::cluster"
PROBLEMS = [
    make_problem("forward", (32, 56, 56, 32), (32, 3, 3, 32), float16, padding=1),
    make_problem("forward", (32, 14, 14, 256), (256, 3, 3, 256), float32, padding=1),
]


def ptx_of(kernel, architecture, host):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")

    def run(job):
        source, headers, options = job
        included = [[text.encode() for text in texts] for texts in (headers.values(), headers)]
        program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(headers), *included))
        options = [option.replace("-arch=sm", "-arch=compute").encode() for option in options]
        checked(nvrtc.nvrtcCompileProgram(program, len(options), options))
        ptx = bytearray(checked(nvrtc.nvrtcGetPTXSize(program)))
        checked(nvrtc.nvrtcGetPTX(program, ptx))
        return ptx, ""

    return run_nvrtc(kernel, architecture, run, host).cubin.decode()


@pytest.mark.parametrize("other", [T4, A100, RTX_4090, RTX_5090], ids=lambda gpu: gpu.name)
def test_hopper_keeps_only_the_other_cards_instructions_and_shared_memory(monkeypatch, other):
    monkeypatch.setenv(VARIABLE, f"sm_{other.architecture}")
    gpu = acting(H200)
    assert (gpu.has, gpu.shared_bytes, gpu.sm_count, gpu.rates) == (other.has, other.shared_bytes, 132, H200.rates)
    launches = [plan_conv(problem, gpu).launches[0] for problem in PROBLEMS]
    assert max(launch.shared_bytes for launch in launches) <= other.shared_bytes
    ptx = "".join(ptx_of(launch.kernel, gpu.architecture, host=90) for launch in launches)
    assert re.findall(r"\.target (\w+)", ptx) == ["sm_90a" if gpu.has.tma else "sm_90"] * len(launches)
    assert not re.findall(HOPPERS_OWN, ptx) and (gpu.has.tma or "setmaxnreg" not in ptx)
    assert [since for since in SINCE if re.search(SINCE[since], ptx)] == [s for s in SINCE if s <= gpu.architecture]


@pytest.mark.parametrize(
    ("gpu", "value", "possible"),
    [
        (RTX_4090, "sm_80", "sm_75, sm_86, sm_89"),
        (A100, "sm_120", "sm_75, sm_80, sm_86, sm_87, sm_89"),
        (B200, "sm_90", "sm_75, sm_80, sm_86, sm_87, sm_89, sm_100, sm_110, sm_120"),
        (T4, "sm_70", "sm_75"),
        (T4, "turing", "sm_75"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_target_that_the_card_cannot_imitate_is_refused(monkeypatch, gpu, value, possible):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(ValueError, match=f"{VARIABLE}: an sm_{gpu.architecture} card .* as {possible}, got '{value}'"):
        acting(gpu)


@pytest.mark.parametrize("value", ["", "sm_90"])
def test_a_card_that_acts_as_itself_is_unchanged(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    assert acting(H200) is H200
