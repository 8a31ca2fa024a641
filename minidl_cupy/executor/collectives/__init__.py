"""How arrays on a card reach other ranks: by NCCL, or through the host where NCCL cannot be used."""

from minidl.core.errors import DistError
from minidl.core.primitives import Collective
from minidl.core.primitives.collectives import Ranks
from minidl_cupy.executor.collectives.staged import Staged
from minidl_cupy.executor.engine import Engine, Handler


def connect(engine: Engine, ranks: Ranks, transport: str | None) -> str:
    """Gives the engine its handler for collectives. All ranks decide from the same gpu, and so decide alike."""
    if transport != "mpi":
        from minidl_cupy.executor.collectives import nccl  # imports CuPy

        cards, usable = zip(*ranks.gather("connecting cards", (nccl.card_name(), nccl.is_installed())), strict=True)
        shared = next((card for card in cards if cards.count(card) > 1), None)
        if shared is None:
            if not all(usable):
                raise DistError(
                    f"rank {usable.index(False)} cannot load NCCL; run pip install nvidia-nccl-cu13 (or -cu12), or "
                    "under mpiexec call init_process_group('mpi') for the slower way through the host"
                )
            engine.handlers[Collective] = Handler(nccl.joined(ranks).run, recordable=True)
            return "nccl"
        if transport == "nccl":
            raise DistError(
                f"NCCL needs a card for each rank, but {cards.count(shared)} ranks share {shared}; "
                "start fewer, give each its own with cuda.set_device, or under mpiexec call init_process_group('mpi')"
            )
    engine.handlers[Collective] = Handler(Staged(engine.device).run)
    return "mpi"
