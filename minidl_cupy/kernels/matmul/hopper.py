"""Plans for hopper.cuh: the `wgmma` kernels."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from minidl.core.dtypes import float32
from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import WARP, Fields, Kernel, Launch, TensorMap, ceil_div, round_up
from minidl_cupy.kernels.kit.wgmma import wgmma_cycles
from minidl_cupy.kernels.matmul.block_mma import MAX_PITCH_BYTES
from minidl_cupy.kernels.matmul.boxes import boxed_operand, unaligned_operand
from minidl_cupy.kernels.matmul.problem import MatmulProblem, Matrix, vector_length
from minidl_cupy.kernels.matmul.work import ROW_BYTES, Candidate, k_tile_count, partial_counts, work_params
from minidl_cupy.tuning.cost import Cost, CostModel, longest
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import WORKSPACE, Epilogue

_HEADER = header("kernels/matmul/hopper.cuh")
_SHORT_K_TILES = 24  # about 5 us, against the 1 us that an early start saves
_KEPT_K_TILES = 5  # so many stages of any realigned tile fit


class Tile(NamedTuple):
    warpgroup_m: int
    n: int
    consumers: int = 2
    ping_pong: bool = False

    @property
    def m(self) -> int:
        return self.warpgroup_m * (1 if self.ping_pong else self.consumers)


TILES = (
    *(Tile(64, n) for n in (64, 96, 128, 160, 192, 256)),
    *(Tile(128, n) for n in (96, 128, 160, 192)),
    *(Tile(64, n, consumers=3) for n in (96, 128, 160, 192)),
    *(Tile(128, n, ping_pong=True) for n in (64, 96, 128, 160, 192)),
    *(Tile(64, n, ping_pong=True) for n in (64, 128, 256)),
    *(Tile(64, n, consumers=1) for n in (32, 64, 128)),
)


class Schedule(NamedTuple):
    tile: Tile
    multicast: str = ""  # the operand that a pair of blocks shares: "a" or "b"
    cluster_splits: int = 1
    partials: int = 1
    buffers: int = 0  # for each warp's TMA stores
    exchanged: bool = False  # whether a 16-bit kernel computes the result's transpose
    realigns: bool = False  # whether A's rows are not aligned

    @property
    def cluster(self) -> int:
        return 2 if self.multicast else self.cluster_splits

    @property
    def cluster_tile(self) -> tuple[int, int]:
        return self.tile.m * (1 + (self.multicast == "b")), self.tile.n * (1 + (self.multicast == "a"))

    @property
    def name(self) -> str:
        tile = self.tile
        parts = [
            "exchanged" * self.exchanged,
            "realigned" * self.realigns,
            "pingpong" * tile.ping_pong,
            "lone" * (tile.consumers == 1),
            self.multicast and f"share{self.multicast}",
        ]
        parts += [
            f"cluster{self.cluster_splits}" * (self.cluster_splits > 1),
            f"tma{self.buffers}" * (self.buffers > 0),
        ]
        return "-".join([f"wgmma:{tile.m}x{tile.n}", *filter(None, parts)])


def _is_exchanged(problem: MatmulProblem, asked: bool = False) -> bool:
    """Only A can be a transposed TF32 operand at little cost."""
    return asked or (problem.dtype is float32 and problem.b.transposed)


def _as_multiplied(problem: MatmulProblem, asked: bool = False) -> MatmulProblem:
    exchanged = _is_exchanged(problem, asked)
    return problem._replace(m=problem.n, n=problem.m, a=problem.b, b=problem.a) if exchanged else problem


def _work_tiles(problem: MatmulProblem, schedule: Schedule) -> int:
    m, n = schedule.cluster_tile
    return problem.matrices * ceil_div(problem.m, m) * ceil_div(problem.n, n) * schedule.partials


def _block_k_tiles(problem: MatmulProblem, schedule: Schedule) -> int:
    return ceil_div(k_tile_count(problem), schedule.partials * schedule.cluster_splits)


def _blocks_on_an_sm(problem: MatmulProblem, gpu: DeviceProperties, schedule: Schedule) -> int:
    """Blocks that start beside the last kernel's are not spread evenly: two may share an SM while another is idle.

    So a few long ones take all the shared memory.
    """
    are_few = _work_tiles(problem, schedule) * schedule.cluster <= gpu.sm_count
    return 1 if schedule.tile.consumers > 1 or (are_few and _block_k_tiles(problem, schedule) > _SHORT_K_TILES) else 2


def _keeps_b(problem: MatmulProblem, schedule: Schedule) -> bool:
    """L2 bounds a realigned product, so a small B that all tiles share is loaded once."""
    is_shared = problem.n <= schedule.tile.n and problem.matrices == schedule.partials == 1
    return schedule.realigns and is_shared and k_tile_count(problem) <= _KEPT_K_TILES


def _rows(cost: CostModel, problem: MatmulProblem, matrix: Matrix, extent: int) -> Cost:
    """The rows of an operand's K tile. They count for more where they straddle sectors or lines."""
    itemsize = problem.dtype.itemsize
    rows = round_up(extent, ROW_BYTES // itemsize) if matrix.transposed else extent
    alignment = math.gcd(matrix.pitch, extent * matrix.transposed, *matrix.batch_strides) * itemsize
    return cost(row=rows, straddled_line=rows * (alignment % 128 > 0), straddled_sector=rows * (alignment % 32 > 0))


def _cost(problem: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue, schedule: Schedule) -> Cost:
    """A K tile takes the longest of its MMAs, its loads and its latency. Power, L2 and memory bound the whole."""
    cost, tile, itemsize = CostModel("matmul_hopper", gpu), schedule.tile, problem.dtype.itemsize
    area, k_tiles = tile.m * tile.n, _block_k_tiles(problem, schedule)
    block_tiles = _work_tiles(problem, schedule) * schedule.cluster
    is_lone = _blocks_on_an_sm(problem, gpu, schedule) > 1
    mmas = cost(mma=tile.m / 16 * wgmma_cycles(tile.n))
    if itemsize == 4 and problem.a.transposed:
        mmas += cost(register_row=tile.m, transposed_row=tile.n * problem.b.transposed)
    a_rows, b_rows = _rows(cost, problem, problem.a, tile.m), _rows(cost, problem, problem.b, tile.n)
    a_rows = cost(realigned_row=tile.m, realigned_k_tile=1) if schedule.realigns else a_rows
    b_rows = b_rows / ceil_div(block_tiles, gpu.sm_count) if _keeps_b(problem, schedule) else b_rows
    stages = min(gpu.shared_bytes / (1 + is_lone) / ROW_BYTES / (tile.m + tile.n) - 1.5, _HEADER.MAX_STAGES - 1)
    k_tile = longest(mmas, cost(loaded_row=a_rows + b_rows), cost(k_tile=1), cost(load_latency=1 / stages))
    main_loop = k_tile * k_tiles + cost(tile=1)
    stored_bytes = area * (itemsize if schedule.partials == 1 else 4) / schedule.cluster_splits
    short_stores = 16 // itemsize // vector_length(problem.dtype, problem.n) - 1
    ending = cost(tma_byte=stored_bytes) if schedule.buffers else cost(stored_byte=stored_bytes)
    if schedule.partials == 1:
        ending += cost(operation=area * epilogue.operations, statistic=area * epilogue.gathers_statistics)
    ending += cost(short_store=area * short_stores, cluster_accumulator=area * (schedule.cluster_splits > 1))
    each_round = main_loop + ending
    if tile.ping_pong:
        each_round = longest(main_loop, cost(overlapped=each_round), sharpness=4)
    elif is_lone:
        each_round = cost(beside_another=main_loop, lone_ending=ending)
    busy = (ceil_div(block_tiles, gpu.sm_count) - 1) * each_round + main_loop + ending
    busy += cost(doubled_up=main_loop * (is_lone * min(1, block_tiles / gpu.sm_count)))

    fetched_a, fetched_b = a_rows / (1 + (schedule.multicast == "a")), b_rows / (1 + (schedule.multicast == "b"))
    fetched, larger = fetched_a + fetched_b, fetched_a if problem.m >= problem.n else fetched_b
    all_k_tiles = block_tiles * k_tiles / gpu.sm_count
    # The tiles of a tall result all read the same few lines of B, and one line serves one request at a time.
    readers = max(map(ceil_div, (problem.m, problem.n), schedule.cluster_tile))
    crowded = cost(crowded_line=readers * max(1, ROW_BYTES / (problem.k * itemsize)))
    power = cost(power=area * all_k_tiles, power_row=fetched * all_k_tiles)
    is_ragged = problem.n * itemsize % 32 > 0 and problem.n > tile.n  # two tiles then write parts of one sector
    memory = cost(memory=cost.streaming(problem.moved_bytes), memory_row=fetched * all_k_tiles)
    memory += cost(larger_operand_row=larger * all_k_tiles)  # two SMs that miss the same line are slower than one
    memory += cost(ragged_store=cost.streaming(problem.size * itemsize * is_ragged))
    few_sms = cost(streamed_byte=problem.moved_bytes / min(block_tiles, gpu.sm_count))
    whole = longest(busy, cost(l2_row=fetched * all_k_tiles), crowded, power, memory, few_sms)
    return cost(launch=1, full_block=not is_lone, cluster_block=schedule.cluster - 1) + whole


def plan(given: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue, schedule: Schedule, cost: Cost) -> Plan:
    tile, multicast, cluster_splits, partials, buffers, exchanged, realigns = schedule
    problem = _as_multiplied(given, exchanged)
    stored, result = (float32, WORKSPACE) if partials > 1 else (given.dtype, given.result)
    if partials > 1:
        epilogue = given._replace(dtype=stored, result=result).plain_epilogue
    types = (given.dtype, stored, problem.a.transposed, problem.b.transposed, _is_exchanged(given, exchanged))
    vector = vector_length(stored, given.n)
    operation = _HEADER.Hopper(*types, realigns, *tile, bool(multicast), cluster_splits, buffers, vector, epilogue.type)
    slots = 0
    if buffers:
        sizes, row_bytes = (given.n, given.m, given.matrices * partials), given.n * stored.itemsize
        box, swizzle = (operation.PANEL_COLUMNS, _HEADER.MMA_M, 1), operation.PANEL_COLUMNS * stored.itemsize
        panels = Fields(
            result=TensorMap(result, stored, sizes, (row_bytes, row_bytes * given.m), box, (1,) * 3, swizzle)
        )
    else:
        slots = ceil_div(given.m, operation.Panels.SPAN) * operation.Panels.SPAN_SLOTS
        panels = Fields(rows=given.m, columns=given.n, matrix_slots=slots)

    work_tiles, (cluster_m, cluster_n) = _work_tiles(problem, schedule), schedule.cluster_tile
    together = _blocks_on_an_sm(problem, gpu, schedule)
    clusters = min(work_tiles, gpu.sm_count * together // schedule.cluster) if cluster_splits == 1 else work_tiles
    offset, room = operation.SharedStorage.size, gpu.room_of(together)
    most_stages = operation.THREADS // WARP if operation.PREPARERS else _HEADER.MAX_STAGES  # a warp starts each barrier
    stages = min((room - offset) // operation.STAGE_BYTES, most_stages)

    def boxed(name: str, matrix: Matrix, size: int, extent: int) -> Fields:
        return boxed_operand(problem, matrix, size, extent, 1 + (multicast == name), bool(multicast))

    params = Fields(
        a=unaligned_operand(problem) if realigns else boxed("a", problem.a, problem.m, tile.m),
        b=boxed("b", problem.b, problem.n, tile.n),
        work=work_params(problem, gpu, cluster_m, cluster_n, partials * cluster_splits),
        scheduler=Fields(work_tiles=work_tiles, blocks=clusters),
        stages=Fields(offset=offset, stage_bytes=operation.STAGE_BYTES, stages=stages),
    )
    params.update(partner_m=cluster_m - tile.m, partner_n=cluster_n - tile.n)
    params.update(panels=panels, columns=given.n, epilogue=epilogue.params, keeps_b=_keeps_b(problem, schedule))
    shared_bytes = offset + max(stages * operation.STAGE_BYTES, 4 * tile.m * tile.n * (cluster_splits > 1))
    kernel = Kernel("matmul_wgmma", operation, waits_itself=True, cluster=schedule.cluster)
    launch = Launch(kernel, (clusters * schedule.cluster,), operation.THREADS, params, shared_bytes)
    return Plan(schedule.name, (launch,), cost, statistics_slots=given.matrices * slots)


def _fits(problem: MatmulProblem, is_plain: bool, tile: Tile) -> bool:
    """Whether the tile has the registers that it needs, and is not needlessly large."""
    accumulators, is_tf32 = tile.warpgroup_m * tile.n // 128, problem.dtype is float32
    most_exchanged = 128 if problem.b.transposed else 160
    if is_tf32 and problem.a.transposed and (tile.warpgroup_m != 128 or accumulators > most_exchanged):
        return False
    if is_tf32 and not is_plain and accumulators > (64 if tile.consumers == 3 else 128):
        return False
    least_m = 256 if is_tf32 and problem.a.transposed else 64
    return tile.m <= max(2 * problem.m - 1, least_m) and tile.n <= max(2 * problem.n - 1, 64)


def _schedules(given: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Schedule]:
    problem = _as_multiplied(given)
    is_plain = not epilogue.is_fused
    may_exchange = given.dtype.itemsize == 2 and given.b.transposed and not given.a.transposed
    for tile in TILES:
        buffers = 128 // tile.warpgroup_m if given.n * given.dtype.itemsize % 16 == 0 else 0
        # A transposed operand loads well only in whole squares, so the other one takes the side that is not of those.
        turned = _as_multiplied(given, True)
        if may_exchange and tile.warpgroup_m == 64 and tile.n > 64 and tile.n % 64 and _fits(turned, is_plain, tile):
            for multicast in ("", *["a"] * (turned.n > tile.n)):
                yield Schedule(tile, multicast, buffers=buffers * is_plain, exchanged=True)
        if not _fits(problem, is_plain, tile):
            continue
        pairs = [name for name, fits in (("a", problem.n > tile.n), ("b", problem.m > tile.m)) if fits]
        for multicast in ("", *(pairs if tile.consumers > 1 and not _is_exchanged(given) else ())):
            whole = Schedule(tile, multicast)
            for partials in partial_counts(
                problem, epilogue, _work_tiles(problem, whole), gpu.sm_count // whole.cluster
            ):
                if partials == 1 or not tile.ping_pong or _is_exchanged(given):
                    yield whole._replace(partials=partials, buffers=buffers * (is_plain or partials > 1))
        for splits in () if tile.ping_pong else (2, 4, 8):
            usable = gpu.sm_count if splits == 2 else gpu.sm_count * 7 // 8  # a cluster lies within one uneven GPC
            fits = splits <= 4 * tile.consumers and tile.m * tile.n <= 192 * 192  # larger ones spill
            if fits and 2 * splits <= k_tile_count(problem) and _work_tiles(problem, Schedule(tile)) * splits <= usable:
                yield Schedule(tile, cluster_splits=splits, buffers=buffers * is_plain)


def _can_realign(schedule: Schedule) -> bool:
    """Larger tiles would leave too few stages, or too few registers for the producers."""
    tile = schedule.tile
    is_small = max(tile.m, tile.n) <= 128 and tile.warpgroup_m * tile.n <= 64 * 128
    return is_small and tile.consumers == 2 and schedule.cluster == 1 and not schedule.exchanged


def schedules(problem: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Schedule]:
    a, b, dtype = problem.a, problem.b, problem.dtype
    if not (gpu.has.wgmma and problem.allows_tensor_cores and problem.k and b.suits_tma(dtype)):
        return
    if a.suits_tma(dtype) and not (dtype is float32 and a.transposed and not b.transposed):
        yield from _schedules(problem, gpu, epilogue)
    elif dtype.itemsize == 2 and abs(a.pitch) * dtype.itemsize <= MAX_PITCH_BYTES:
        yield from (each._replace(realigns=True) for each in _schedules(problem, gpu, epilogue) if _can_realign(each))


def candidates(problem: MatmulProblem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Candidate]:
    for schedule in schedules(problem, gpu, epilogue):
        cost = _cost(_as_multiplied(problem, schedule.exchanged), gpu, epilogue, schedule)
        yield Candidate(cost, schedule.partials, partial(plan, problem, gpu, epilogue, schedule, cost))
