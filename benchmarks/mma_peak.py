"""Measures the card's peak by mma.sync, and the share of it that wide layers and large products reach.

    MINIDL_ACT_AS=sm_80 python -m benchmarks.mma_peak

A layer of the table is wide if it has no groups, a filter of several taps, and 128 channels or more on both sides.
"""

import statistics
import time
from pathlib import Path

from benchmarks.tuning_problems import Planned, conv_problem, planned
from minidl.core.dtypes import DType, bfloat16, float16
from minidl_cupy.benchmark.command import card
from minidl_cupy.benchmark.table import table_layers
from minidl_cupy.device.headers import declarations
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer
from minidl_cupy.tuning.plan import empty_plan
from minidl_cupy.tuning.problem import PASSES

STEPS = 1024  # about as long as a wide layer's longest pass, so that both meet the same clock
REST_SECONDS = 0.2  # before each case, or one that follows a long one would find the clock cut to the power limit
WIDE_CHANNELS, SQUARES = 128, (2048, 4096, 8192)

Case = tuple[Planned, int]  # with its floating-point operations


def peak_case(gpu: DeviceProperties, dtype: DType) -> Case:
    operation = declarations(Path(__file__).with_suffix(".cuh").read_text()).MmaPeak(dtype)
    params = Fields(operands=Pointer("operands"), sums=Pointer("sums"), steps=STEPS)
    launch = Launch(Kernel("mma_peak", operation), (gpu.sm_count,), operation.THREADS, params)
    words = {params["operands"]: operation.WORDS, params["sums"]: gpu.sm_count}
    sizes = {pointer: count * operation.THREADS * 4 // dtype.itemsize for pointer, count in words.items()}
    plan = empty_plan(gpu)._replace(algorithm="peak", launches=(launch,))
    return Planned((plan,), sizes, dtype), gpu.sm_count * STEPS * operation.STEP_FLOPS


def cases(gpu: DeviceProperties, dtype: DType) -> dict[str, dict[str, Case]]:
    """By kind, and then by name."""
    precision = f"{dtype.name} high"
    layers = {
        f"{name} {conv_pass}": (planned(conv_problem(geometry, conv_pass, precision), gpu), geometry.flops)
        for _, name, geometry in table_layers()
        if geometry.groups == 1 < geometry.window.taps
        and min(geometry.in_channels, geometry.out_channels) >= WIDE_CHANNELS
        for conv_pass in PASSES
    }
    products = {
        f"{size} {majors}": (planned(f"matmul {majors} {precision} {size}x{size}x{size} 1", gpu), 2 * size**3)
        for size in SQUARES
        for majors in ("kk", "kt", "tt")
    }
    return {"Wide layers": layers, "Large products": products}


def main() -> None:
    device = card()
    from minidl_cupy.tuning.measure import measure_plans  # imports CuPy

    def teraflops(case: Case) -> float:
        (plans, sizes, dtype), flops = case
        device.prepare(launch.kernel for launch in plans[0].launches)
        time.sleep(REST_SECONDS)
        return flops / measure_plans(plans[:1], sizes, dtype, device)[0] / 1e6

    gpu = device.properties
    dtype = bfloat16 if gpu.has.bfloat16 else float16
    peak = teraflops(peak_case(gpu, dtype))
    print(f"{gpu.name}: mma.sync peaks at {peak:.0f} TFLOP/s in {dtype.name}")
    for kind, named in cases(gpu, dtype).items():
        shares = {name: teraflops(case) / peak for name, case in named.items()}
        for name, share in shares.items():
            print(f"{name:32}{named[name][0].plans[0].algorithm:28}{share * peak:5.0f}{share:6.0%}")
        mean, worst = statistics.geometric_mean(shares.values()), min(shares.values())
        print(f"{kind}: {mean:.0%} in the geometric mean of {len(shares)}, and {worst:.0%} at worst")


if __name__ == "__main__":
    main()
