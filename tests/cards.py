"""Real cards, from their data sheets, for tests that plan or compile without running."""

from minidl_cupy.device.capabilities import capabilities_of
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.rates import rates_of


def card(name, architecture, sm_count, mhz, memory_mhz, bus_bits, l2_mib):
    rates = rates_of(name, architecture, sm_count, 1000 * mhz, 1000 * memory_mhz, bus_bits, l2_mib << 20)
    return DeviceProperties(name, architecture, sm_count, capabilities_of(architecture).block_shared_bytes, rates=rates)


T4 = card("Tesla T4", 75, 40, 1590, 5001, 256, 4)
A100 = card("NVIDIA A100-SXM4-80GB", 80, 108, 1410, 1593, 5120, 40)
RTX_3090 = card("NVIDIA GeForce RTX 3090", 86, 82, 1695, 9751, 384, 6)
RTX_4090 = card("NVIDIA GeForce RTX 4090", 89, 128, 2520, 10501, 384, 72)
L4 = card("NVIDIA L4", 89, 58, 2040, 6251, 192, 48)
H100 = card("NVIDIA H100 80GB HBM3", 90, 132, 1980, 2619, 5120, 50)
H200 = card("NVIDIA H200", 90, 132, 1980, 3201, 6016, 60)
B200 = card("NVIDIA B200", 100, 148, 1965, 3996, 7680, 126)
RTX_5090 = card("NVIDIA GeForce RTX 5090", 120, 170, 2407, 14001, 512, 96)

CARDS = (T4, A100, RTX_3090, RTX_4090, L4, H100, H200, B200, RTX_5090)
BY_ARCHITECTURE = {gpu.architecture: gpu for gpu in (T4, A100, RTX_3090, RTX_4090, H200, B200, RTX_5090)}
