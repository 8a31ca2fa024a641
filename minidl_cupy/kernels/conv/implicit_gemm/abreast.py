"""Plans for abreast.cuh: the weight gradient of 3 x 3 filters that keep the image's size."""

import math
from collections.abc import Iterator

import numpy as np

from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, ceil_div
from minidl_cupy.kernels.conv.split_k import is_whole, partial_bytes, quickest_split, with_split_k
from minidl_cupy.kernels.conv.walk import three_axes
from minidl_cupy.kernels.matmul.block_mma import taps_share_loads
from minidl_cupy.kernels.matmul.work import wave_splits
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import MAX_COUNT, Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Problem

_HEADER = header("kernels/conv/implicit_gemm/abreast.cuh")
_TILE, _ABREAST, _STEPS = _HEADER.ABREAST_TILE, _HEADER.ABREAST, _HEADER.K_TILE_STEPS
_MOST_IMAGES = 64  # more would put a row's next use too far off for a small L2
_SKIPPING_TIME = 0.72  # of a K tile that leaves a filter row out, beside one that does not
_ROWS_PAST_THE_END = 10 * _ABREAST  # that a loader may locate, as it runs ahead


def _suits(problem: Problem, gpu: DeviceProperties) -> bool:
    geometry, (z, y, x) = problem.geometry, three_axes(problem)
    has_card = taps_share_loads(gpu, problem.dtype)
    is_plain = problem.conv_pass == "weight_grad" and problem.partial_order == "channels_last" and not problem.is_empty
    has_channels = all(n >= _TILE and not n % 8 for n in (geometry.group_in_channels, geometry.group_out_channels))
    keeps_size = all(axis.stride == 1 and axis.input == axis.output for axis in (z, y, x))
    is_centred = all(axis.kernel == 3 and axis.before == axis.dilation for axis in (y, x))
    has_runs = x.input >= _STEPS * x.dilation
    # Indices reach into the padding, and up to two sets of images past the last.
    rows = (3 * geometry.batch * z.input + z.span) * y.input + y.dilation + _ROWS_PAST_THE_END
    fits = max(rows * x.input, 2 * geometry.in_channels, 2 * geometry.out_channels) <= MAX_COUNT
    return has_card and is_plain and has_channels and keeps_size and is_centred and has_runs and fits


def _k_tiles(problem: Problem) -> int:
    z, y, x = three_axes(problem)
    return ceil_div(ceil_div(problem.geometry.batch * z.input * y.input, _ABREAST) * x.input, _STEPS)


def _images(problem: Problem) -> int:
    """Those whose same row is walked before the next. With more, fewer K tiles straddle two rows."""
    return math.gcd(problem.geometry.batch, _MOST_IMAGES)


def _first_k_tiles(problem: Problem, splits: int) -> tuple[int, ...]:
    """Of splits that take equally long, and the end."""
    (_, y, x), images, k_tiles = three_axes(problem), _images(problem), _k_tiles(problem)
    strips = np.arange(ceil_div(k_tiles * _STEPS, x.input))  # of sixteen rows
    ys = (strips[:, None] * _ABREAST + (0, _ABREAST - 1)) // images % y.input
    skips = ((ys < y.dilation).all(1) | (ys >= y.input - y.dilation).all(1)) & (images >= _HEADER.IMAGES_TO_SKIP_ROWS)
    times = np.append(0, np.where(skips, _SKIPPING_TIME, 1).cumsum())
    firsts = np.interp(np.linspace(0, times[-1], splits + 1), times, np.linspace(0, k_tiles, len(times)))
    return tuple(firsts.round().astype(int).tolist())


def _cost(problem: Problem, gpu: DeviceProperties, tiles: int, splits: int) -> Cost:
    """By the weights of the interleaved loop, so that the two compare alike on every card."""
    cost, (_, y, x), area = CostModel("interleaved", gpu), three_axes(problem), 9 * _TILE**2
    down, across = (1 - 2 / 3 * min(axis.dilation / axis.input, 1) for axis in (y, x))
    skips_rows = _images(problem) >= _HEADER.IMAGES_TO_SKIP_ROWS
    issuing = cost(mma=_STEPS * area * across * (down if skips_rows else 1), abreast_k_tile=1)
    loaded_bytes = _HEADER.AbreastWgrad(problem.dtype).STAGE_BYTES * gpu.sm_count
    k_tile = longest(issuing, cost(l2_streaming=cost.streaming(loaded_bytes)))
    ends = cost(abreast_tile=1, stored_byte=area * (4 if splits > 1 else problem.dtype.itemsize))
    busy = ceil_div(tiles * splits, gpu.sm_count) * (ceil_div(_k_tiles(problem), splits) * k_tile + ends)
    return cost(launch=1) + longest(busy, cost(memory=cost.streaming(problem.moved_bytes)))


def _walk(problem: Problem) -> Fields:
    """An `AbreastWalk`."""
    (z, y, x), images = three_axes(problem), _images(problem)
    short_run, long_runs = divmod(x.input, x.dilation)
    walk = Fields(width=x.input, height=y.input, image_rows=z.input * y.input, dilation=x.dilation)
    walk.update(long_run=short_run + 1, short_run=short_run, long_runs=long_runs, row_dilation=y.dilation)
    return Fields(walk, images_log2=images.bit_length() - 1, image_sets=problem.geometry.batch // images)


def plans(problem: Problem, gpu: DeviceProperties) -> Iterator[Plan]:
    if not _suits(problem, gpu):
        return
    geometry, (z, y, _), itemsize = problem.geometry, three_axes(problem), problem.dtype.itemsize
    ins, outs = geometry.group_in_channels, geometry.group_out_channels
    grid = Fields(n_tiles=ceil_div(ins, _TILE), m_tiles=ceil_div(outs, _TILE), batches=geometry.groups * z.kernel)
    tiles, k_tiles, nbytes = math.prod(grid.values()), _k_tiles(problem), partial_bytes(problem)
    counts = [problem.splits] if problem.splits else wave_splits(tiles, gpu.sm_count, k_tiles, nbytes)
    costs = {count: _cost(problem, gpu, tiles, count) for count in counts if count <= _HEADER.MAX_ABREAST_SPLITS}
    if not costs:
        return
    splits = quickest_split(problem, gpu, costs)
    whole = is_whole(problem, splits)

    params = Fields(input=INPUT, output_grad=OUTPUT, weight_grad=WEIGHT, partial_size=problem.size_of(WEIGHT))
    params.update(workspace=Pointer(None) if whole else WORKSPACE, in_channels=ins, out_channels=outs, grid=grid)
    params.update(in_pitch=geometry.in_channels * itemsize, out_pitch=geometry.out_channels * itemsize)
    params.update(planes=z.kernel, plane_rows=z.dilation * y.input, front_rows=z.before * y.input)
    params.update(walk=_walk(problem), first_k_tiles=_first_k_tiles(problem, splits))
    operation = _HEADER.AbreastWgrad(problem.dtype)
    kernel = Kernel("conv_weight_grad_abreast", operation, waits_itself=True)
    launch = Launch(kernel, (tiles * splits,), operation.THREADS, params, operation.STAGES * operation.STAGE_BYTES)
    plan = Plan("mma:abreast", (launch,), costs[splits])
    yield plan if whole else with_split_k(problem, gpu, plan, splits)
