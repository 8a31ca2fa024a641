"""The plain-array functions, as a CuPy user calls them."""

import ctypes
import time

import ml_dtypes
import numpy as np
import pytest

import minidl_cupy
from minidl.core import capsules, dtypes
from minidl.core.switches import switches
from minidl_cupy.kernels.conv import arguments, autotune
from minidl_cupy.tuning.problem import PASSES
from tests.minidl_cupy.kernels.conv.harness import make_operands, make_problem, reference

OPTIONS = {"stride": (2, 1), "padding": ((2, 0), 1), "groups": 2}
X_SHAPE, W_SHAPE = (3, 9, 8, 32), (48, 3, 2, 16)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def call(conv_pass, first, second, **options):
    if conv_pass == "forward":
        return minidl_cupy.conv_forward(first, second, **OPTIONS, **options)
    if conv_pass == "input_grad":
        return minidl_cupy.conv_input_grad(first, second, X_SHAPE, **OPTIONS, **options)
    return minidl_cupy.conv_weight_grad(first, second, W_SHAPE, **OPTIONS, **options)


def case(cupy, conv_pass, dtype=dtypes.float16, seed=0):
    problem = make_problem(conv_pass, X_SHAPE, W_SHAPE, dtype, **OPTIONS)
    operands = make_operands(problem, seed)
    return [cupy.asarray(array) for array in operands.values()], reference(problem, operands).astype(dtype.numpy)


def at_byte_offset(cupy, array, offset):
    raw = cupy.zeros(array.nbytes + offset, np.uint8)
    raw[offset:] = array.ravel().view(np.uint8)
    return cupy.ndarray(array.shape, array.dtype, raw.data + offset)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"groups": 5}, ValueError, r"groups must be a positive divisor of the 48 output channels.*got groups=5"),
        (
            {"groups": 1},
            ValueError,
            r"weight \(48, 3, 2, 16\) with groups=1 needs 16 input channels, got input \(3, 9, 8, 32\)",
        ),
        ({"stride": 0}, ValueError, r"stride must be 1 or more on every axis, got \(0, 0\)"),
        ({"stride": 1.5}, TypeError, r"stride takes integers, got 1.5"),
        ({"stride": (1, 1, 1)}, ValueError, r"one for each of 2 spatial axes, got \(1, 1, 1\)"),
        ({"padding": -1}, ValueError, r"padding must not be negative, got -1"),
        ({"padding": "full"}, ValueError, r"'same' or 'valid', got 'full'"),
        ({"dilation": 9}, ValueError, r"needs a padded input of at least \(19, 10\), got \(11, 10\)"),
        ({"dtype": np.int32}, TypeError, r"takes float64, float32, float16 or bfloat16, got .*int32"),
        ({"splits": 0}, ValueError, r"splits must be None, or from 1 to 65536, got 0"),
        ({"partial_order": "rows"}, ValueError, r"partial_order must be one of .* got 'rows'"),
        ({"input_shape": (9, 8, 32)}, ValueError, r"same number of axes"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    given = {"input_shape": X_SHAPE, "weight_shape": W_SHAPE, "dtype": np.float32, **OPTIONS, **changes}
    with pytest.raises(error, match=message):
        arguments.make_problem("conv_weight_grad", "weight_grad", **given)


@pytest.mark.gpu
@pytest.mark.parametrize("conv_pass", PASSES)
class TestEachPass:
    @pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=repr)
    def test_values_and_out(self, cupy, conv_pass, dtype):
        operands, expected = case(cupy, conv_pass, dtype)
        assert np.array_equal(call(conv_pass, *operands).get(), expected)
        out = cupy.empty(expected.shape, expected.dtype)
        assert call(conv_pass, *operands, out=out) is out and np.array_equal(out.get(), expected)

    def test_every_listed_algorithm_can_be_forced(self, cupy, conv_pass):
        operands, expected = case(cupy, conv_pass)
        names = minidl_cupy.conv_algorithms(conv_pass, X_SHAPE, W_SHAPE, np.float16, **OPTIONS)
        assert f"{names[0]} is chosen" in minidl_cupy.explain_conv(conv_pass, X_SHAPE, W_SHAPE, np.float16, **OPTIONS)
        for name in (*names, "mma"):
            assert np.array_equal(call(conv_pass, *operands, algorithm=name).get(), expected), name

    def test_operands_may_lie_anyhow(self, cupy, conv_pass):
        operands, expected = case(cupy, conv_pass)
        layouts = [
            cupy.asfortranarray,
            lambda array: cupy.ascontiguousarray(array[::-1, ..., ::-1])[::-1, ..., ::-1],
            lambda array: cupy.repeat(array, 2, axis=1)[:, ::2],
            lambda array: at_byte_offset(cupy, array, 2),
            lambda array: at_byte_offset(cupy, array, 1),
        ]
        for layout in layouts:
            assert np.array_equal(call(conv_pass, *map(layout, operands)).get(), expected)
        out = at_byte_offset(cupy, cupy.empty(expected.shape, expected.dtype), 3)
        assert np.array_equal(call(conv_pass, *operands, out=out).get(), expected)
        repeated = cupy.broadcast_to(operands[0][:1], operands[0].shape)
        assert cupy.array_equal(call(conv_pass, repeated, operands[1]), call(conv_pass, repeated.copy(), operands[1]))

    def test_a_captured_call_replays_on_new_data(self, cupy, conv_pass):
        (operands, _), (later, expected) = case(cupy, conv_pass), case(cupy, conv_pass, seed=1)
        operands[0] = cupy.asfortranarray(operands[0])
        options = {"splits": 3} if conv_pass == "weight_grad" else {}
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            result = call(conv_pass, *operands, **options)
            graph = stream.end_capture()
            bystanders = [cupy.full(1 << bits, 7, np.uint8) for bits in range(9, 20)]
            for operand, values in zip(operands, later, strict=True):
                operand[...] = values
            graph.launch()
            assert np.array_equal(result.get(), expected)
            assert all(bool((array == 7).all()) for array in bystanders)

    def test_graphs_that_were_captured_on_one_stream_replay_side_by_side(self, cupy, conv_pass):
        from minidl_cupy.device import captured

        cases, options = [case(cupy, conv_pass, seed=seed) for seed in range(2)], {}
        for operands, _ in cases:
            operands[0] = cupy.asfortranarray(operands[0])
        if conv_pass == "weight_grad":
            options["splits"] = 3
        call(conv_pass, *cases[0][0], **options)  # so that the stricter mode meets no loading of kernels
        cupy.cuda.Device().synchronize()
        graphs, results, scratch = [], [cupy.empty(expected.shape, expected.dtype) for _, expected in cases], []
        with cupy.cuda.Stream(non_blocking=True) as stream:
            for (operands, _), result in zip(cases, results, strict=True):
                stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
                call(conv_pass, *operands, out=result, **options)
                capture = captured.current_capture()
                scratch.append({memory.ptr for memory in capture.memory})
                graphs.append(stream.end_capture())
        assert scratch[0] and scratch[0].isdisjoint(scratch[1])
        lanes = [cupy.cuda.Stream(non_blocking=True) for _ in graphs]
        for _ in range(20):
            for at, lane in enumerate(lanes):
                graphs[at].launch(lane)
            cupy.cuda.Device().synchronize()
            assert all(np.array_equal(found.get(), wanted) for found, (_, wanted) in zip(results, cases, strict=True))
        assert not capture.has_ended()
        graphs.clear()
        deadline = time.monotonic() + 5
        while not capture.has_ended():
            assert time.monotonic() < deadline
            cupy.cuda.Device().synchronize()

    def test_tuning_measures_once_and_survives_a_damaged_cache(self, cupy, conv_pass, tmp_path, monkeypatch):
        from minidl_cupy.tuning import measure

        operands, expected = case(cupy, conv_pass)
        measured, measure_plans = [], measure.measure_plans
        monkeypatch.setenv("MINIDL_CACHE", str(tmp_path))
        monkeypatch.setattr(switches, "benchmark", True)
        monkeypatch.setattr(measure, "measure_plans", lambda *given: measured.append(1) or measure_plans(*given))
        for damage, count in ((False, 1), (False, 1), (True, 2)):
            if damage:
                (entry,) = (tmp_path / "tuning").iterdir()
                entry.write_bytes(entry.read_bytes()[:-1])
            autotune.tuned_algorithm.cache_clear()
            assert np.array_equal(call(conv_pass, *operands).get(), expected)
            assert len(measured) == count


@pytest.mark.gpu
def test_bad_arrays_are_refused_before_any_launch(cupy, device, monkeypatch):
    (x, w), expected = case(cupy, "forward")
    monkeypatch.setattr(device, "launch", lambda *_: pytest.fail("a kernel was launched"))
    shared = cupy.empty(x.size + expected.size, x.dtype)
    refusals = [
        ((x.get(), w), {}, TypeError, "x must be a CuPy array.*got a numpy.ndarray"),
        ((x, w.astype(np.float32)), {}, TypeError, "w must be float16 like the first operand, got float32"),
        ((x, w), {"bias": cupy.zeros(47, x.dtype)}, ValueError, r"bias must have shape \(48,\)"),
        ((x, w), {"out": cupy.empty(3, x.dtype)}, ValueError, "out must have shape"),
        ((x, w), {"out": cupy.empty(expected.shape, np.float32)}, TypeError, "out must be float16"),
        ((x, w), {"out": cupy.empty(expected.shape, x.dtype, order="F")}, ValueError, "out must be C-contiguous"),
        (
            (shared[: x.size].reshape(x.shape), w),
            {"out": shared[8:][: expected.size].reshape(expected.shape)},
            ValueError,
            "out overlaps x",
        ),
        ((x, w), {"algorithm": "winograd"}, ValueError, "algorithm 'winograd' cannot serve"),
    ]
    for operands, options, error, message in refusals:
        with pytest.raises(error, match=message):
            call("forward", *operands, **options)


@pytest.mark.gpu
def test_arrays_arrive_through_dlpack_with_a_bias(cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    x, w, bias = (torch.randint(-2, 3, shape, device="cuda").bfloat16() for shape in ((2, 9, 8), (7, 3, 8), (7,)))
    expected = torch.conv1d(x.double().transpose(1, 2), w.double().transpose(1, 2), bias.double()).transpose(1, 2)
    result = minidl_cupy.conv_forward(x, w, bias)
    assert result.dtype == ml_dtypes.bfloat16 and torch.equal(torch.from_dlpack(result).double(), expected)


class ReadOnly:
    """CuPy has no read-only array, so this marks the capsule of a writable one."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        flags_address = ctypes.addressof(capsules.tensor_head(capsule)) - 8
        ctypes.c_uint64.from_address(flags_address).value |= 1
        return capsule


@pytest.mark.gpu
def test_a_read_only_array_serves_as_an_operand_but_not_as_out(cupy):
    x, w, out = cupy.ones((2, 9, 8), np.float32), cupy.ones((4, 3, 8), np.float32), cupy.zeros((2, 7, 4), np.float32)
    with pytest.raises(BufferError, match="conv_forward: out is marked read-only"):
        minidl_cupy.conv_forward(x, w, out=ReadOnly(out))
    assert not out.get().any()
    minidl_cupy.conv_forward(ReadOnly(x), ReadOnly(w), out=out)
    assert (out.get() == 24).all()


@pytest.mark.gpu
def test_running_out_of_memory_is_an_error_that_the_process_survives(cupy):
    x = cupy.ones((1, 8, 8, 8), np.float16)
    with pytest.raises(MemoryError):
        minidl_cupy.conv_forward(x, cupy.ones((1024, 1, 1, 8), np.float16), padding=20_000)
    assert float(minidl_cupy.conv_forward(x, x).sum()) == 512
