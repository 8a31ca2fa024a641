"""Rung 1: one thread for each element of y."""

from harness import TURING_ON, Rung, Work, launch_of, main, read_header
from layer import Layer

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT

CODE = read_header("rung1_naive.cuh")


def plan(layer: Layer, gpu: DeviceProperties) -> Work:
    blocks = ceil_div(layer.pixels * CODE.OUT_CHANNELS, CODE.Naive.THREADS)
    return Work((launch_of("naive", CODE.Naive, blocks, x=INPUT, w=WEIGHT, y=OUTPUT, images=layer.images),))


RUNG = Rung("1. Naive", plan, TURING_ON)

if __name__ == "__main__":
    main(RUNG)
