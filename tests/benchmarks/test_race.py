"""The race on the CPU, with a tiny model and eager PyTorch in Inductor's place."""

import csv
import os
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmarks import model_zoo, race, race_sides
from benchmarks.processes import Outcome, Turn, outcomes
from minidl_torch.aten.table import RULES, aten
from minidl_torch.freezing import Folder


def tiny():
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.Dropout(0.5)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 4 * 4, model_zoo.CLASSES))


def in_this_process(work, groups, processes, seconds):
    return (Outcome(case, work(case), "", 0.0) for (case,) in groups)


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(model_zoo.MODELS, "tiny", model_zoo.Model(tiny, 6))
    monkeypatch.setitem(race_sides.BACKENDS, "inductor", "eager")
    for name, value in {"MOST_ROUNDS": race_sides.ROUNDS, "ROUND_SECONDS": 0, "LEAST_STEPS": 1}.items():
        monkeypatch.setattr(race_sides, name, value)
    monkeypatch.setattr(race, "outcomes", in_this_process)
    monkeypatch.setattr(race, "settle", lambda device: None)
    monkeypatch.setattr(race_sides, "gc", SimpleNamespace(collect=list))

    def run_race(*measures, device="cpu"):
        torch.compiler.reset()
        path = tmp_path / "rows.csv"
        status = race.main(["tiny", "--small", "--device", device, "--csv", str(path), "--measures", *measures])
        return status, list(csv.DictReader(path.read_text().splitlines())), capsys.readouterr().out

    yield run_race
    torch.compiler.reset()


def test_rows_are_checked_timed_and_added_to_those_of_an_earlier_run(run, monkeypatch):
    assert run("training")[0] == 0
    folded, fold = [], Folder.__call__
    monkeypatch.setattr(Folder, "__call__", lambda self, weights: folded.append(self) or fold(self, weights))
    status, rows, printed = run("inference-1")
    assert folded
    assert status == 0 and [(row["measure"], row["batch"]) for row in rows] == [("training", "4"), ("inference-1", "1")]
    for row in rows:
        assert f"| {float(row['inductor_ms']) / float(row['backend_ms']):.2f} |" in printed
    assert printed.count("Geometric mean of 1") == 2


def test_rounds_that_another_process_slowed_do_not_count():
    rounds = {"ours": iter([1, 1, 3, 1, 1, 5, 9, 1, 1]), "theirs": iter([2, 2, 2, 7, 2, 2, 4, 2, 2])}
    clock = SimpleNamespace(seconds=lambda side, count: next(rounds[side]) / 1e3)
    assert race_sides.Race.timed(clock, list(rounds)) == ([1, 2], 0)


def test_the_search_meets_each_convolution_at_the_full_batch(run, monkeypatch):
    met, convolution = [], torch.convolution
    monkeypatch.setattr(torch, "convolution", lambda x, *others: met.append(x) or convolution(x, *others))
    assert run("training")[0] == 0
    assert [(x.shape, x.dtype, x.grad is not None) for x in met] == [((4, 3, 6, 6), torch.bfloat16, True)]


def test_a_wrong_gradient_costs_its_row_the_speed(run, monkeypatch):
    rule = RULES[aten.silu_backward.default]
    monkeypatch.setitem(RULES, aten.silu_backward.default, lambda *arguments: rule(*arguments) * 1.1)
    status, (row,), printed = run("training")
    assert status == 1 and row["failures"].startswith("backend: 0.weight.grad") and "Geometric" not in printed


@pytest.mark.gpu
@pytest.mark.parametrize("measure", ["training", "inference-64"])
def test_both_sides_run_as_cuda_graphs(run, monkeypatch, measure):
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch with CUDA")
    monkeypatch.setitem(race_sides.BACKENDS, "inductor", "inductor")
    with torch.cuda.stream(torch.cuda.Stream()):
        status, (row,), _ = run(measure, device="cuda")
    assert status == 0 and float(row["backend_ms"]) > 0, row


def misbehave(case):
    name, lock = case
    with Turn(lock, longest=1):
        return {"raises": lambda: 1 / 0, "dies": lambda: os._exit(3), "hangs": lambda: time.sleep(60)}.get(name, list)()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_case_that_raises_dies_or_keeps_the_card_loses_no_other(tmp_path):
    groups = [[(name, str(tmp_path / "turn"))] for name in ("hangs", "raises", "dies", "works")]
    found = {outcome.case[0]: outcome for outcome in outcomes(misbehave, groups, 2, 50)}
    assert found["works"].result == [] and not found["works"].error
    assert "ZeroDivisionError" in found["raises"].error
    assert found["dies"].error.endswith("status 3") and found["hangs"].error.endswith("status -14")


def test_each_raced_model_has_a_small_version_of_its_kind():
    assert len(model_zoo.RACED) == 12
    assert all(model_zoo.MODELS[name].task == model.task for name, model in model_zoo.RACED.items())


@pytest.mark.parametrize("name", ["diffusion_unet", "detector"])
def test_our_own_models_predict_their_targets_shape(name):
    model = model_zoo.MODELS[name]
    assert model.build()(*model.inputs(2)).shape == model.target(2).shape
