"""Checks and times every rung, and prints the table of README.md."""

from collections.abc import Iterator

import rung1_naive
import rung2_tiled
import rung3_mma
import rung4_cp_async
import rung5_tma_wgmma
import rung6_halo
import rung7_split_k
from harness import TURING_ON, Rung, Work, check, teraflops, the_card, time_us
from layer import RESNET, Layer

from minidl_cupy.device.interface import Device, DeviceProperties
from minidl_cupy.kernels.conv.dispatch import plan_conv
from minidl_cupy.tuning.problem import Pass

FORWARD = (rung1_naive, rung2_tiled, rung3_mma, rung4_cp_async, rung5_tma_wgmma, rung6_halo)
RUNGS = (*(module.RUNG for module in FORWARD), rung7_split_k.UNSPLIT, rung7_split_k.RUNG)
TITLES: dict[Pass, str] = {"forward": "Forward", "weight_grad": "Weight gradient"}
PEAK_FLOPS = 790e12  # of an H100 or an H200, as in the layer benchmark. On both, memory would allow a shorter time.


def library(conv_pass: Pass) -> Rung:
    def plan(layer: Layer, gpu: DeviceProperties) -> Work:
        chosen = plan_conv(layer.problem(conv_pass), gpu)
        return Work(chosen.launches, chosen.workspace_bytes)

    return Rung("minidl's own", plan, TURING_ON, conv_pass)


ROWS = [rung for conv_pass in TITLES for rung in (*RUNGS, library(conv_pass)) if rung.conv_pass == conv_pass]


def table(layer: Layer, device: Device) -> Iterator[str]:
    gpu, floor = device.properties, layer.problem("forward").geometry.flops / PEAK_FLOPS * 1e6
    device.prepare(launch.kernel for rung in ROWS if rung.runs_on(gpu) for launch in rung.plan(layer, gpu).launches)

    def cells(elapsed: float) -> str:
        return f"{elapsed:,.1f} | {teraflops(layer, elapsed):.1f} | {elapsed / floor:,.2f}"

    yield f"Measured on one {gpu.name}."
    yield ""
    yield "| Pass | Kernel | Time, µs | TFLOP/s | Time / floor |"
    yield "|---|---|--:|--:|--:|"
    for rung in ROWS:
        if rung.runs_on(gpu):
            check(rung, layer, device)
            yield f"| {TITLES[rung.conv_pass]} | {rung.name} | {cells(time_us(rung, layer, device))} |"
        else:
            yield f"| {TITLES[rung.conv_pass]} | {rung.name} | needs {rung.cards.name} | | |"
    yield f"| Either | The floor on an H100 or H200, computed | {cells(floor)} |"


if __name__ == "__main__":
    for line in table(RESNET, the_card()):
        print(line, flush=True)
