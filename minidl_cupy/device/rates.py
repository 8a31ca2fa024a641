"""How fast a card is on paper: from its driver, and from a small table of what the driver does not say."""

from dataclasses import dataclass

from minidl_cupy.device.capabilities import row_of

# Multiply-adds of one SM in a cycle: by mma.sync on 16-bit operands with float32 sums, in float32, and in float64.
# Hopper's mma.sync is what the narrow kernels reach. The rest follow from NVIDIA's data sheets, but for sm_100 and
# sm_110, whose sheets give only tcgen05's rate: they are taken to be as fast as an A100.
_MULTIPLY_ADDS = {
    75: (512, 64, 2),
    80: (1024, 64, 32),
    86: (512, 128, 2),
    87: (1024, 128, 2),
    89: (512, 128, 2),
    90: (1300, 128, 64),
    100: (1024, 128, 64),
    103: (1024, 128, 2),
    120: (512, 128, 2),
}


@dataclass(frozen=True)
class Rates:
    """These are limits and not readings, so they are the same in every run. The defaults are an H200's."""

    cycles_per_us: float = 1980
    bytes_per_us_per_sm: float = 4.8e6 / 132  # an SM's share of the memory's bandwidth
    mma: int = 1300
    fma: int = 128
    fma64: int = 64
    l2_bytes: int = 60 << 20


def rates_of(
    name: str, architecture: int, sm_count: int, clock_khz: int, memory_khz: int, bus_bits: int, l2_bytes: int
) -> Rates:
    """A driver may give 0 for what it does not know, as for memory that is shared with the host."""
    mma, fma, fma64 = row_of(_MULTIPLY_ADDS, architecture)
    if "GeForce" in name:
        mma //= 8 if "GTX" in name else 2  # a GTX has no tensor cores, and an RTX sums in float32 at half rate
    bytes_per_us = 2 * memory_khz / 1000 * bus_bits / 8  # on both edges of the clock
    known = {"cycles_per_us": clock_khz / 1000, "bytes_per_us_per_sm": bytes_per_us / sm_count, "l2_bytes": l2_bytes}
    return Rates(mma=mma, fma=fma, fma64=fma64, **{key: value for key, value in known.items() if value > 0})  # type: ignore[arg-type]
