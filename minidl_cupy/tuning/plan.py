"""How a problem is computed: a pure function of the problem and the card's properties."""

from typing import NamedTuple

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Launch
from minidl_cupy.tuning.cost import Cost

WORKSPACE_LIMIT = 128 << 20  # binds every plan but those with a forced split count
# Addresses are 64-bit, but pixels and a filter's elements are counted in 32 bits, with room for a last partial tile.
MAX_COUNT = (1 << 31) - (1 << 16)

# These, `memory_us` and `longest` are for the planners that have no cost model yet.
LAUNCH_US = 2.0
CYCLES_PER_US = 1700
_BYTES_PER_US_PER_SM = 4.0e6 / 132


class Plan(NamedTuple):
    algorithm: str  # "family:variant", unique among a problem's plans
    launches: tuple[Launch, ...]
    cost: Cost | float  # a float is microseconds, from a planner that has no cost model yet
    workspace_bytes: int = 0
    statistics_slots: int = 0  # in how many slots an epilogue's statistics are published

    @property
    def estimate_us(self) -> float:
        return float(self.cost.us) if isinstance(self.cost, Cost) else self.cost

    @property
    def family(self) -> str:
        return self.algorithm.partition(":")[0]


def memory_us(nbytes: float, gpu: DeviceProperties) -> float:
    """The time to stream `nbytes` from or to the card's memory."""
    return nbytes / (_BYTES_PER_US_PER_SM * gpu.sm_count)


def longest(*times: float, sharpness: int = 6) -> float:
    """The time of work that overlaps. It is a little over the longest part's, since no overlap is perfect."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)
