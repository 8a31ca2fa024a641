"""Collectives by NCCL. They all run on one stream of their own, beside our kernels, and a CUDA graph can hold them."""

import ctypes
import socket
import threading
import time
from functools import cache
from typing import Any

import cupy
from cupy.cuda import nccl

from minidl.core.primitives import Collective, Primitive
from minidl.core.primitives.collectives import Exchange, Ranks
from minidl.core.spec import Spec
from minidl_cupy.executor.buffer import Buffer

_WATCH_SECONDS = 1.0
_URGENT = -1  # a stream's priority: NCCL's few blocks should not queue behind a convolution's many


def card_name() -> str:
    return f"card {cupy.cuda.Device().pci_bus_id} of {socket.gethostname()}"


def is_installed() -> bool:
    return bool(nccl.available)


def _mark(stream: Any) -> Any:
    return stream.record(cupy.cuda.Event(disable_timing=True))


class Nccl:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.card = ranks, cupy.cuda.Device()
        identity = ranks.gather("starting NCCL", nccl.get_unique_id() if ranks.rank == 0 else None)[0]
        self.communicator = nccl.NcclCommunicator(ranks.size, identity, ranks.rank)
        # CuPy destroys a communicator with its last reference, and NCCL then waits until no graph holds one of its
        # calls, which at exit may be never. So one reference is never given back.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.communicator))
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=_URGENT)
        self.started: dict[int, Any] = {}  # events, by the address of the pending array
        threading.Thread(target=self._watch, name="minidl-nccl", daemon=True).start()

    def run(self, primitive: Primitive, operands: list[Buffer], results: list[Buffer]) -> None:
        assert isinstance(primitive, Collective)
        current, target = cupy.cuda.get_current_stream(), results[0]
        if primitive.phase == "finish":
            pending, runtime = operands[1].address, cupy.cuda.runtime
            current.wait_event(self.started.pop(pending))
            nbytes = target.layout.spec.nbytes
            runtime.memcpyAsync(target.address, pending, nbytes, runtime.memcpyDeviceToDevice, current.ptr)
            return
        self.stream.wait_event(_mark(current))
        self._queue(primitive.exchange, operands[0].layout.spec, operands[0].address, target.address)
        if primitive.phase == "start":
            self.started[target.address] = _mark(self.stream)
        else:
            current.wait_event(_mark(self.stream))

    def _queue(self, exchange: Exchange, spec: Spec, source: int, target: int) -> None:
        if exchange.kind == "all_gather":
            self.communicator.allGather(source, target, spec.nbytes, nccl.NCCL_UINT8, self.stream.ptr)
        elif exchange.kind == "broadcast":
            self.communicator.broadcast(source, target, spec.nbytes, nccl.NCCL_UINT8, exchange.root, self.stream.ptr)
        else:
            dtype, op = (getattr(nccl, f"NCCL_{name.upper()}") for name in (spec.dtype.name, exchange.op))
            self.communicator.allReduce(source, target, spec.size, dtype, op, self.stream.ptr)

    def _watch(self) -> None:
        """NCCL waits for a missing rank for ever, and on the card, where no exception can reach it."""
        try:
            self.card.use()
            while True:
                time.sleep(_WATCH_SECONDS)
                # The default stream follows all work that waits for a collective, and is never being captured.
                mark, began = _mark(cupy.cuda.Stream.null), time.monotonic()
                while not mark.done:
                    time.sleep(_WATCH_SECONDS)
                    self.communicator.check_async_error()
                    if time.monotonic() - began > self.ranks.timeout and not mark.done:
                        self.ranks.abort(f"its card has waited {self.ranks.timeout:g} s, probably for another rank")
        except nccl.NcclError as error:
            self.ranks.abort(f"NCCL failed with {error}")


@cache
def joined(ranks: Ranks) -> Nccl:
    return Nccl(ranks)
