"""The training benchmark on the CPU, with two images in a batch."""

import os
import re
import sys
import time
import traceback
from types import SimpleNamespace

import pytest
import torch

from benchmarks import networks, processes
from benchmarks import training as module
from benchmarks import training_sides as sides
from benchmarks.training_report import TABLES, report


@pytest.fixture
def training(monkeypatch):
    """With every side in this process, one round, and quick stand-ins for Inductor and for torchvision's models."""

    class Local:
        def __init__(self, kind, *arguments, environment, patience):
            self.served = kind(*arguments)

        def start(self, *call):
            self.call = call

        def result(self):
            try:
                return getattr(self.served, self.call[0])(*self.call[1:])
            except Exception:
                raise processes.RemoteError(traceback.format_exc()) from None

        def stop(self):
            pass

        join = stop

    for name, value in {"Remote": Local, "ROUNDS": 1, "ROUND_SECONDS": 0, "LEAST_STEPS": 1}.items():
        monkeypatch.setattr(module, name, value)
    models = SimpleNamespace(get_model=lambda name: networks.build("fashion", torch.nn))
    monkeypatch.setitem(sys.modules, "benchmarks.vision", SimpleNamespace(torchvision=SimpleNamespace(models=models)))
    monkeypatch.setattr(sides, "CONVERTED_SHAPE", networks.INPUT_SHAPES["fashion"])
    monkeypatch.setattr(sides.Inductor, "backend", "eager")
    monkeypatch.setattr(sides.Inductor, "compiler", "torch._dynamo")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    yield module
    torch.compiler.reset()


def rows(printed, title):
    table = printed.partition(f"### {title}")[2].split("\n\n")[1]
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


def test_every_side_is_checked_and_timed(training, capsys):
    assert not training.main(["fashion", "convnext_tiny", "--device", "cpu", "--batch", "2"])
    printed = capsys.readouterr().out
    checked = re.findall(r"(\w+ \w+) has losses", printed)
    assert sorted(checked) == sorted(re.findall(r"(\w+ \w+) [\d.]+ ms", printed)) and len(checked) == 7
    for title in ("minidl's eager step", "The backend's first step", "convert against"):
        ((_, ours, theirs, ratio),) = rows(printed, title)
        assert float(ours) > 0 and float(theirs) > 0 and float(ratio) > 0


def test_a_wrong_or_failing_side_loses_only_its_own_figures(training, monkeypatch, capsys):
    loss = training.Minidl.loss
    monkeypatch.setattr(training.Minidl, "loss", lambda *arguments: loss(*arguments) * 1.02)
    monkeypatch.setattr(training.Backend, "make", lambda self, label: 1 / 0)
    assert training.main(["fashion", "convnext_tiny", "--device", "cpu", "--batch", "2", "--alone"])
    printed, _, failures = capsys.readouterr().out.partition("Failures:")
    assert "backend fashion, prepare default: ZeroDivisionError" in failures
    assert "minidl fashion, compiled: its losses are" in failures
    assert re.findall(r"(\w+) \w+ [\d.]+ ms", printed) == ["inductor", "convert", "convert", "inductor"]


def test_the_report_takes_each_sides_better_mode_and_lists_the_rows_that_we_lose():
    keys = [f"{side} {mode}" for side in ("backend", "inductor") for mode in ("default", "reduce-overhead")]
    results = {"a": dict(zip(keys, (4, 1, 8, 9), strict=True)), "b": dict(zip(keys, (2, 3, 5, 1), strict=True))}
    printed = report(results | {"c": {keys[0]: 1}}, TABLES)
    assert [row[-1] for row in rows(printed, "The backend and Inductor as users")] == ["8.00", "0.50", "-"]
    assert "Geometric mean of 2: 2.00" in printed and printed.partition("we lose:")[2].endswith("ms: b, 0.50")


def test_a_process_answers_raises_dies_or_is_given_up():
    remote = processes.Remote(SimpleNamespace, environment={"SIDE": "own"}, patience=60)
    functions = {"getenv": os.getenv, "sleep": time.sleep}
    for call in [*(("__setattr__", *pair) for pair in functions.items()), ("getenv", "SIDE")]:
        remote.start(*call)
        answer = remote.result()
    assert answer == "own"
    for seconds, message in (("long", "TypeError"), (60, "no answer in 0.5 s"), (0, "ended with status -9")):
        remote.patience = 0.5 if seconds == 60 else 60
        remote.start("sleep", seconds)
        with pytest.raises(processes.RemoteError, match=message):
            remote.result()
