"""Rung 3: tensor cores, with ldmatrix and mma.sync."""

from harness import AMPERE_ON, Rung, Work, launch_of, main, read_header
from layer import Layer

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT

CODE = read_header("rung3_mma.cuh")


def plan(layer: Layer, gpu: DeviceProperties) -> Work:
    blocks = ceil_div(layer.pixels, CODE.TILE_PIXELS)
    return Work((launch_of("mma_sync", CODE.Mma, blocks, x=INPUT, w=WEIGHT, y=OUTPUT, images=layer.images),))


RUNG = Rung("3. mma", plan, AMPERE_ON)

if __name__ == "__main__":
    main(RUNG)
