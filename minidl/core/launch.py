"""What the launcher, if there was one, has told this process through its environment."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    launched: bool = False
    rank: int = 0
    size: int | None = 1  # None where only MPI knows
    local_rank: int = 0  # among the processes on this machine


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


def find_launch() -> Launch:
    local_rank = next((number for number in map(_number, _LOCAL_RANKS) if number is not None), 0)
    for names in _LAUNCHERS:
        rank, size = map(_number, names)
        if rank is not None and size is not None:
            return Launch(True, rank, size, local_rank)
    rank = _number("PMIX_RANK")
    return Launch() if rank is None else Launch(True, rank, None, local_rank)
