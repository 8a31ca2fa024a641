"""Rung 4: a cp.async pipeline."""

from harness import AMPERE_ON, Rung, Work, launch_of, main, read_header
from layer import Layer

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT

CODE = read_header("rung4_cp_async.cuh")


def plan(layer: Layer, gpu: DeviceProperties) -> Work:
    blocks = ceil_div(layer.pixels, CODE.TILE_PIXELS)
    return Work((launch_of("pipelined", CODE.CpAsync, blocks, x=INPUT, w=WEIGHT, y=OUTPUT, images=layer.images),))


RUNG = Rung("4. cp.async", plan, AMPERE_ON)

if __name__ == "__main__":
    main(RUNG)
