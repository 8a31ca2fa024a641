"""The general implicit GEMM, which serves every problem: `mma` on tensor cores from sm_80 on, and `fma` anywhere."""

from collections.abc import Iterator
from typing import NamedTuple

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Kernel, Launch, Pointer, ceil_div, divisor, include, instantiate, round_up
from minidl_cupy.kernels.conv.fold import folded
from minidl_cupy.kernels.conv.split_k import order_type, split_count, with_split_sum
from minidl_cupy.kernels.conv.walk import Walk, walk_of
from minidl_cupy.tuning.plan import CYCLES_PER_US, LAUNCH_US, Plan, longest, memory_us
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, WORKSPACE, Epilogue, Problem

_STEP_BYTES = 128
_STAGES = 3
_GATHER_TILES = ((128, 128), (128, 64), (64, 64), (128, 32), (128, 16))
_WEIGHT_GRAD_TILES = ((128, 128), (64, 128), (64, 64), (32, 128))

# The estimate's terms, fitted to measurements. A block alone on its SM cannot hide its own latency.
_PRODUCT_CYCLES, _LINE_CYCLES, _GRADIENT_LINE_CYCLES, _SHORT_VECTOR_CYCLES = 0.01, 2.9, 3.6, 1.5
_WAITING_ROW_CYCLES, _CELL_CYCLES, _SHORT_STORE_CYCLES, _LONE_BLOCK_OVERHEAD = 12, 0.18, 0.047, 1.11


class Cores(NamedTuple):
    """What multiplies the tiles: `TensorCores` or `PlainCores`."""

    algorithm: str
    header: str
    type: str
    rows: int
    columns: int
    threads: int
    direct: bool  # whether loads go straight to shared memory

    @property
    def shared_bytes(self) -> int:
        return _STAGES * (self.rows + self.columns) * _STEP_BYTES


def vector_length(problem: Problem, channels: int) -> int:
    """The alignment class: how many elements one load takes, in 16 or 4 bytes, or else one."""
    itemsize = problem.dtype.itemsize
    return next((size // itemsize for size in (16, 4) if size >= itemsize and channels * itemsize % size == 0), 1)


def _cores(problem: Problem, gpu: DeviceProperties, walk: Walk) -> Iterator[Cores]:
    dtype, direct = problem.dtype, gpu.architecture >= 80
    yield Cores("fma:64x64", "fma", instantiate("PlainCores", dtype, direct), 64, 64, 256, direct)
    if not (direct and problem.allows_tensor_cores):
        return

    def tensor_cores(rows: int, columns: int, direct: bool = True) -> Cores:
        name = f"mma:{rows}x{columns}" + ("" if direct else "-registers")
        return Cores(
            name, "mma_sync", instantiate("TensorCores", dtype, rows, columns, direct), rows, columns, 128, direct
        )

    aligned = all(channels * dtype.itemsize % 16 == 0 for channels in (walk.source_channels, walk.result_channels))
    # Larger tiles leave no registers for a third axis or short vectors, nor then for 2-byte loads.
    most_lines = 256 if aligned and len(walk.axes) == 2 else 160 if walk.source_channels * dtype.itemsize % 4 else 192
    for rows, columns in _WEIGHT_GRAD_TILES if problem.conv_pass == "weight_grad" else _GATHER_TILES:
        if rows + columns <= most_lines:
            yield tensor_cores(rows, columns)
    if problem.conv_pass == "input_grad" and aligned:  # never the fastest: it is the yardstick for the direct load
        yield tensor_cores(128, 64, direct=False)


def _estimate_us(problem: Problem, gpu: DeviceProperties, cores: Cores, walk: Walk, blocks: int, terms: int) -> float:
    """`terms` is the longest sum of any block. A step costs its products, and the addresses of its loads."""
    itemsize, area = problem.dtype.itemsize, cores.rows * cores.columns
    source, result = (
        16 // itemsize // vector_length(problem, count) for count in (walk.source_channels, walk.result_channels)
    )
    vectors = {"forward": (source, source), "input_grad": (source, result), "weight_grad": (result, source)}
    line = (_LINE_CYCLES if problem.conv_pass == "forward" else _GRADIENT_LINE_CYCLES) * (1 if cores.direct else 2)
    sides = zip((cores.rows, cores.columns), vectors[problem.conv_pass], strict=True)
    loads = sum(lines * (line + _SHORT_VECTOR_CYCLES * (count - 1)) for lines, count in sides)
    products = area * (_PRODUCT_CYCLES * itemsize if cores.header == "mma_sync" else max(2 / itemsize, 0.4))
    ends = area * _CELL_CYCLES
    if problem.conv_pass != "weight_grad":
        loads += _WAITING_ROW_CYCLES * cores.rows * (source == 8)  # a thread waits for what it loads 2 bytes at a time
        ends += area * _SHORT_STORE_CYCLES * (result - 1)
    summing = ceil_div(terms * itemsize, _STEP_BYTES) * (products + loads)
    average = summing * problem.geometry.window.taps / (walk.phase_count * walk.most_taps) + ends
    cycles = longest(ceil_div(blocks, gpu.sm_count) * average, _LONE_BLOCK_OVERHEAD * summing + ends)
    return LAUNCH_US + longest(cycles / CYCLES_PER_US, 1.2 * memory_us(problem.moved_bytes, gpu))


def _gather_plan(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue, cores: Cores, walk: Walk) -> Plan:
    geometry, input_grad = problem.geometry, problem.conv_pass == "input_grad"
    vectors = [vector_length(problem, channels) for channels in (walk.source_channels, walk.result_channels)]
    operation = instantiate("GatherGemm", cores.type, input_grad, len(walk.axes), *vectors, epilogue.type)
    prelude = (
        include(f"kernels/matmul/{cores.header}.cuh", "kernels/conv/implicit_gemm/fprop_dgrad.cuh") + epilogue.prelude
    )
    cells, taps = geometry.batch * walk.cells_per_sample, geometry.window.taps
    channel_tiles = ceil_div(walk.result_channels, cores.columns)
    slots = ceil_div(cells, cores.rows) * walk.phase_count
    blocks = slots * geometry.groups * channel_tiles
    arguments = (
        *problem.operands,
        walk.axes,
        divisor(walk.source_channels),
        *(walk.result_channels, cells, taps, walk.in_bounds),
        *map(divisor, (channel_tiles, geometry.groups, walk.phase_count)),
        epilogue.arguments,
    )
    kernel = Kernel(f"conv_{problem.conv_pass}_gemm", prelude, operation)
    launch = Launch(kernel, (blocks,), cores.threads, arguments, cores.shared_bytes)
    estimate = _estimate_us(problem, gpu, cores, walk, blocks, walk.most_taps * walk.source_channels)
    return Plan(cores.algorithm, (launch,), estimate, statistics_slots=slots)


def _weight_grad_plan(problem: Problem, gpu: DeviceProperties, cores: Cores, walk: Walk) -> Plan:
    geometry, depth = problem.geometry, _STEP_BYTES // problem.dtype.itemsize
    pixels, taps = geometry.batch * walk.cells_per_sample, geometry.window.taps
    column_tiles = ceil_div(taps * walk.source_channels, cores.columns)
    row_tiles = ceil_div(walk.result_channels, cores.rows)
    tiles = column_tiles * row_tiles * geometry.groups
    blocks_per_sm = min(gpu.shared_bytes // cores.shared_bytes, 2)
    # One wave of blocks fills the card; a split of only a few steps would cost more to add than it saves.
    splits = split_count(problem, min(gpu.sm_count * blocks_per_sm // tiles, pixels // (4 * depth)))
    pixels_per_split = round_up(ceil_div(pixels, splits), depth)
    whole = splits == 1 and problem.splits is None

    vectors = [vector_length(problem, channels) for channels in (walk.source_channels, walk.result_channels)]
    operation = instantiate("WeightGradGemm", cores.type, len(walk.axes), *vectors, order_type(problem))
    prelude = include(f"kernels/matmul/{cores.header}.cuh", "kernels/conv/implicit_gemm/wgrad.cuh")
    arguments = (
        *(INPUT, OUTPUT, Pointer(None) if whole else WORKSPACE, WEIGHT),
        walk.axes,
        divisor(walk.source_channels),
        *(walk.result_channels, pixels, pixels_per_split, walk.in_bounds),
        *map(divisor, (column_tiles, row_tiles, geometry.groups)),
        (taps, walk.source_channels),
    )
    kernel = Kernel("conv_weight_grad_gemm", prelude, operation)
    # Asking for more shared memory keeps a third block off an SM while another has only one.
    shared_bytes = max(cores.shared_bytes, gpu.shared_bytes // 3 + 1024)
    launch = Launch(kernel, (tiles * splits,), cores.threads, arguments, shared_bytes)
    plan = Plan(cores.algorithm, (launch,), _estimate_us(problem, gpu, cores, walk, tiles * splits, pixels_per_split))
    return plan if whole else with_split_sum(problem, gpu, plan, splits)


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    problem, epilogue = folded(problem, epilogue)
    walk = walk_of(problem)
    for cores in _cores(problem, gpu, walk):
        if problem.conv_pass == "weight_grad":
            yield _weight_grad_plan(problem, gpu, cores, walk)
        else:
            yield _gather_plan(problem, gpu, epilogue, cores, walk)
