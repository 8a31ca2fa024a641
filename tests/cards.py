"""Real cards, as their drivers describe them, for tests that plan or compile without running."""

from minidl_cupy.device.capabilities import capabilities_of
from minidl_cupy.device.interface import DeviceProperties


def _card(name, architecture, sm_count):
    return DeviceProperties(name, architecture, sm_count, capabilities_of(architecture).block_shared_bytes)


T4 = _card("Tesla T4", 75, 40)
A100 = _card("NVIDIA A100-SXM4-80GB", 80, 108)
RTX_3090 = _card("NVIDIA GeForce RTX 3090", 86, 82)
RTX_4090 = _card("NVIDIA GeForce RTX 4090", 89, 128)
L4 = _card("NVIDIA L4", 89, 58)
H100 = _card("NVIDIA H100 80GB HBM3", 90, 132)
H200 = _card("NVIDIA H200", 90, 132)
B200 = _card("NVIDIA B200", 100, 148)
RTX_5090 = _card("NVIDIA GeForce RTX 5090", 120, 170)

CARDS = (T4, A100, RTX_3090, RTX_4090, L4, H100, H200, B200, RTX_5090)
BY_ARCHITECTURE = {card.architecture: card for card in (T4, A100, RTX_3090, RTX_4090, H200, B200, RTX_5090)}
