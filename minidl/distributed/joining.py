"""Joins the other ranks, by MPI or at a rendezvous, and ends an MPI job if a rank never gets that far."""

import atexit
import faulthandler
import ipaddress
import os
import signal
import sys
import threading
from functools import cache

from minidl.core.errors import BackendUnavailableError, DistError
from minidl.core.launch import find_launch
from minidl.core.registry import get_backend
from minidl.distributed.mpi import MpiRanks, announce_end
from minidl.distributed.rendezvous.meeting import meet
from minidl.distributed.rendezvous.places import place_of
from minidl.distributed.rendezvous.ranks import USE_MPI, SocketRanks


def join_rendezvous(
    init_method: str | None, rank: int, size: int, transport: str | None, timeout: float
) -> SocketRanks:
    refusal = "init_process_group: with no MPI launcher, a job of several processes runs on GPUs alone, by 'nccl'"
    if transport == "mpi":
        raise DistError(f"{refusal}. For 'gloo' or 'mpi', and for the CPU, MPI is needed: {USE_MPI}")
    try:
        get_backend("cuda")
    except BackendUnavailableError as error:
        raise DistError(f"{refusal}, and there is none here. On the CPU, MPI is needed: {USE_MPI}") from error
    peers = meet(place_of(init_method), rank, size, timeout)
    ranks = SocketRanks(rank, size, timeout, peers)
    # NCCL opens sockets of its own. A job that met on the loopback address must not be reachable from outside.
    is_local = all(ipaddress.ip_address(peer.getsockname()[0]).is_loopback for peer in peers.values())
    if all(ranks.gather("init_process_group", is_local)):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return ranks


def join_job(timeout: float) -> MpiRanks:
    # MPI's start waits for every rank, and no Python code can run meanwhile. This watchdog needs none.
    faulthandler.dump_traceback_later(min(timeout, threading.TIMEOUT_MAX), exit=True, file=2)
    try:
        return _start_mpi()
    finally:
        faulthandler.cancel_dump_traceback_later()


def _end_job_after_early_error(pid: int) -> None:
    """MPICH's mpiexec overlooks a rank that fails before MPI has started, unless a signal ends it."""
    if hasattr(sys, "last_value") and os.getpid() == pid and not _start_mpi.cache_info().currsize:
        announce_end(find_launch().rank, f"it raised {type(sys.last_value).__name__}")
        signal.raise_signal(signal.SIGKILL)


@cache
def _start_mpi() -> MpiRanks:
    """MPI starts once in a process, and lasts until it ends."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
        raise DistError(f'a job of several processes needs MPI ({error}); run pip install "minidl[mpi]"') from error
    expected, found = find_launch().size, MPI.COMM_WORLD.size
    if expected not in (None, found):
        raise DistError(
            f"the launcher started {expected} processes, but MPI sees {found}; use the mpiexec that came with "
            "mpi4py's MPI library, or give srun the --mpi option that it was built for, such as --mpi=pmi2"
        )
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise DistError(
            "minidl calls MPI from a thread of its own, and MPI was started for the main thread alone; leave "
            "mpi4py.rc.thread_level and MPI4PY_RC_THREAD_LEVEL unset, and use an MPI library that supports threads"
        )
    return MpiRanks(MPI)


if find_launch().by_mpi and find_launch().size != 1:
    atexit.register(_end_job_after_early_error, os.getpid())
