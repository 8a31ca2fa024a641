"""Each reason why the backend cannot run comes with its cure. CuPy and NVRTC are stand-ins here."""

import sys
from types import SimpleNamespace

import pytest

from minidl.core.errors import BackendUnavailableError
from minidl_cupy.backend import create_backend
from minidl_cupy.device import availability
from minidl_cupy.device.availability import require_card


@pytest.fixture
def machine(monkeypatch):
    def install(card=(9, 0), driver=13000, compiler=(13, 0), fault=None):
        def properties(_):
            if fault:
                raise RuntimeError(f"{fault}: and CUDA's own words")
            return {"name": b"Card", "major": card[0], "minor": card[1]}

        def version():
            if compiler is None:
                raise RuntimeError("Failure finding libnvrtc.so")
            return 0, *compiler

        runtime = SimpleNamespace(
            getDevice=int,
            getDeviceProperties=properties,
            driverGetVersion=lambda: driver,
            CUDARuntimeError=RuntimeError,
        )
        nvrtc = SimpleNamespace(nvrtcVersion=version, nvrtcGetSupportedArchs=lambda: (0, [75, 90, 120]))
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
        monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", nvrtc)
        monkeypatch.setattr(availability, "ctypes", SimpleNamespace(CDLL=(loaded := []).append))
        monkeypatch.setattr(availability, "_preload_nvrtc", preload)
        return loaded

    preload = availability._preload_nvrtc.__wrapped__
    return install


def test_without_cupy_the_error_names_the_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendUnavailableError, match=r"cannot import cupy; run pip install"):
        create_backend()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"fault": "cudaErrorNoDevice"}, r"card or driver \(cudaErrorNoDevice\); install or update"),
        ({"fault": "cudaErrorInsufficientDriver", "driver": 0}, "install or update the driver"),
        ({"fault": "cudaErrorInsufficientDriver", "driver": 12080}, r"minidl\[cuda12\]"),
        ({"card": (7, 0)}, "7.5 or more, and Card has 7.0"),
        ({"compiler": None}, "cannot load the NVRTC compiler; run pip install"),
        ({"driver": 12080}, "needs a driver for CUDA 13.0, but this one is for 12.8"),
        ({"driver": 12000, "compiler": (12, 8)}, "needs a driver for CUDA 12.1, but this one is for 12.0"),
        ({"card": (12, 1), "compiler": (12, 8)}, "NVRTC 12.8.*Card has 12.1.*upgrade nvidia-cuda-nvrtc-cu12"),
    ],
)
def test_a_machine_that_cannot_run_the_kernels_is_told_the_cause_and_the_cure(machine, parts, message):
    machine(card=(7, 5), driver=12010, compiler=(12, 8))
    require_card()  # the oldest that serves
    machine(**parts)
    with pytest.raises(BackendUnavailableError, match=message):
        create_backend()


@pytest.mark.parametrize(
    ("driver", "installed", "chosen"),
    [(12080, (12, 13), ["12"]), (13000, (12, 13), ["13"]), (13000, (12,), ["12"]), (12080, (13,), [])],
)
def test_of_two_wheels_the_newest_that_the_driver_can_use_is_loaded(
    machine, tmp_path, monkeypatch, driver, installed, chosen
):
    for major in installed:
        (path := tmp_path / availability._NVRTC_WHEELS[major]).parent.mkdir(parents=True)
        path.touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    loaded = machine(driver=driver, compiler=(12, 8))
    require_card()
    assert [path.rpartition(".")[2] for path in loaded] == chosen
