"""python -m minidl layers. With no card, stand-ins take the place of its clock and of CuPy's arrays."""

import contextlib
import csv
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest

from minidl.core.dtypes import bfloat16
from minidl_cupy.benchmark import command
from minidl_cupy.benchmark.table import table_layers
from minidl_cupy.tuning.problem import Problem
from tests.cards import H100, H200, T4

cupy = pytest.importorskip("cupy")

from minidl_cupy.tuning import measure  # noqa: E402

CUDNN = EntryPoint("cudnn", "minidl_torch.benchmark.cudnn:CudnnTimer", command.TIMERS)
TABLE = """family,name,batch,in_channels,out_channels,size,kernel,stride,padding,dilation,groups
toy,image,2,8,16,9x8,3x3,2,1,1,1
toy,signal,2,8,8,30,5,1,2,1,2
toy,huge,4096,64,64,224x224,3x3,1,1,1,1
"""


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def run(gpu, timer, *words):
        (tmp_path / "table.csv").write_text(TABLE)
        monkeypatch.setattr(command, "card", lambda: SimpleNamespace(properties=gpu, prepare=list))
        monkeypatch.setattr(command, "entry_points", lambda group: [timer])
        monkeypatch.setattr(measure, "measure_plans", lambda plans, *others: [8.0 for _ in plans])
        monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (1 << 30, 1 << 30))
        assert command.main([f"--table={tmp_path}/table.csv", f"--csv={tmp_path}/rows.csv", *words]) == 0
        return list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())), capsys.readouterr().out

    return run


@pytest.fixture
def on_the_cpu(monkeypatch):
    """cuDNN's timer on CPU tensors, where PyTorch plays our part too. Returns what is added to our results."""
    torch = pytest.importorskip("torch")
    from minidl_torch.benchmark import cudnn

    fault, randn = SimpleNamespace(offset=0), torch.randn

    def our_pass(layer, conv_pass, algorithm, *arrays):
        result = cudnn.cudnn_pass(layer, conv_pass, *map(cudnn.channels_first, arrays)).movedim(1, -1)
        return (result.squeeze(1) if arrays[0].dim() == 3 else result).contiguous() + fault.offset

    for owner, replaced in {
        cudnn: {"our_pass": our_pass, "copies_needed": lambda nbytes: 2, "time_us": lambda calls, _: [9.0, 6.0, 3.0]},
        cudnn.CudnnTimer: {"running": lambda self: contextlib.nullcontext()},
        cupy: {"from_dlpack": lambda tensor: tensor},
        torch.cuda: {"is_available": lambda: True, "memory_reserved": int, "mem_get_info": lambda: (1, 1)},
        torch.backends.cudnn: {"is_available": lambda: True, "version": lambda: 9},
        torch: {"randn": lambda shape, device, dtype: randn(shape, dtype=dtype)},
    }.items():
        for name, value in replaced.items():
            monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: SimpleNamespace(total_bytes=int))
    return fault


def test_without_pytorch_the_layers_are_timed_against_the_floor_in_a_dtype_that_the_card_has(run):
    rows, text = run(T4, EntryPoint("cudnn", "not_installed:Timer", command.TIMERS), "--also", "fma")
    assert len(rows) == 2 * 3 * 2 and {(r["dtype"], r["cudnn_us"], r["ours_us"]) for r in rows} == {
        ("float16", "", "8.0")
    }
    assert "Tesla T4, with no baseline" in text and "over the floor's" in text and "huge in float16 is left out" in text


def test_beside_cudnn_its_better_layout_counts_and_a_wrong_result_stops_the_run(run, on_the_cpu):
    rows, text = run(H200, CUDNN, "--dtypes", "float32")
    assert len(rows) == 2 * 3 and "| all | 2.00 (2.00) " in text and "0 of 6 rows lose" in text
    on_the_cpu.offset = 0.1
    with pytest.raises(SystemExit, match=r"image forward in float32: .* is off by"):
        run(H200, CUDNN, "--dtypes", "float32")


@pytest.mark.parametrize(("gpu", "bandwidth"), [(H100, 3.0e6), (H200, 4.3e6)], ids=["H100", "H200"])
def test_hoppers_floor_is_that_of_its_measured_ceilings(gpu, bandwidth):
    for problem in (Problem("forward", layer.geometry, bfloat16) for layer in table_layers()):
        expected = max(problem.moved_bytes / bandwidth, problem.geometry.flops / 790e6)
        assert command.floor_us(problem, gpu) == pytest.approx(expected, rel=0.003)


@pytest.mark.gpu
@pytest.mark.parametrize("timers", [[], [CUDNN]], ids=["alone", "beside cuDNN"])
def test_on_a_card(monkeypatch, capsys, timers):
    monkeypatch.setattr(command, "entry_points", lambda group: timers)
    if timers:
        cudnn = pytest.importorskip("torch").backends.cudnn
        monkeypatch.setattr(cudnn, "benchmark", cudnn.benchmark)
    assert command.main(["--only", "mnist-second"]) == 0 and "| all |" in capsys.readouterr().out
