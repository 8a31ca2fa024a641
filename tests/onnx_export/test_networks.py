import importlib
from pathlib import Path

import pytest

import minidl
from minidl import nn
from minidl.vision import models
from tests.onnx_export.runtime import assert_exports_for_any_batch
from tests.vision.test_models import SMALL


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def check(model, *shape):
    """Fresh heads, layer scales and statistics are zeros or ones, which would hide mistakes."""
    with minidl.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and tensor.min() == tensor.max():
                tensor += minidl.rand_like(tensor) * 0.2
    assert_exports_for_any_batch(model.eval(), *shape, batches=(1, 3), example=1, roundings=256)


@pytest.mark.parametrize("name", SMALL)
def test_a_vision_model(name):
    minidl.manual_seed(0)
    check(SMALL[name](models), 3, 32, 32)


def test_the_unet(example):
    minidl.manual_seed(0)
    check(example("unet").UNet(classes=3, width=4), 1, 16, 24)


def test_the_gans_generator(example):
    minidl.manual_seed(0)
    check(example("dcgan").build_generator(4), example("dcgan").LATENT, 1, 1)


def test_a_style_transfer_network():
    def block(inputs, outputs, size, stride=1):
        padded = nn.ReflectionPad2d(size // 2), nn.Conv2d(inputs, outputs, size, stride)
        return nn.Sequential(*padded, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())

    minidl.manual_seed(0)
    check(nn.Sequential(block(3, 4, 9), block(4, 8, 3, 2), nn.Upsample(scale_factor=2), block(8, 3, 3)), 3, 12, 16)
