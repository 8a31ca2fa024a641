"""How a problem is computed: a pure function of the problem and the card's properties."""

from typing import NamedTuple

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Launch
from minidl_cupy.tuning.cost import Cost
from minidl_cupy.tuning.profile import profile_of

WORKSPACE_LIMIT = 128 << 20  # binds every plan but those with a forced split count
# Addresses are 64-bit, but pixels and a filter's elements are counted in 32 bits, with room for a last partial tile.
MAX_COUNT = (1 << 31) - (1 << 16)


class Plan(NamedTuple):
    algorithm: str  # "family:variant", unique among a problem's plans
    launches: tuple[Launch, ...]
    cost: Cost
    workspace_bytes: int = 0
    statistics_slots: int = 0  # in how many slots an epilogue's statistics are published

    @property
    def estimate_us(self) -> float:
        return float(self.cost.us)

    @property
    def family(self) -> str:
        return self.algorithm.partition(":")[0]


def empty_plan(gpu: DeviceProperties) -> Plan:
    """For a result with no elements."""
    return Plan("empty:nothing", (), Cost(profile_of(gpu), 0.0, ()))
