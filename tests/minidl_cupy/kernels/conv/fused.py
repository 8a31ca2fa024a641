"""What the tests of convolutions with generated epilogues share."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np

import minidl
from minidl.core.registry import use_backend
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.executor.backend import CupyBackend
from minidl_cupy.kernels.conv import autotune
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from tests.emulator import EmulatedDevice

FULL_HOPPER = DeviceProperties("full Hopper", 90, 132, 227 << 10)
_ADDRESSES = itertools.count(1 << 36, 1 << 36)


class IdleDevice(EmulatedDevice):
    """Compiles, holds and runs nothing."""

    def allocate(self, nbytes):
        return SimpleNamespace(ptr=next(_ADDRESSES))

    def upload(self, address, array):
        pass

    def download(self, array, address):
        array.fill(0)

    def compiler(self):
        return contextlib.nullcontext(lambda kernel: None)

    def start(self, function, launch, params):
        pass


@contextlib.contextmanager
def choosing_fused_plans(choose):
    """In the block, `choose(plans)` narrows the plans of each convolution that has a generated epilogue."""

    def narrowed(problem, gpu, epilogue=None):
        plans = candidate_plans(problem, gpu, epilogue)
        return choose(plans) if epilogue and epilogue.is_fused else plans

    with mock.patch.object(autotune, "candidate_plans", narrowed):
        yield


def fused_plans(function, shapes, dtype, gpu=FULL_HOPPER):
    """Every plan that is offered for the fused convolutions of `function`, on tensors of these shapes."""
    offered = []

    def note(plans):
        offered.extend(plans)
        return plans

    with use_backend(CupyBackend(IdleDevice(gpu))), choosing_fused_plans(note):
        minidl.compile(function)(*(minidl.empty(shape, dtype=dtype) for shape in shapes))
    return offered


def replayed(function, *arguments, times=20):
    """The results of the compiled function, which must be the same in every call: a race would show as a change."""
    compiled = minidl.compile(function)
    first = [result.detach().clone() for result in compiled(*arguments)]
    for call in range(times):
        for number, (result, earlier) in enumerate(zip(compiled(*arguments), first, strict=True)):
            assert minidl.equal(result.detach(), earlier), f"result {number} is NaN, or changed in replay {call}"
    return first


def on_host(tensor):
    return tensor.detach().float().cpu().numpy().astype(np.float64)
