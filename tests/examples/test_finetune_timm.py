"""Runs the fine-tuning example on timm's smallest ResNet, from random weights, and on a folder of pictures."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import minidl_torch
from benchmarks.vision import timm


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    torch.compiler.reset()
    yield importlib.import_module("finetune_timm")
    torch.compiler.reset()


def test_it_learns_the_colours_of_pictures_with_nothing_left_to_pytorch(example, tmp_path, monkeypatch, capsys):
    generator, create_model = np.random.default_rng(0), timm.create_model
    for channel, colour in enumerate(("red", "green", "blue")):
        (tmp_path / colour).mkdir()
        (tmp_path / colour / "notes.txt").write_text("not a picture")
        for number in range(20):
            pixels = generator.integers(160, size=(20, 24, 3), dtype=np.uint8)
            pixels[..., channel] += 90
            Image.fromarray(pixels).save(tmp_path / colour / f"{number}.png")
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **rest: create_model(name, **rest))
    example.main([str(tmp_path), "--model=test_resnet", "--size=16", "--epochs=8", "--batch-size=12", "--lr=0.01"])
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", printed)]
    assert losses[-1] < losses[0] / 2
    assert float(re.findall(r"accuracy (\S+)%", printed)[-1]) >= 75  # 9 of 12 pictures; guesses get 4
    assert minidl_torch.fallbacks() == []


def test_a_folder_without_classes_is_refused(example, tmp_path):
    with pytest.raises(SystemExit, match="needs a subfolder for each of 2 or more classes"):
        example.main([str(tmp_path)])
