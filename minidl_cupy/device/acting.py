"""MINIDL_ACT_AS=sm_80 makes a card act as another: with only its instructions and shared memory, at its own speed."""

import os
from dataclasses import replace

from minidl_cupy.device.capabilities import CAPABILITIES, capabilities_of
from minidl_cupy.device.interface import DeviceProperties

VARIABLE = "MINIDL_ACT_AS"


def acting_architecture(own: int) -> int:
    """Raises ValueError if the variable names a card that has anything that this one lacks."""
    wanted, has = os.environ.get(VARIABLE), capabilities_of(own)
    possible = {
        f"sm_{architecture}": architecture
        for architecture, needs in (CAPABILITIES | {own: has}).items()
        if needs.instructions <= has.instructions and needs.block_shared_bytes <= has.block_shared_bytes
    }
    if wanted and wanted not in possible:
        raise ValueError(
            f"{VARIABLE}: an sm_{own} card has the instructions and shared memory to act as {', '.join(possible)}, "
            f"got {wanted!r}"
        )
    return possible[wanted] if wanted else own


def acting(gpu: DeviceProperties) -> DeviceProperties:
    """What planners, and the keys of their caches, see of this card."""
    if (architecture := acting_architecture(gpu.architecture)) == gpu.architecture:
        return gpu
    name, shared_bytes = f"{gpu.name} acting as sm_{architecture}", capabilities_of(architecture).block_shared_bytes
    return replace(gpu, name=name, architecture=architecture, shared_bytes=min(shared_bytes, gpu.shared_bytes))
