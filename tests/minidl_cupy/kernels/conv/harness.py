"""Runs a plan on a card or the emulator, in poisoned memory between guard bands, and judges it against float64."""

import math
import os

import ml_dtypes
import numpy as np

from minidl.core import dtypes
from minidl.core.geometry import conv_geometry
from minidl.core.primitives import Conv, ConvInputGrad, ConvWeightGrad
from minidl.numpy_backend import NumpyBackend
from minidl_cupy.device.headers import declarations, include
from minidl_cupy.device.kernel import Fields, Pointer
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.tuning.problem import BIAS, WORKSPACE, Epilogue, Problem
from tests.emulator import EmulatedDevice

# Under compute-sanitizer each buffer is an allocation of its own with no guard band, so that a stray read shows too.
SANITIZING = bool(os.environ.get("MINIDL_TEST_SANITIZER"))
GUARD_BYTES = 0 if SANITIZING else 4096
POISON = 0xFF  # NaN in every float type
PRIMITIVES = {"forward": Conv, "input_grad": ConvInputGrad, "weight_grad": ConvWeightGrad}

# Sums each channel's results and counts its pixels, as a generated batch-norm epilogue would.
SUMMING_EPILOGUE = """
template <class T> struct SummingEpilogue {
  StoreEpilogue<T> plain;
  float* partials;
  static constexpr bool GATHERS_STATISTICS = true;
  DEVICE bool has_bias() const { return plain.has_bias(); }
  DEVICE Compute<T> bias(int channel) const { return plain.bias(channel); }
  template <int COUNT> struct Fragment {
    struct Fetched {};
    struct Statistics {
      float count, sums[COUNT];
      DEVICE void merge(const Statistics& later) {
        count += later.count;
        for (int i = 0; i < COUNT; ++i) sums[i] += later.sums[i];
      }
    } total = {};
    int channel;
    DEVICE Fragment(const SummingEpilogue&, int channel) : channel(channel) {}
    DEVICE Fetched fetch(const SummingEpilogue&, i64) const { return {}; }
    DEVICE bool needs_samples() const { return false; }
    template <class Exists = Always>
    DEVICE void store(const SummingEpilogue& epilogue, i64 pixel, const Vector<T, COUNT>& values, const Fetched&,
                      Exists exists = {}) {
      if (!exists) return;
      store_vector(epilogue.plain.output + pixel * epilogue.plain.columns + channel, values);
      total.count += 1;
      for (int i = 0; i < COUNT; ++i) total.sums[i] += convert<float>(values[i]);
    }
    DEVICE Statistics statistics() const { return total; }
    DEVICE void publish(const SummingEpilogue& epilogue, int slot, const Statistics& merged) {
      float* row = epilogue.partials + 2 * (i64(slot) * epilogue.plain.columns + channel);
      for (int i = 0; i < COUNT; ++i) row[2 * i] = merged.count, row[2 * i + 1] = merged.sums[i];
    }
  };
};
"""


def make_problem(conv_pass, input_shape, weight_shape, dtype=dtypes.bfloat16, **options):
    """Shapes are channels-last. Options are those of the geometry and of `Problem`."""
    window = {name: options.pop(name) for name in ("stride", "padding", "dilation", "groups") if name in options}
    geometry = conv_geometry("test", input_shape, weight_shape, **window, channels_last=True)
    return Problem(conv_pass, geometry, dtype, **options)


def summing_epilogue(problem, bias=False):
    params = Fields(plain=store_epilogue(problem, bias).params, partials=Pointer("statistics"))
    code = declarations(include("kernels/kit/epilogue.cuh") + SUMMING_EPILOGUE)
    return Epilogue(code.SummingEpilogue(problem.dtype), params, True)


def make_operands(problem, seed=0, bias=False, integers=True):
    """Small integers make every sum exact."""
    generator = np.random.default_rng(seed)
    shapes = {pointer.buffer: problem.shape_of(pointer) for pointer in problem.operands}
    if bias:
        shapes[BIAS.buffer] = problem.shape_of(problem.result)[-1:]
    draw = (lambda shape: generator.integers(-3, 4, shape)) if integers else generator.standard_normal
    return {name: draw(shape).astype(problem.dtype.numpy) for name, shape in shapes.items()}


def reference(problem, operands):
    arrays = [array.astype(np.float64) for array in operands.values()]
    arrays = [np.moveaxis(array, -1, 1) if array.ndim > 1 else array for array in arrays]
    (result,) = NumpyBackend().run(PRIMITIVES[problem.conv_pass](problem.geometry, "highest"), *arrays)
    return np.moveaxis(result, 1, -1)


def sum_length(problem):
    geometry = problem.geometry
    if problem.conv_pass == "weight_grad":
        return geometry.batch * math.prod(geometry.window.output_size)
    channels = geometry.group_in_channels if problem.conv_pass == "forward" else geometry.group_out_channels
    return channels * geometry.window.taps + 1


def error_bound(problem, operands, expected):
    """One rounding of the result, one per addition (tensor cores truncate), and under TF32 one per operand."""
    magnitudes = reference(problem, {name: np.abs(array.astype(np.float64)) for name, array in operands.items()})
    relative = (sum_length(problem) + 1) * float(np.finfo(dtypes.compute_dtype(problem.dtype).numpy).eps)
    if problem.dtype is dtypes.float32 and problem.precision == "high":
        relative += 2.0**-10 + 2.0**-22
    result = ml_dtypes.finfo(problem.dtype.numpy)
    summing = relative * magnitudes
    return summing + float(result.eps) / 2 * (np.abs(expected) + summing) + float(result.smallest_subnormal)


def allocate(device, nbytes):
    if not SANITIZING:
        return device.allocate(nbytes)
    import cupy

    return cupy.cuda.Memory(nbytes)


def run_plan(device, problem, plan, operands):
    """Returns the result and the published statistics."""
    shape = problem.shape_of(problem.result)
    written = {
        problem.result.buffer: np.empty(shape, problem.dtype.numpy),
        WORKSPACE.buffer: np.empty(plan.workspace_bytes, np.uint8),
        "statistics": np.empty((plan.statistics_slots, shape[-1], 2), np.float32),
    }
    # The emulator ends each allocation at an unreadable page, which also catches reads.
    after = 0 if isinstance(device, EmulatedDevice) else GUARD_BYTES
    images, memory = {}, {}
    for name, array in {**written, **operands}.items():
        images[name] = np.full(GUARD_BYTES + -(-array.nbytes // 16) * 16 + after, POISON, np.uint8)
        if name in operands:
            images[name][GUARD_BYTES:][: array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        memory[name] = allocate(device, images[name].nbytes)
        device.upload(memory[name].ptr, images[name])
    for launch in plan.launches:
        device.launch(launch, {name: allocation.ptr + GUARD_BYTES for name, allocation in memory.items()})
    for name, before in images.items():
        image = np.empty_like(before)
        device.download(image, memory[name].ptr)
        if name in written:
            cells = written[name].reshape(-1).view(np.uint8)
            cells[:] = before[GUARD_BYTES:][: cells.size] = image[GUARD_BYTES:][: cells.size]
        assert np.array_equal(image, before), f"{plan.algorithm} wrote outside its results, at {name}: {problem}"
    return written[problem.result.buffer], written["statistics"]


def check_statistics(problem, plan, result, published, samples=1):
    pixels = result.astype(np.float64).reshape(samples, -1, result.shape[-1])
    totals, count = published.astype(np.float64).reshape(-1, samples, *published.shape[1:]).sum(0), pixels.shape[1]
    assert (totals[..., 0] == count).all(), f"{plan.algorithm} stored {totals[..., 0]} of {count} pixels: {problem}"
    assert (np.abs(totals[..., 1] - pixels.sum(1)) <= count * 2.0**-24 * np.abs(pixels).sum(1)).all(), plan.algorithm


def check_plans(device, problem, plans, seed=0, bias=False, integers=True, statistics=False, samples=1):
    operands = make_operands(problem, seed, bias, integers)
    expected = reference(problem, operands)
    bound = None if integers else error_bound(problem, operands, expected)
    rounded = expected.astype(problem.dtype.numpy, order="C")
    for plan in plans:
        result, published = run_plan(device, problem, plan, operands)
        wrong = result != rounded if integers else ~(np.abs(result.astype(np.float64) - expected) <= bound)
        assert not wrong.any(), (
            f"{plan.algorithm}: {wrong.sum()} of {wrong.size} cells are wrong, first {np.argwhere(wrong)[0]}: "
            f"{result[wrong][0]} for {expected[wrong][0]}; bias={bias}; {problem}"
        )
        if statistics and result.size:
            check_statistics(problem, plan, result, published, samples)


def check_plan(device, problem, plan, *arguments, **options):
    check_plans(device, problem, [plan], *arguments, **options)


def plans_of(problem, gpu, prefix="", bias=False, statistics=False, samples=1):
    epilogue = (summing_epilogue if statistics else store_epilogue)(problem, bias)._replace(samples=samples)
    return [plan for plan in candidate_plans(problem, gpu, epilogue) if plan.algorithm.startswith(prefix)]


def check_family(device, problem, prefix, limit=None, bias=False, integers=True, statistics=False):
    """Checks the plans whose names start with `prefix`: all of them on a card, the best `limit` on the emulator."""
    plans = plans_of(problem, device.properties, prefix, bias, statistics)
    assert plans, f"no {prefix} plan serves {problem}"
    plans = plans[:limit] if isinstance(device, EmulatedDevice) else plans
    device.prepare(launch.kernel for plan in plans for launch in plan.launches)
    check_plans(device, problem, plans, bias=bias, integers=integers, statistics=statistics)
