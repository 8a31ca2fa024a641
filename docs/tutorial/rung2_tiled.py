"""Rung 2: an implicit GEMM, tiled in shared memory and in registers."""

from harness import TURING_ON, Rung, Work, launch_of, main, read_header
from layer import Layer

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT

CODE = read_header("rung2_tiled.cuh")


def plan(layer: Layer, gpu: DeviceProperties) -> Work:
    blocks = ceil_div(layer.pixels, CODE.Tiled.TILE_M)
    return Work((launch_of("tiled", CODE.Tiled, blocks, x=INPUT, w=WEIGHT, y=OUTPUT, images=layer.images),))


RUNG = Rung("2. Tiled", plan, TURING_ON)

if __name__ == "__main__":
    main(RUNG)
