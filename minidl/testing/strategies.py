"""Hypothesis strategies for small problems that are awkward in every way at once."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from minidl.core.geometry import ConvGeometry, Window
from minidl.testing.operands import LAYOUTS

__all__ = ["conv_geometries", "layouts", "seeded", "windows"]

CHANNEL_COUNTS = (3, 1, 2, 7, 8, 16, 19, 20)
GROUP_CHANNEL_COUNTS = (1, 2, 3, 4, 8)
LARGEST_KERNEL = {1: 7, 2: 4, 3: 3}
LARGEST_EXCESS = {1: 40, 2: 9, 3: 4}  # of the input over the smallest that the filter fits

# A backend may compile on its first call, and is one fixture for all examples. The profile sets their number.
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))

layouts = st.sampled_from(LAYOUTS)


@st.composite
def windows(draw: st.DrawFn, rank: int | None = None, *, pooling: bool = False) -> Window:
    """Strides may pass the filter, and padding may too, unless the window is for pooling."""
    rank = rank or draw(st.integers(1, 3))
    axes = []
    for _ in range(rank):
        kernel = draw(st.integers(1, LARGEST_KERNEL[rank]))
        stride = draw(st.sampled_from((1, 1, 2, 2, 3, 5)))
        dilation = draw(st.sampled_from((1, 1, 1, 2, 3)))
        before, after = (draw(st.integers(0, kernel // 2 if pooling else kernel + 1)) for _ in range(2))
        span = (kernel - 1) * dilation + 1
        smallest = span if pooling else max(span - before - after, 1)
        axes.append((smallest + draw(st.integers(0, LARGEST_EXCESS[rank])), kernel, stride, (before, after), dilation))
    return Window(*zip(*axes, strict=True))


@st.composite
def conv_geometries(draw: st.DrawFn, rank: int | None = None) -> ConvGeometry:
    """Dense, grouped and depthwise problems, the last with a multiplier."""
    window = draw(windows(rank))
    groups = draw(st.sampled_from((1, 1, 1, 2, 3, 24)))
    counts = st.sampled_from(CHANNEL_COUNTS if groups == 1 else GROUP_CHANNEL_COUNTS)
    return ConvGeometry(draw(st.sampled_from((2, 1, 3))), groups * draw(counts), groups * draw(counts), groups, window)
