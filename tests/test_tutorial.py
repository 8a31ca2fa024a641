"""The rungs of docs/tutorial are right and compile cleanly, and its pages agree with its table."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from minidl_cupy.device.cubins import compile_kernel
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Launch
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT
from tests.emulator import AMPERE, HOPPER, emulated_device

FOLDER = Path(__file__).parents[1] / "docs" / "tutorial"
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(sys, "path", [str(FOLDER), *sys.path])  # as when one of its files is run
    import harness
    import speeds
    from layer import RESNET, Layer, expected, operand

each_rung = pytest.mark.parametrize("rung", speeds.RUNGS, ids=lambda rung: rung.name)
# On the emulator's four SMs, the first makes every pipeline wrap around, and ends in a partial tile. The last has the
# longest halo.
SMALL = (Layer(7, 13, 25), Layer(1, 1, 1), Layer(2, 3, 62))


def test_the_reference_is_pytorchs_convolution():
    layer = Layer(2, 4, 5)
    x, w, dy = (torch.tensor(operand(layer, b).astype(np.float64)).permute(0, 3, 1, 2) for b in (INPUT, WEIGHT, OUTPUT))
    y = torch.nn.functional.conv2d(x, w.requires_grad_(), padding=1)
    for conv_pass, wanted in {"forward": y.detach(), "weight_grad": torch.autograd.grad(y, w, dy)[0]}.items():
        rounded = wanted.permute(0, 2, 3, 1).bfloat16().float().numpy()
        np.testing.assert_array_equal(expected(layer, conv_pass).astype(np.float32), rounded)


@each_rung
def test_a_rung_is_exact_on_the_emulator(rung):
    for layer in SMALL:
        harness.check(rung, layer, emulated_device(HOPPER))


@pytest.mark.gpu
@each_rung
def test_a_rung_is_exact_on_the_card_up_to_full_size(rung, device):
    if not rung.runs_on(device.properties):
        pytest.skip(f"needs {rung.cards.name}")
    for layer in (RESNET, *SMALL):
        harness.check(rung, layer, device)


@each_rung
def test_a_rung_compiles_with_no_spills_and_no_serialized_mmas(rung):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
    for architecture in {rung.cards.architectures[0], 90}:
        shared_bytes = {75: 64, 80: 99, 90: 227}[architecture] << 10  # the least of any card from there on
        for launch in rung.plan(RESNET, DeviceProperties("test", architecture, 132, shared_bytes)).launches:
            log = compile_kernel(launch.kernel, architecture).log
            assert re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log) == ["0", "0"], log
            assert not re.search(r"C75\d\d", log), log
            assert launch.shared_bytes <= shared_bytes


@pytest.mark.parametrize("change", [{"pixels": 5}, {"width": 2, "height": 3}], ids=["unwritten", "wrong"])
def test_a_wrong_result_is_refused_before_it_is_timed(change, monkeypatch):
    def faulty(layer, gpu):
        (launch,) = speeds.RUNGS[0].plan(layer, gpu).launches
        params = Fields(launch.params, images=Fields(layer.images, **change))
        return harness.Work((Launch(launch.kernel, launch.grid, launch.threads, params),))

    monkeypatch.setattr(harness, "the_card", emulated_device)
    monkeypatch.setattr(harness, "time_us", lambda *_: pytest.fail("a wrong result was timed"))
    with pytest.raises(AssertionError, match=r"Faulty: \d+ of 384 elements are wrong"):
        harness.main(harness.Rung("Faulty", faulty, harness.TURING_ON), Layer(1, 2, 3))


def test_sizes_and_cards_that_a_rung_cannot_serve_are_refused(monkeypatch):
    for sizes in ((0, 4, 4), (1024, 56, 56)):
        with pytest.raises(ValueError, match="sizes must be 1 or more, and make at most"):
            Layer(*sizes)
    for rung in speeds.RUNGS[-3:]:
        with pytest.raises(ValueError, match=r"width must be at most 62 .* got 63"):
            rung.plan(Layer(1, 1, 63), HOPPER)
    monkeypatch.setattr(harness, "the_card", lambda: emulated_device(AMPERE))
    with pytest.raises(SystemExit, match="needs sm_90, and emulated Ampere is sm_86"):
        harness.main(speeds.RUNGS[-1])


def cells_of(lines):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]


def table_in_the_index():
    text = (FOLDER / "README.md").read_text(encoding="utf-8")
    return cells_of(text.partition("## Speeds")[2].partition("\n## ")[0].splitlines())


def test_the_printed_table_has_the_rows_of_the_index(monkeypatch):
    checked = []
    monkeypatch.setattr(emulated_device(), "prepare", list)
    monkeypatch.setattr(speeds, "check", lambda rung, *_: checked.append(rung))
    monkeypatch.setattr(speeds, "time_us", lambda rung, *_: 100.0 * (checked.index(rung) + 1))
    printed = cells_of(speeds.table(RESNET, emulated_device()))
    index = table_in_the_index()
    assert [row[:2] for row in printed] == [row[:2] for row in index]
    assert printed[2] == ["Forward", "2. Tiled", "200.0", "148.0", "5.34"]
    assert printed[-1] == index[-1]


@each_rung
def test_a_page_quotes_its_time_from_the_table(rung):
    (page,) = FOLDER.glob(f"rung{rung.name[0]}_*.md")
    (row,) = (row[1:4] for row in table_in_the_index() if row[1] == rung.name)
    assert row in cells_of(page.read_text(encoding="utf-8").splitlines())
