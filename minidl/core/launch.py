"""What the launcher, if there was one, has told this process through its environment."""

import os
from typing import NamedTuple

SPAWNED_RANK = "MINIDL_SPAWNED_RANK"  # set by minidl.multiprocessing


class Launch(NamedTuple):
    launched: bool = False
    rank: int = 0
    size: int | None = 1  # None where only MPI knows
    local_rank: int = 0  # among the processes on this machine
    by_mpi: bool = False


# The variables for the rank and the size. Slurm comes late, because mpiexec passes its variables on. Its size is that
# of a step, since a batch script has SLURM_NTASKS although it is one process.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "SLURM_LOCALID")


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def _by_mpi() -> Launch | None:
    local_rank = next((number for number in map(_number, _LOCAL_RANKS) if number is not None), 0)
    for names in _LAUNCHERS:
        rank, size = map(_number, names)
        if rank is not None and size is not None:
            return Launch(True, rank, size, local_rank, True)
    rank = _number("PMIX_RANK")
    return None if rank is None else Launch(True, rank, None, local_rank, True)


def _by_torchrun() -> Launch | None:
    """Or by whatever sets the same variables."""
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    return None if rank is None or size is None else Launch(True, rank, size, _number("LOCAL_RANK") or 0)


def find_launch() -> Launch:
    """The innermost launcher counts: srun may start torchrun on each machine, or a script that spawns."""
    if (index := _number(SPAWNED_RANK)) is not None:
        return (_by_torchrun() or Launch())._replace(local_rank=index)
    mpi = None if "TORCHELASTIC_RUN_ID" in os.environ else _by_mpi()
    return mpi or _by_torchrun() or Launch()
