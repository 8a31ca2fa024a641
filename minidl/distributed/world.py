"""The one process group: who is in it, and which backends are connected to it."""

import atexit
import os
import sys
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from minidl import ops
from minidl.core.backend import Backend
from minidl.core.capabilities import Communicates, SelectsDevice
from minidl.core.errors import DistError
from minidl.core.launch import Launch, find_launch
from minidl.core.primitives.collectives import TOKEN, Ranks
from minidl.distributed.joining import join_job, join_rendezvous
from minidl.distributed.mpi import Alone
from minidl.distributed.rendezvous.ranks import SocketRanks
from minidl.tensor import Tensor, device
from minidl.tensor.devices import card_with
from minidl.tracing import guard, watch
from minidl.tracing.tracer import at_once

DEFAULT_TIMEOUT = timedelta(minutes=30)
_TRANSPORTS = {None: None, "nccl": "nccl", "mpi": "mpi", "gloo": "mpi", "cpu:gloo,cuda:nccl": "nccl"}


class World:
    def __init__(self, ranks: Ranks, transport: str | None) -> None:
        self.ranks, self.transport = ranks, transport
        self.connected: dict[Backend, str] = {}  # with the transport that each chose
        self.unfinished: dict[Any, None] = {}  # exchanges that nobody has waited for yet, oldest first
        self._tokens: dict[Backend, Tensor] = {}

    @property
    def communicates(self) -> bool:
        """Whether exchanges really run. Asking for NCCL by name runs them in a world of one too."""
        return self.ranks.size > 1 or self.transport == "nccl"

    def token(self, backend: Backend) -> Tensor:
        """What puts a backend's collectives in order. The first call connects it to the other ranks."""
        if backend not in self._tokens:
            assert isinstance(backend, Communicates)
            self.connected[backend] = backend.connect(self.ranks, self.transport)
            with at_once():
                self._tokens[backend] = ops.zeros(TOKEN.shape, dtype=TOKEN.dtype, device=backend)
        watch(self._tokens[backend])
        return self._tokens[backend]


_ALONE = World(Alone(), None)
_joined: World | None = None
_abandoned: list[Any] = []  # exchanges that outlived their group: NCCL may still be writing to their memory


def _present() -> World | None:
    return _joined


def joined_world(name: str = "", group: object = None) -> World | None:
    if group is not None:
        raise NotImplementedError(f"{name}: there is one process group, of all ranks, so group must be None")
    guard(_present)
    return _joined


def current_world(name: str, group: object = None) -> World:
    world = joined_world(name, group)
    if world is None and find_launch().size != 1:
        raise DistError(f"{name}: this process is one of several; call minidl.distributed.init_process_group() first")
    return world or _ALONE


def _place_in_job(launch: Launch, rank: int, size: int) -> tuple[int, int]:
    """The rank and the size of a job with no MPI: as given, or else from torchrun's variables."""
    if size == -1:
        text = os.environ.get("WORLD_SIZE", "1")
        size = int(text) if text.isdecimal() else 0
    if rank == -1 and (launch.launched or size == 1):
        rank = launch.rank
    if not 0 <= rank < size:
        raise ValueError(
            f"init_process_group: needs 0 <= rank < world_size, as arguments or as torchrun's RANK and WORLD_SIZE, "
            f"got rank={rank} and world_size={size}"
        )
    return rank, size


def _finish_collectives(backends: dict[Backend, str], pid: int) -> None:
    """With no MPI to hold it at exit, a rank must not go while its card still owes the others its part."""
    if os.getpid() == pid and not hasattr(sys, "last_value"):
        for backend in backends:
            backend.synchronize()


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: device | int | None = None,
) -> None:
    """Joins the other processes of the job. With no launcher and no `world_size` it is a world of one.

    Under mpiexec or srun, ranks find each other through MPI, whatever `init_method` says, and host tensors go by it.
    `backend` chooses for those on a card: "nccl", or "mpi" ("gloo" means the same). By default it is NCCL, or MPI if
    ranks share a card. Under torchrun or `spawn`, ranks meet where `init_method` says, and have NCCL alone.
    """
    global _joined
    name, launch = "init_process_group", find_launch()
    if _joined is not None:
        raise DistError(f"{name}: the process group exists already; call destroy_process_group() first")
    key = backend.lower() if isinstance(backend, str) else backend
    if key not in _TRANSPORTS:
        raise ValueError(f"{name}: backend must be 'nccl', 'mpi', 'gloo' or None, got {backend!r}")
    timeout = DEFAULT_TIMEOUT if timeout is None else timeout
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ValueError(f"{name}: timeout must be a positive datetime.timedelta, got {timeout!r}")
    transport, seconds, ranks = _TRANSPORTS[key], timeout.total_seconds(), _ALONE.ranks
    if launch.by_mpi:
        ranks = ranks if launch.size == 1 else join_job(seconds)
        for label, given, found in (("world_size", world_size, ranks.size), ("rank", rank, ranks.rank)):
            if given not in (-1, found):
                raise ValueError(f"{name}: got {label}={given}, but it is {found}; mpiexec -n N or srun decides it")
    elif (own := _place_in_job(launch, rank, world_size))[1] > 1:
        ranks, transport = join_rendezvous(init_method, *own, transport, seconds), "nccl"
    if device_id is not None and (place := device(device_id)).type == "cuda":
        card = card_with(SelectsDevice)
        card.set_device(card.current_device() if place.index is None else place.index)
    ranks.timeout = seconds
    if ranks.size > 1:  # scripts written for torchrun read these
        os.environ.update(RANK=str(ranks.rank), WORLD_SIZE=str(ranks.size), LOCAL_RANK=str(launch.local_rank))
    _joined = World(ranks, transport)
    if isinstance(ranks, SocketRanks):
        atexit.register(_finish_collectives, _joined.connected, os.getpid())


def destroy_process_group(group: object = None) -> None:
    """Waits for no other rank, so it is safe in a `finally` block. MPI and NCCL stay up until the process ends."""
    global _joined
    if world := joined_world("destroy_process_group", group):
        _abandoned.extend(world.unfinished)
        if isinstance(world.ranks, SocketRanks):
            world.ranks.close()
    _joined = None


def is_available() -> bool:
    return True


def is_mpi_available() -> bool:
    return find_spec("mpi4py") is not None


def is_initialized() -> bool:
    return joined_world() is not None


def get_rank(group: object = None) -> int:
    return current_world("get_rank", group).ranks.rank


def get_world_size(group: object = None) -> int:
    return current_world("get_world_size", group).ranks.size


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """This rank's number among those on its machine. It needs no process group."""
    launch = find_launch()
    return launch.local_rank if launch.launched or fallback_rank is None else fallback_rank


def get_backend(group: object = None) -> str:
    """Gives "nccl" if it was asked for or a card has chosen it, and otherwise "mpi"."""
    world = current_world("get_backend", group)
    return "nccl" if "nccl" in (world.transport, *world.connected.values()) else "mpi"
