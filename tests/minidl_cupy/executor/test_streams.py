"""Programs that are right in PyTorch, with one stream far behind the other: on the card, and on a lazy emulator."""

import gc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import minidl
from minidl.core import dtypes
from minidl.core.primitives import Pointwise, Reduce
from minidl.core.registry import use_backend
from minidl.testing.checks import ProgramBuilder
from minidl_cupy.executor import stream_order

SIZE = 1000
SPIN = 'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 60000000;); }'  # 30 ms


def stall():
    """Holds up the card's current stream."""
    import cupy

    cupy.RawKernel(SPIN, "spin")((1,), (1,), ())


class Streams:
    """Work on `slow` starts late. Neither stream is ordered with the default one."""

    def __init__(self, backend, on, slow, fast, stall):
        self.backend, self.device, self._on, self._stall = backend, backend.engine.device, on, stall
        self.slow_stream, self.fast_stream = slow, fast

    @contextmanager
    def slow(self):
        with self._on(self.slow_stream):
            self._stall()
            yield

    def fast(self):
        return self._on(self.fast_stream)

    def rounds(self):
        """In the first, compiling may outlast the delay."""
        for number in range(2):
            yield number
            self.backend.synchronize()


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.gpu)])
def streams(request):
    if request.param == "emulated":
        backend = request.getfixturevalue("lazy_backend")
        device = backend.engine.device
        yield Streams(backend, device.on, device.new_stream(), device.new_stream(), lambda: None)
        return
    import cupy

    from minidl_cupy.device.streams import on_stream

    with use_backend("cupy") as backend:
        yield Streams(backend, on_stream, *[cupy.cuda.Stream(non_blocking=True) for _ in range(2)], stall)


def test_a_clone_keeps_its_values_when_another_stream_then_writes_the_source(streams):
    for _ in streams.rounds():
        with streams.fast():
            source = minidl.ones(SIZE) * 2
        streams.backend.synchronize()
        with streams.slow():
            copy = source.clone()
        streams.backend.synchronize()
        with streams.slow():
            before = copy + 1
        with streams.fast():
            source[1:].fill_(7)
            assert source[1].item() == 7
        with streams.slow():
            assert before.tolist() == [3] * SIZE and copy.tolist() == [2] * SIZE


def test_a_clone_is_ready_although_a_slower_stream_had_to_move_it(streams):
    for _ in streams.rounds():
        source = minidl.ones(SIZE) * 3
        copy = source.clone()
        streams.backend.synchronize()
        with streams.slow():
            source[1:].fill_(0)
        with streams.fast():
            assert (copy + 1).tolist() == [4] * SIZE


def test_memory_is_not_reused_while_another_stream_reads_it(streams):
    for _ in streams.rounds():
        with streams.fast():
            batch = minidl.tensor(np.ones(SIZE, np.float32))
        streams.backend.synchronize()
        with streams.slow():
            total = batch.sum()
        del batch
        with streams.fast():
            later = [minidl.tensor(np.zeros(SIZE, np.float32)) for _ in range(4)]
            assert not later[-1].any()
        with streams.slow():
            assert total.item() == SIZE
    minidl.ones(1) + 1
    assert not streams.backend.engine.memory.retired


def test_record_stream_keeps_memory_for_work_that_minidl_does_not_see(streams):
    backend, array = streams.backend, np.ones(SIZE, np.float32)
    with streams.fast():
        buffer = backend.from_host(array)
        address = buffer.address
        backend.engine.order.record_stream(buffer, streams.slow_stream)
        backend.synchronize()
        with streams.slow():
            streams.device.wait_for(streams.device.mark())  # anything that is still to be done
        del buffer
        others = [backend.from_host(array) for _ in range(3)]
        assert address not in [other.address for other in others]
        backend.synchronize()
        others.append(backend.from_host(array))
        assert not backend.engine.memory.retired


def test_two_streams_draw_what_one_would(streams):
    minidl.manual_seed(0)
    expected = [minidl.rand(SIZE).tolist() for _ in range(2)]
    for _ in streams.rounds():
        minidl.manual_seed(0)
        streams.backend.synchronize()
        with streams.slow():
            first = minidl.rand(SIZE)
        with streams.fast():
            second = minidl.rand(SIZE).tolist()
        with streams.slow():
            assert [first.tolist(), second] == expected


def test_a_weights_16_bit_copy_is_ready_on_a_stream_that_did_not_make_it(streams):
    for number in streams.rounds():
        layer, x = minidl.nn.Linear(8, 8, bias=False), minidl.ones(8, 8)
        minidl.nn.init.constant_(layer.weight, number + 1)
        streams.backend.synchronize()
        with minidl.autocast("cuda", minidl.bfloat16):
            with streams.slow():
                layer(x)
            with streams.fast():
                assert layer(x).float().tolist() == [[8 * (number + 1)] * 8] * 8


@pytest.mark.parametrize("count", [1, 2], ids=["one step", "two steps"])
def test_steps_on_two_streams_share_no_memory_at_the_same_time(streams, count):
    backend, arrays = streams.backend, [np.full((4, SIZE), number, np.float32) for number in (1, 2)]
    node = ProgramBuilder(arrays[0])
    total = node(Reduce("sum", (0, 1), dtypes.float32), *node.inputs)
    program = node.build(node(Pointwise("add", dtypes.float32), *node.inputs, total), replayed=True)
    steps, inputs = [backend.compile(program) for _ in range(count)], list(map(backend.from_host, arrays))
    backend.synchronize()
    for _ in streams.rounds():
        with streams.slow():
            (first,) = steps[0](inputs[0])
            first_done, arena = streams.device.mark(), steps[0].arena
        with streams.fast():
            second = backend.to_host(*steps[-1](inputs[1]))
        assert steps[-1].arena is not arena and (count == 2 or first_done.done)  # one step has one set of static inputs
        for found, array in zip((backend.to_host(first), second), arrays, strict=True):
            np.testing.assert_array_equal(found, array + array.sum())


def test_streams_that_only_read_the_same_tensor_do_not_wait_for_each_other(lazy_backend):
    device, weight = lazy_backend.engine.device, minidl.ones(SIZE) * 2
    with device.on(device.new_stream()):
        behind, place = weight + 1, device.mark()
    with device.on(device.new_stream()):
        assert (weight * 2).tolist() == [4] * SIZE and not place.done
    assert behind.tolist() == [3] * SIZE


def test_tracking_ends_once_one_stream_does_all_the_work(lazy_backend, monkeypatch):
    monkeypatch.setattr(stream_order, "CALLS_TO_BE_SOLE", 4)
    device, x = lazy_backend.engine.device, minidl.ones(SIZE)
    with device.on(side := device.new_stream()):
        other = x + 1
    for _ in range(8):
        x = x + 1
    assert other.tolist() == [2] * SIZE  # it went on, as long as the other stream had work
    x = x + 1
    with monkeypatch.context() as patch:
        patch.setattr(device, "mark", None)
        x = x + 1
    with device.on(side):
        assert x.tolist() == [11] * SIZE


@pytest.mark.parametrize("recorded", [False, True])
def test_collecting_a_cycle_destroys_no_event_or_stream_that_its_memory_waits_for(lazy_backend, recorded):
    """The collector finalizes whatever only a cycle holds, and CuPy's events and streams then give up their handles."""
    engine, side = lazy_backend.engine, lazy_backend.engine.device.new_stream()
    with engine.device.on(side):
        block = lazy_backend.from_host(np.ones(SIZE, np.float32))
    if recorded:
        engine.order.record_stream(block, engine.device.new_stream())
    else:
        engine.order.leave(engine.device.stream_key(), [block])
    with engine.device.on(side):
        minidl.ones(1) + 1  # so that the block alone holds its first event
    needed = [*map(weakref.ref, (block.history.write.event, *block.history.recorded_streams))]
    cycle = [block]
    cycle.append(cycle)
    del block, cycle
    gc.collect()
    assert engine.memory.retired and all(held() for held in needed)
    engine.memory.release_retired(wait=True)
    gc.collect()
    assert not engine.memory.retired and not needed[0]()


def test_a_full_card_waits_for_memory_that_another_stream_still_reads(lazy_backend, monkeypatch):
    device, x = lazy_backend.engine.device, minidl.ones(SIZE) + 1
    with device.on(device.new_stream()):
        total = x.sum()
    del x
    allocate = device.allocate

    def only_reused(nbytes):
        if lazy_backend.engine.memory.retired:
            raise MemoryError
        return allocate(nbytes)

    monkeypatch.setattr(device, "allocate", only_reused)
    assert minidl.tensor(np.zeros(SIZE, np.float32)).sum().item() == 0 and total.item() == 2 * SIZE


@pytest.mark.gpu
def test_streams_and_events_have_pytorchs_methods():
    cuda = minidl.cuda
    main, side = cuda.current_stream(), cuda.Stream(priority=-1)
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    assert main == cuda.default_stream() != side and start.query()
    stall()
    with cuda.stream(side):
        assert cuda.current_stream() == side
        start.record()
        stall()
        end.record()
    other = cuda.Stream()
    other.wait_stream(side)
    assert cuda.current_stream() == main and not other.query() and not end.query()
    other.record_event().synchronize()
    assert side.query() and start.elapsed_time(end) > 10
    with pytest.raises(TypeError, match="must be a CUDA stream"):
        cuda.stream(3)


@pytest.mark.gpu
def test_a_stream_chosen_by_use_stays_current_through_recording_tuning_and_blocks():
    import cupy

    from minidl_cupy.kernels.conv.arguments import make_problem
    from minidl_cupy.kernels.conv.dispatch import candidate_plans
    from minidl_cupy.tuning.measure import measure_plans

    chosen = cupy.cuda.Stream(non_blocking=True)
    problem = make_problem("conv", "forward", (8, 16, 16, 32), (32, 3, 3, 32), "float16")
    with use_backend("cupy") as backend:
        device = backend.engine.device
        chosen.use()
        try:
            assert minidl.compile(lambda x: x + x.sum())(minidl.ones(4)).tolist() == [5] * 4
            assert cupy.cuda.get_current_stream() is chosen
            measure_plans(candidate_plans(problem, device.properties)[:1], problem.sizes, problem.dtype, device)
            assert cupy.cuda.get_current_stream() is chosen
            for other in (minidl.cuda.Stream(), cupy.cuda.Stream()):
                with minidl.cuda.stream(other):
                    assert cupy.cuda.get_current_stream() != chosen
                assert cupy.cuda.get_current_stream() is chosen
        finally:
            cupy.cuda.Stream.null.use()
