"""Rung 5: TMA and wgmma. The host's part is to make the tensor maps, whose tuples have the innermost axis first."""

from harness import HOPPER, Rung, Work, launch_of, main, read_header
from layer import CHANNELS, TAPS, Layer

from minidl.core.dtypes import bfloat16
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Pointer, TensorMap, ceil_div
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT

CODE = read_header("rung5_tma_wgmma.cuh")
PIXEL_BYTES = CHANNELS * bfloat16.itemsize

# w as a matrix with a row for each output channel. A box is one tap's columns.
FILTER_MAP = TensorMap(
    WEIGHT,
    bfloat16,
    sizes=(TAPS * CHANNELS, CHANNELS),
    byte_strides=(TAPS * PIXEL_BYTES,),
    box=(CHANNELS, CHANNELS),
    steps=(1, 1),
    swizzle=128,
)


def im2col_map(buffer: Pointer, layer: Layer, box_rows: int, lower: int, upper: int) -> TensorMap:
    """A load walks columns `lower` to `width - 1 + upper`, then the rows likewise, and then the batch."""
    return TensorMap(
        buffer,
        bfloat16,
        sizes=(CHANNELS, layer.width, layer.height, layer.batch),
        byte_strides=(PIXEL_BYTES, layer.width * PIXEL_BYTES, layer.height * layer.width * PIXEL_BYTES),
        box=(CHANNELS, box_rows),
        steps=(1, 1, 1, 1),
        swizzle=128,
        corners=((lower, lower), (upper, upper)),
    )


def plan(layer: Layer, gpu: DeviceProperties) -> Work:
    blocks = min(gpu.sm_count, ceil_div(layer.pixels, CODE.TILE_PIXELS))
    x = im2col_map(INPUT, layer, CODE.TILE_PIXELS, lower=-1, upper=-1)  # the top left of each pixel's window
    return Work((launch_of("tma_wgmma", CODE.TmaWgmma, blocks, x=x, w=FILTER_MAP, y=OUTPUT, images=layer.images),))


RUNG = Rung("5. TMA and wgmma", plan, HOPPER)

if __name__ == "__main__":
    main(RUNG)
