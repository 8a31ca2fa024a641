"""What `pip install` delivers: a wheel, built from the sdist as pip builds it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import minidl

ROOT = Path(__file__).parent.parent
PACKAGES = ("minidl", "minidl_cupy", "minidl_torch")


def build(kind, source, target):
    command = f"from setuptools import build_meta; build_meta.build_{kind}({str(target)!r})"
    subprocess.run([sys.executable, "-c", command], cwd=source, check=True, capture_output=True)
    (built,) = target.iterdir()
    return built


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("setuptools", "77")
    folder = tmp_path_factory.mktemp("build")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / "source" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    sdist = build("sdist", folder / "source", folder / "sdist")
    shutil.unpack_archive(sdist, folder)
    with zipfile.ZipFile(build("wheel", folder / sdist.name.removesuffix(".tar.gz"), folder / "wheel")) as archive:
        yield archive


def test_the_wheel_has_every_module_header_and_type_marker_and_nothing_else(wheel):
    sources = [path for name in PACKAGES for path in (ROOT / name).rglob("*") if path.is_file()]
    expected = {path.relative_to(ROOT).as_posix() for path in sources if path.suffix != ".pyc"}
    assert {"minidl/py.typed", "minidl_cupy/py.typed", "minidl_cupy/kernels/kit/ptx.cuh"} <= expected
    metadata = f"minidl-{minidl.__version__}.dist-info/"
    assert {name for name in wheel.namelist() if not name.startswith(metadata)} == expected
    assert "cupy = minidl_cupy.backend:create_backend" in wheel.read(f"{metadata}entry_points.txt").decode()


def test_the_wheel_trains_outside_the_checkout(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    script = """
import minidl
layer, images = minidl.nn.Conv2d(1, 1, 3), minidl.randn(8, 1, 6, 6)
optimizer = minidl.optim.SGD(layer.parameters(), 0.2)
for _ in range(50):
    optimizer.zero_grad()
    loss = minidl.nn.functional.mse_loss(layer(images), images[..., 1:-1, 1:-1])
    loss.backward()
    optimizer.step()
print(loss.item(), minidl.__file__)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    loss, place = output.split(maxsplit=1)
    assert float(loss) < 1e-3 and Path(place).is_relative_to(tmp_path)


def test_torch_compile_finds_the_wheels_backend_outside_the_checkout(wheel, tmp_path):
    pytest.importorskip("torch")
    wheel.extractall(site := tmp_path / "site")
    script = """
import importlib.metadata, sys, torch
print(torch.compile(lambda x: x * 2 + 1, backend="minidl", options={"strict": True})(torch.ones(1)).item())
print(importlib.metadata.entry_points(group="torch_dynamo_backends")["minidl"].dist.locate_file(""))
print(sys.modules["minidl_torch"].__file__)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    result, *places = output.splitlines()
    assert result == "3.0" and [Path(place).is_relative_to(site) for place in places] == [True, True]


def test_the_wheel_has_the_command_that_times_layers(wheel, tmp_path):
    wheel.extractall(site := tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path]), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "minidl", "layers", "--only", "resnet"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("Nothing was timed: the cupy backend")
    assert "cudnn = minidl_torch.benchmark.cudnn:CudnnTimer" in next(site.glob("*/entry_points.txt")).read_text()
