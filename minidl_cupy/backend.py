"""The entry point by which minidl finds this backend."""

from minidl_cupy.device.availability import require_card
from minidl_cupy.executor.backend import CupyBackend


def create_backend() -> CupyBackend:
    require_card()
    from minidl_cupy.executor.card import CardBackend, use_local_card  # imports CuPy

    use_local_card()
    return CardBackend()
