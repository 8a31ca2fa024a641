"""One module for each family of kernels. Its `plans(problem, facts, epilogue)` yields those that serve the problem."""

from collections.abc import Callable, Iterator

from minidl_cupy.conv.families import depthwise, gemm, hopper, narrow, stem
from minidl_cupy.conv.plan import Plan
from minidl_cupy.conv.problem import Epilogue, Problem
from minidl_cupy.runtime.device import DeviceFacts

Family = Callable[[Problem, DeviceFacts, Epilogue], Iterator[Plan]]

# These serve every problem, empty ones and both orders of partials included.
GENERAL: tuple[Family, ...] = (gemm.plans,)
# These see no empty problem, and channels-last partials only.
SPECIALIZED: tuple[Family, ...] = (
    depthwise.plans,
    hopper.plans,
    narrow.plans,
    stem.plans,
)
