"""Kernels compile in the background, and a step waits for them once."""

import contextlib
import subprocess
import sys
import threading

import minidl
from minidl.core.registry import use_backend
from minidl_cupy.executor import engine, replay
from minidl_cupy.executor.backend import CupyBackend
from tests.emulator import HOPPER, EmulatedDevice
from tests.minidl_cupy.executor.test_backend import batch, network, training_step

AT_EXIT = """
import atexit
from minidl_cupy.device.batch import Batch

@atexit.register
def build():
    batch = Batch(str.upper)
    batch.add("aba")
    print(dict(batch.results()))
"""


class IdleDevice(EmulatedDevice):
    """Notes what it is asked to compile, and runs nothing."""

    def __init__(self):
        super().__init__(HOPPER)
        self.compiled, self.began_a_convolution = [], threading.Event()

    def compiler(self):
        def note(kernel):
            self.compiled.append(kernel)
            if kernel.name.startswith("conv"):
                self.began_a_convolution.set()

        return contextlib.nullcontext(note)

    def start(self, function, launch, params):
        pass


def first_step(device):
    with use_backend(CupyBackend(device)):
        minidl.compile(training_step(network(), minidl.bfloat16))(*batch())


def test_a_convolution_compiles_while_the_next_is_planned(monkeypatch):
    device, best_plan, began = IdleDevice(), engine.best_plan, []

    def watching(*arguments):
        began.append(device.began_a_convolution.wait(30 if len(began) == 1 else 0))
        return best_plan(*arguments)

    monkeypatch.setattr(engine, "best_plan", watching)
    first_step(device)
    assert began[:2] == [False, True]


def test_a_recording_has_all_its_kernels_before_it_runs(monkeypatch):
    device, run, counts = IdleDevice(), replay.Recording.__call__, []
    monkeypatch.setattr(replay.Recording, "__call__", lambda *given: counts.append(len(device.compiled)) or run(*given))
    first_step(device)
    assert counts == [len(device.compiled)]


def test_kernels_are_built_in_an_exit_handler():
    done = subprocess.run([sys.executable, "-c", AT_EXIT], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "{'a': 'A', 'b': 'B'}", done.stderr
