"""What reaches the driver, seen by a stand-in for a machine with four cards."""

import contextlib
import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from minidl.core import dtypes
from minidl_cupy.device.cubins import Compiled
from minidl_cupy.device.headers import TENSOR_MAP, declarations
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, TensorMap
from minidl_cupy.device.rates import Rates

pytest.importorskip("cupy")
driver = pytest.importorskip("cuda.bindings.driver")

from minidl_cupy.device import cupy_device  # noqa: E402

SOURCE = "struct Operation { struct Params { TensorMap map; int count; float *y, *null; float scale; }; };"
KERNEL = Kernel("kernel", declarations(SOURCE).Operation)
OLDER = """#include <kernels/kit/ptx.cuh>
struct Older { static constexpr int THREADS = 32, MIN_BLOCKS = 1; struct Params { int unused; };
  static DEVICE void run(const Params&) { static_assert(HAS_CP_ASYNC && !HAS_TMA); } };"""
MAP = TensorMap(Pointer("x", 16), dtypes.float16, (64, 4096), (128,), (64, 8), (1, 1), 128)
LAUNCH = Launch(KERNEL, (3, 2), 128, Fields(map=MAP, count=7, y=Pointer("y", 4), null=Pointer(None), scale=0.5))


class Machine:
    """The calling thread is a new one: it is on the first card, and has no context."""

    memcpyDeviceToHost, major = 2, 9

    def __init__(self):
        self.card, self.has_context, self.status, self.seen = 0, False, driver.CUresult.CUDA_SUCCESS, []

    def getDevice(self):
        return self.card

    def setDevice(self, card):
        self.card = card

    def getDeviceProperties(self, card):
        return {
            "name": b"card",
            "major": self.major,
            "minor": 0,
            "multiProcessorCount": 4,
            "sharedMemPerBlockOptin": 1 << 17,
        }

    def deviceGetAttribute(self, attribute, card):
        """Only the last card has an L4's figures."""
        known = {"CLOCK_RATE": 2040_000, "MEMORY_CLOCK_RATE": 6251_000, "GLOBAL_MEMORY_BUS_WIDTH": 192}
        name = driver.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        return (known | {"L2_CACHE_SIZE": 48 << 20})[name] * (card == 3)

    def free(self, address):
        self.has_context = True

    def memcpyAsync(self, *arguments):
        self.seen.append((self.card, arguments[-1]))

    def stream(self, card=None):
        return SimpleNamespace(ptr=100 + (self.card if card is None else card), synchronize=lambda: None)

    def encode(self, kind, rank, address, *others):
        if not self.has_context:
            return driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        memory = ctypes.create_string_buffer(struct.pack("Q", address), TENSOR_MAP.size)
        return self.status, SimpleNamespace(getPtr=lambda: ctypes.addressof(memory))

    def launch(self, config, function, arguments, extra):
        if not self.has_context:
            return (driver.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        params = ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, 160)
        self.attributes = [attribute.id for attribute in config.attrs[: config.numAttrs]]
        self.seen.append((self.card, int(config.hStream), (config.gridDimX, config.gridDimY, config.gridDimZ), params))
        return (self.status,)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.delenv("MINIDL_ACT_AS", raising=False)
    monkeypatch.setattr(cupy_device, "runtime", machine)
    monkeypatch.setattr(cupy_device, "get_current_stream", machine.stream)
    monkeypatch.setattr(cupy_device, "alloc", lambda nbytes: machine.card)
    monkeypatch.setattr(cupy_device, "_encoder", cupy_device._encoder.__wrapped__)
    monkeypatch.setattr(driver, "cuLaunchKernelEx", machine.launch)
    monkeypatch.setattr(driver, "cuTensorMapEncodeTiled", machine.encode)
    machine.device = cupy_device.CupyDevice(3)
    machine.device.functions[KERNEL] = driver.CUfunction(1)
    return machine


def test_each_run_of_a_launch_gets_its_own_addresses_on_the_chosen_cards_stream(machine):
    places = [(1024, 2048), (4096, 8192), (1024, 512)]
    for x, y in places:
        machine.card, machine.has_context = 0, False
        machine.device.launch(LAUNCH, {"x": x, "y": y})
    params = [struct.pack("Q120xi4xQQf4x", x + 16, 7, y + 4, 0, 0.5) for x, y in places]
    assert machine.seen == [(3, 103, (3, 2, 1), expected) for expected in params]


@pytest.mark.parametrize("major", [7, 8, 9, 12])
def test_every_card_launches_through_the_driver_and_overlaps_from_hopper_on(machine, major):
    machine.major = major
    device = cupy_device.CupyDevice(3)
    device.functions.update(machine.device.functions)
    device.launch(LAUNCH, {"x": 0, "y": 0})
    overlap = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    assert len(machine.seen) == 1 and machine.attributes == [overlap] * (major >= 9)


def test_the_rates_are_the_chosen_cards_and_those_that_its_driver_lacks_are_an_h200s(machine):
    assert machine.device.properties.rates == Rates(2040, 300_048 / 4, l2_bytes=48 << 20)
    assert cupy_device.CupyDevice(0).properties.rates == Rates()


def test_a_card_that_acts_as_an_older_one_plans_and_launches_as_that_and_compiles_for_itself(machine, monkeypatch):
    monkeypatch.setenv("MINIDL_ACT_AS", "sm_89")
    device = cupy_device.CupyDevice(3)
    device.functions.update(machine.device.functions)
    device.launch(LAUNCH, {"x": 0, "y": 0})
    gpu = device.properties
    assert (gpu.name, gpu.architecture, gpu.shared_bytes) == ("card acting as sm_89", 89, 99 << 10)
    assert gpu.rates == machine.device.properties.rates and machine.attributes == []
    with device.compiler() as compile_kernel:
        assert "for 'sm_90'" in compile_kernel(Kernel("older", declarations(OLDER).Older)).log


@pytest.mark.parametrize(("acts_as", "expected"), [("", [(1 << 17) - 48]), ("sm_120", [(99 << 10) - 48, 43])])
def test_a_kernel_is_loaded_on_the_chosen_card_with_all_the_shared_memory_that_is_left(
    machine, monkeypatch, acts_as, expected
):
    """43% of a Hopper SM's 228 KiB round up to 100."""
    monkeypatch.setenv("MINIDL_ACT_AS", acts_as)

    def load(cubin):
        return machine.status if machine.has_context else driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, (
            machine.card,
            cubin,
        )

    limits = []
    monkeypatch.setattr(driver, "cuModuleLoadData", load)
    monkeypatch.setattr(driver, "cuModuleGetFunction", lambda module, name: (0, (*module, name)))
    monkeypatch.setattr(driver, "cuFuncGetAttribute", lambda attribute, function: (0, 48))
    monkeypatch.setattr(driver, "cuFuncSetAttribute", lambda function, name, value: limits.append(value) or (0,))
    assert cupy_device.CupyDevice(3).load(KERNEL, Compiled(b"code", "")) == (3, b"code", b"kernel")
    assert limits == expected


def test_memory_and_copies_are_the_chosen_cards_in_a_new_thread(machine):
    assert machine.device.allocate(8) == 3
    machine.card = 0
    machine.device.download(np.empty(2), 1024)
    assert machine.seen == [(3, 103)]


def test_each_threads_default_stream_is_a_queue_of_its_own(machine, monkeypatch):
    def keys():
        with ThreadPoolExecutor(1) as pool:
            return {machine.device.stream_key(), pool.submit(machine.device.stream_key).result()}

    assert len(keys()) == 1
    monkeypatch.setattr(
        cupy_device, "get_current_stream", lambda card: SimpleNamespace(ptr=driver.CU_STREAM_PER_THREAD)
    )
    assert len(keys()) == 2


def test_a_bound_start_gives_the_driver_what_a_launch_does_on_the_stream_that_it_names(machine):
    device = machine.device
    device.launch(LAUNCH, {"x": 1024 + 32, "y": 2048})
    params = device.packer(LAUNCH, {"x": Pointer(1, 32), "y": Pointer(0)})([2048, 1024])
    call, _kept = device.bound_start(device.functions[KERNEL], LAUNCH, params, 55)
    del params
    assert not call()[0] and machine.seen[1] == (3, 55, *machine.seen[0][2:])


def test_a_refused_launch_raises(machine):
    machine.status = driver.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    kernel = Kernel("kernel", declarations("struct Plain { struct Params { char bytes[160]; }; };").Plain)
    machine.device.functions[kernel] = machine.device.functions[KERNEL]
    with pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        machine.device.launch(Launch(kernel, (1,), 128, Fields(bytes=())), {})


def test_the_backend_moves_to_another_card_and_plans_and_launches_there(machine, monkeypatch):
    from minidl_cupy.executor import card

    class Selection(contextlib.ExitStack):
        def __init__(self, index):
            super().__init__()
            self.use = lambda: machine.setDevice(index)

        def __enter__(self):
            self.callback(machine.setDevice, machine.card)
            self.use()

    checked, machine.getDeviceCount = [], lambda: 4
    monkeypatch.setattr(card, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=machine, Device=Selection)))
    monkeypatch.setattr(card, "require_card", lambda: checked.append(machine.card))
    monkeypatch.setattr(cupy_device, "device_at", cupy_device.CupyDevice)
    backend = card.CardBackend()
    with pytest.raises(ValueError, match="cards 0 to 3, got 4"):
        backend.set_device(4)
    backend.set_device(3)
    device = backend.engine.device
    assert checked == [3] and backend.dlpack_device()[1] == 3 and device.properties == machine.device.properties
    machine.card, device.functions = 0, machine.device.functions
    device.launch(LAUNCH, {"x": 0, "y": 0})
    assert machine.seen[0][:2] == (3, 103)
