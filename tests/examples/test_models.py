"""Runs the examples that train or use a model, small, on scikit-learn's digits."""

import importlib
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidl
from minidl.core import registry
from minidl.numpy_backend import NumpyBackend
from minidl.vision import models
from tests.tracing.twins import is_replayed

SIZES = {"train_images": 768, "train_labels": 768, "test_images": 128, "test_labels": 128}


@pytest.fixture
def digits(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    data = importlib.import_module("fashion_data")._digits()
    return data._replace(**{name: getattr(data, name)[:size] for name, size in SIZES.items()})


@pytest.fixture
def run(digits, backend, monkeypatch, tmp_path, capsys):
    """Runs an example in a folder of its own, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    compile, compiled = minidl.compile, []
    monkeypatch.setattr(minidl, "compile", lambda function: compiled.append(compile(function)) or compiled[-1])

    def run_example(name, arguments=""):
        example = importlib.import_module(name)
        monkeypatch.setattr(example, "load_images", lambda folder=None: digits, raising=False)
        example.main(["--backend", backend.name, *arguments.split()])
        assert not compiled or is_replayed(compiled[-1]), minidl.tracing.explain(compiled[-1])
        return capsys.readouterr().out

    return run_example


def numbers(pattern, text):
    return [float(found) for found in re.findall(pattern, text)]


def test_the_resnet_learns_and_a_stopped_run_ends_with_the_same_bits(run, monkeypatch):
    small = "--epochs 3 --width 8 --batch-size 32"
    assert numbers(r"accuracy ([\d.]+)%", run("resnet", f"{small} --checkpoint whole"))[-1] > 40  # chance is 10

    def save_and_stop(*arguments, save=minidl.save):
        save(*arguments)
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(minidl, "save", save_and_stop)
        run("resnet", f"{small} --checkpoint resumed")
    assert "Resuming after epoch 1" in run("resnet", f"{small} --checkpoint resumed")
    whole, resumed = minidl.load("whole"), minidl.load("resumed")
    assert resumed["epoch"] == 3
    assert all(minidl.equal(value, resumed["model"][name]) for name, value in whole["model"].items())


@pytest.mark.parametrize("layout", ["cifar", "pictures"])
def test_the_resnet_reads_the_users_data(digits, tmp_path, layout):
    labels = np.sort(digits.train_labels[:40])
    images = np.pad(digits.train_images[:40], ((0, 0), (2, 2), (2, 2)))[:, None] // np.uint8([1, 2, 3])[:, None, None]
    test = np.arange(40) % 5 == 0
    if layout == "cifar":
        rows = np.column_stack([labels.astype(np.uint8), images.reshape(40, -1)])
        for number, part in enumerate(np.array_split(rows[~test], 5), 1):
            part.tofile(tmp_path / f"data_batch_{number}.bin")
        rows[test].tofile(tmp_path / "test_batch.bin")
    for number, (image, label) in enumerate(zip(images, labels, strict=True) if layout == "pictures" else ()):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(tmp_path / str(label) / f"{number:02}.png")
    for (got_images, got_labels), part in zip(
        importlib.import_module("resnet").read_data(tmp_path), (~test, test), strict=True
    ):
        assert np.array_equal(got_images, images[part]) and np.array_equal(got_labels, labels[part])


def test_the_pretrained_resnet_sees_the_cat_as_pytorch_does(run, backend):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(importlib.import_module("classify_photo").WEIGHTS.value.repository, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    printed = run("classify_photo")
    assert numbers(r"class (\d+)", printed) == [285, 281, 282]
    error = 1e-4 if backend.device_type == "cpu" else 20 * 2.0**-11  # the last printed digit, or TF32 in 20 layers
    np.testing.assert_allclose(numbers(r"logit (\S+),", printed), [-1.3830, -3.0252, -3.2648], atol=error)


def test_fine_tuning_learns_from_a_pth_file_and_onnx_runtime_agrees(run, backend, monkeypatch):
    import torch

    narrow = partial(models.ResNet, models.resnet.Bottleneck, [1] * 4, width=8)
    monkeypatch.setattr(models, "resnet50", narrow)
    minidl.manual_seed(0)
    torch.save({key: torch.tensor(value.cpu().numpy()) for key, value in narrow().state_dict().items()}, "start.pth")
    printed = run("fine_tune", "--weights start.pth --size 32 --epochs 10")
    losses, (ours, theirs) = numbers(r"loss (\S+)", printed), numbers(r"([\d.]+)% of 4", printed)
    assert losses[-1] < losses[0] / 2 and ours == theirs  # random weights promise no accuracy on new images
    rounding = np.sqrt(576) * 2.0**-24 if backend.device_type == "cpu" else 2.0**-11  # the longest sum, or TF32
    assert numbers(r"at most (\S+),", printed)[0] <= 14 * rounding * numbers(r"reach (\S+)", printed)[0]  # 14 layers


def test_the_gan_learns_where_the_ink_goes(run, digits):
    run("dcgan", "--steps 80 --width 8 --batch-size 16")
    samples = np.array(Image.open("dcgan.png").convert("L")).reshape(8, 28, 8, 28)
    assert np.corrcoef(samples.mean((0, 2)).ravel(), digits.train_images.mean(0).ravel())[0, 1] > 0.7


def test_the_diffusion_model_learns_where_the_ink_goes(run, digits):
    run("diffusion", "--steps 40 --width 4 --batch-size 4 --sampling-steps 2")
    samples = np.array(Image.open("diffusion.png").convert("L")).reshape(6, 28, 10, 28)
    assert np.corrcoef(samples.mean((0, 2)).ravel(), digits.train_images.mean(0).ravel())[0, 1] > 0.5


def test_the_unet_learns_to_find_the_ink(run):
    printed = run("unet", "--steps 100 --width 4 --batch-size 4")
    assert numbers(r"([\d.]+)% of all", printed)[0] > 70 and numbers(r"([\d.]+)% of the", printed)[0] > 5
    assert Image.open("unet.png").size == (1000, 400)


def test_swapping_backends_leaves_the_losses_as_they_were(digits, backend, monkeypatch, capsys):
    class Other(NumpyBackend):
        name = "other"

    for table in ("_factories", "_instances"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    minidl.register_backend("other", Other)
    example = importlib.import_module("swap_backends")
    monkeypatch.setattr(example, "load_images", lambda folder: digits)
    losses = []
    for backends in ([backend.name], [backend.name, "other"]):
        example.main(["--rounds", "3", "--steps", "4", "--backends", *backends])
        losses.append(numbers(r"loss (\S+)", capsys.readouterr().out))
    assert losses[0][2] < losses[0][0] / 2
    np.testing.assert_allclose(*losses, rtol=0 if backend.device_type == "cpu" else 12 * 2.0**-10)  # TF32, 12 steps
