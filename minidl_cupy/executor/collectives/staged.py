"""Collectives through the host. Each cuts a recorded step in two, and the card works on while MPI does."""

from collections.abc import Callable

import numpy as np

from minidl.core.primitives import Collective, Primitive
from minidl_cupy.device.interface import Device
from minidl_cupy.executor.buffer import Buffer


class Staged:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.started: dict[int, Callable[[], np.ndarray]] = {}  # by the address of the pending array

    def run(self, primitive: Primitive, operands: list[Buffer], results: list[Buffer]) -> None:
        assert isinstance(primitive, Collective)
        if primitive.phase == "finish":
            wait = self.started.pop(operands[1].address)
        else:
            shape, dtype = operands[0].layout.spec
            vector = np.empty(shape, dtype.numpy)
            self.device.download(vector, operands[0].address)
            wait = primitive.ranks.start(primitive.exchange, vector)
        if primitive.phase == "start":
            self.started[results[0].address] = wait
        else:
            self.device.upload(results[0].address, wait())
