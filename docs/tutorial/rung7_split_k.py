"""Rung 7: the weight gradient, by split-K. In this pass OUTPUT holds dy, and WEIGHT receives dw."""

from functools import partial

from harness import HOPPER, Rung, Work, launch_of, main, read_header
from layer import Layer
from rung5_tma_wgmma import PIXEL_BYTES, im2col_map
from rung6_halo import halo_of, point_count, points_of

from minidl.core.dtypes import float32
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import ceil_div
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE

CODE = read_header("rung7_split_k.cuh")


def plan(layer: Layer, gpu: DeviceProperties, split: bool = True) -> Work:
    tile_k = CODE.PartialWeightGrad.TILE_K
    k_tiles, x_rows = ceil_div(point_count(layer), tile_k), tile_k + halo_of(layer)
    splits = min(gpu.sm_count, k_tiles) if split else 1
    multiply = launch_of(
        "partial_weight_grad",
        CODE.PartialWeightGrad,
        splits,
        dy=im2col_map(OUTPUT, layer, tile_k, lower=0, upper=1),  # the padding comes after the pixels, as in y
        x=im2col_map(INPUT, layer, x_rows, lower=-1, upper=0),
        workspace=WORKSPACE,
        points=points_of(layer),
        k_tiles=k_tiles,
        loaded_bytes=(tile_k + x_rows) * PIXEL_BYTES,
    )
    blocks = CODE.WEIGHTS // CODE.AddPartials.THREADS
    add = launch_of("add_partials", CODE.AddPartials, blocks, workspace=WORKSPACE, dw=WEIGHT, splits=splits)
    return Work((multiply, add), workspace_bytes=splits * CODE.WEIGHTS * float32.itemsize)


UNSPLIT = Rung("7. With one split", partial(plan, split=False), HOPPER, "weight_grad")
RUNG = Rung("7. Split-K", plan, HOPPER, "weight_grad")

if __name__ == "__main__":
    main(UNSPLIT)
    main(RUNG)
