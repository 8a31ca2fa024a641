"""Rung 6: halo reuse."""

from harness import HOPPER, Rung, Work, launch_of, main, read_header
from layer import Layer
from rung5_tma_wgmma import FILTER_MAP, PIXEL_BYTES, im2col_map

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, ceil_div, round_up
from minidl_cupy.tuning.problem import INPUT, OUTPUT

CODE = read_header("rung6_halo.cuh")
MAX_WIDTH = (CODE.MAX_HALO - 2) // 2 - 1


def point_count(layer: Layer) -> int:
    return layer.batch * (layer.height + 1) * (layer.width + 1)


def points_of(layer: Layer) -> Fields:
    return Fields(padded=Fields(width=layer.width + 1, height=layer.height + 1, pixels=point_count(layer)))


def halo_of(layer: Layer) -> int:
    """How many points further on than the first tap the last one reads, in whole periods of the swizzle."""
    if layer.width > MAX_WIDTH:
        raise ValueError(f"width must be at most {MAX_WIDTH} for the halo to fit in a stage, got {layer.width}")
    return round_up(2 * (layer.width + 1) + 2, 8)


def plan(layer: Layer, gpu: DeviceProperties) -> Work:
    blocks = min(gpu.sm_count, ceil_div(point_count(layer), CODE.TILE_PIXELS))
    box_rows = CODE.TILE_PIXELS + halo_of(layer)
    x = im2col_map(INPUT, layer, box_rows, lower=-1, upper=0)  # the padding comes before the pixels
    params = Fields(x=x, w=FILTER_MAP, y=OUTPUT, points=points_of(layer), box_bytes=box_rows * PIXEL_BYTES)
    return Work((launch_of("halo", CODE.Halo, blocks, **params),))


RUNG = Rung("6. Halo reuse", plan, HOPPER)

if __name__ == "__main__":
    main(RUNG)
