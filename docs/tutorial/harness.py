"""What every rung's Python file shares: reading its header, checking its result, and timing it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from layer import RESNET, Layer, expected, operand

from minidl.core.errors import BackendUnavailableError
from minidl_cupy.device.availability import require_card
from minidl_cupy.device.headers import Scope, declarations
from minidl_cupy.device.interface import Device, DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch
from minidl_cupy.kernels.conv.dispatch import plan_conv
from minidl_cupy.tuning.problem import WORKSPACE, Pass


class Work(NamedTuple):
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0


class Cards(NamedTuple):
    name: str
    architectures: range


TURING_ON, AMPERE_ON = Cards("sm_75 or later", range(75, 1000)), Cards("sm_80 or later", range(80, 1000))
HOPPER = Cards("sm_90", range(90, 91))  # later cards have no wgmma


class Rung(NamedTuple):
    name: str
    plan: Callable[[Layer, DeviceProperties], Work]
    cards: Cards
    conv_pass: Pass = "forward"

    def runs_on(self, gpu: DeviceProperties) -> bool:
        return gpu.architecture in self.cards.architectures


def read_header(name: str) -> Scope:
    """The namespace `tutorial` of a header here. The compiler is given only the package's headers, so those of this
    folder are pasted in, each once."""
    seen = set()

    def text_of(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = Path(__file__).with_name(name).read_text(encoding="utf-8")
        return re.sub(r'^#include "(.+)"', lambda found: text_of(found[1]), text, flags=re.MULTILINE)

    return declarations(text_of(name)).tutorial


def launch_of(name: str, operation: Scope, blocks: int, **params: Any) -> Launch:
    """`operation` is a kernel's struct, and `params` are the members of its Params."""
    shared_bytes = operation.SharedStorage.size if hasattr(operation, "SharedStorage") else 0
    return Launch(Kernel(name, operation), (blocks,), operation.THREADS, Fields(params), shared_bytes)


def check(rung: Rung, layer: Layer, device: Device) -> None:
    """Runs the rung once, and raises unless every element of its result equals NumPy's."""
    problem, work = layer.problem(rung.conv_pass), rung.plan(layer, device.properties)
    wanted = expected(layer, rung.conv_pass)
    arrays = {buffer: operand(layer, buffer) for buffer in problem.operands}
    arrays[problem.result] = result = np.full_like(wanted, np.nan)  # so that an element that nobody writes shows
    if work.workspace_bytes:
        arrays[WORKSPACE] = np.full(work.workspace_bytes // 4, np.nan, np.float32)

    memory = {buffer: device.allocate(array.nbytes) for buffer, array in arrays.items()}
    for buffer, array in arrays.items():
        device.upload(memory[buffer].ptr, array)
    for launch in work.launches:
        device.launch(launch, {buffer.buffer: allocation.ptr for buffer, allocation in memory.items()})
    device.download(result, memory[problem.result].ptr)

    wrong = result != wanted
    if wrong.any():
        first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        raise AssertionError(
            f"{rung.name}: {wrong.sum()} of {wrong.size} elements are wrong; "
            f"the first, at {first}, is {result[first]} and should be {wanted[first]}"
        )


def time_us(rung: Rung, layer: Layer, device: Device) -> float:
    """As the library times its own plans: by replays of a CUDA graph, on buffers that rotate and so outgrow L2."""
    from minidl_cupy.tuning.measure import measure_plans  # which imports CuPy

    problem, work = layer.problem(rung.conv_pass), rung.plan(layer, device.properties)
    plan = plan_conv(problem, device.properties)._replace(**work._asdict())
    return measure_plans([plan], problem.sizes, problem.dtype, device)[0]


def teraflops(layer: Layer, microseconds: float) -> float:
    return layer.problem("forward").geometry.flops / microseconds / 1e6


def the_card() -> Device:
    try:
        require_card()
    except BackendUnavailableError as error:
        raise SystemExit(
            f"{error}\nWith no card, the rungs run on the CPU: ./dev test tests/test_tutorial.py"
        ) from None
    from minidl_cupy.device.cupy_device import current_device

    return current_device()


def main(rung: Rung, layer: Layer = RESNET) -> None:
    device = the_card()
    gpu = device.properties
    if not rung.runs_on(gpu):
        raise SystemExit(f"{rung.name} needs {rung.cards.name}, and {gpu.name} is sm_{gpu.architecture}")
    check(rung, layer, device)
    elapsed = time_us(rung, layer, device)
    print(f"{rung.name} is right, and takes {elapsed:,.1f} µs on {gpu.name}: {teraflops(layer, elapsed):.1f} TFLOP/s")
