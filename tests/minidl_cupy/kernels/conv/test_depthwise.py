import numpy as np
import pytest

from minidl.core import dtypes
from minidl_cupy.device.cubins import compile_kernel
from minidl_cupy.device.headers import declarations, include
from minidl_cupy.device.kernel import Fields, Pointer
from minidl_cupy.kernels.conv.dispatch import candidate_plans, plan_conv
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.tuning.problem import PASSES, Epilogue
from tests.cards import H200
from tests.minidl_cupy.kernels.conv.harness import (
    check_family,
    make_operands,
    make_problem,
    plans_of,
    reference,
    run_plan,
)

RESIDUAL_EPILOGUE = """
struct ResidualEpilogue {
  StoreEpilogue<bfloat16> plain;
  const bfloat16* residual;
  static constexpr bool GATHERS_STATISTICS = false;
  DEVICE bool has_bias() const { return false; }
  DEVICE float bias(int) const { return 0; }
  template <int COUNT> struct Fragment {
    using Fetched = Vector<bfloat16, COUNT>;
    int channel;
    DEVICE Fragment(const ResidualEpilogue&, int channel) : channel(channel) {}
    DEVICE Fetched fetch(const ResidualEpilogue& epilogue, i64 pixel) const {
      return load_vector<COUNT>(epilogue.residual + pixel * epilogue.plain.columns + channel);
    }
    DEVICE void prefetch(const ResidualEpilogue&, i64) const {}
    template <class Exists = Always>
    DEVICE void store(const ResidualEpilogue& epilogue, i64 pixel, Fetched values, Fetched other, Exists exists = {}) {
      for (int i = 0; i < COUNT; ++i) values[i] = convert<bfloat16>(widen(values[i]) + widen(other[i]));
      store_vector_if(exists, epilogue.plain.output + pixel * epilogue.plain.columns + channel, values);
    }
  };
};
"""

every_pass = pytest.mark.parametrize("conv_pass", PASSES)


def depthwise(conv_pass, input_shape, kernel, multiplier=1, **options):
    channels = input_shape[-1]
    return make_problem(conv_pass, input_shape, (channels * multiplier, *kernel, 1), groups=channels, **options)


def prefix_of(kind, conv_pass):
    return "depthwise:hankel" if (kind, conv_pass) == ("toeplitz", "weight_grad") else f"depthwise:{kind}"


def check(device, kind, problem, fused=False, integers=True):
    fused = fused and problem.conv_pass != "weight_grad"
    bias = fused and problem.conv_pass == "forward"
    check_family(device, problem, prefix_of(kind, problem.conv_pass), 1, bias, integers, statistics=fused)


@every_pass
@pytest.mark.parametrize(
    ("input_shape", "kernel", "options"),
    [
        ((5, 19, 13, 72), (3, 3), {"padding": 1}),
        ((3, 12, 15, 8), (3, 3), {"padding": ((0, 1), (1, 1)), "stride": 2, "dtype": dtypes.float16}),
        ((2, 11, 14, 7), (5, 4), {"padding": ((4, 6), (1, 0)), "stride": 2, "dtype": dtypes.float32}),
        ((5, 45, 6), (9,), {"padding": ((8, 0),)}),
    ],
    ids=["3x3", "strided", "odd channels and uneven padding", "causal 1-d"],
)
def test_sliding_window_is_exact(device, conv_pass, input_shape, kernel, options):
    check(device, "sliding", depthwise(conv_pass, input_shape, kernel, **options), fused=True)


@every_pass
@pytest.mark.parametrize(
    ("input_shape", "kernel", "options"),
    [
        ((2, 37, 41, 24), (7, 7), {"padding": 3}),
        ((3, 14, 13, 8), (13, 11), {"padding": ((6, 2), (9, 3)), "dtype": dtypes.float16}),
        ((2, 20, 28, 8), (31, 29), {"padding": (15, 14)}),
        ((2, 14, 14, 16), (31, 31), {"padding": 15}),
    ],
    ids=["many tiles", "uneven padding", "filter larger than the image", "filter larger than a plane"],
)
@pytest.mark.needs("mma_k16")
def test_tensor_core_kernels_are_exact(device, conv_pass, input_shape, kernel, options):
    check(device, "toeplitz", depthwise(conv_pass, input_shape, kernel, **options), fused=True)


@every_pass
@pytest.mark.parametrize(
    ("input_shape", "kernel", "options"),
    [
        ((7, 9, 37, 40), (7, 7), {"padding": 3}),
        ((1, 6, 300, 12), (4, 8), {"padding": ((3, 5), (0, 9)), "dtype": dtypes.float16}),
        ((40, 5, 7, 8), (3, 3), {}),
        ((50, 2, 3, 8), (5, 5), {"padding": 2}),
        ((3, 4, 5, 19, 36), (3, 3, 3), {"padding": 1}),
        ((2, 6, 6, 21, 8), (5, 2, 5), {"padding": ((1, 4), (0, 0), (4, 1))}),
        pytest.param((128, 56, 56, 96), (7, 7), {"padding": 3}, marks=pytest.mark.gpu),
        pytest.param((32, 7, 7, 4608), (5, 5), {"padding": 2}, marks=pytest.mark.gpu),
        pytest.param((4, 16, 56, 56, 108), (3, 3, 3), {"padding": 1}, marks=pytest.mark.gpu),
    ],
    ids=["7x7", "wide and uneven", "no padding", "tiny images", "3-d", "uneven 3-d", "large", "many waves", "video"],
)
@pytest.mark.needs("cp_async")
def test_banded_kernels_are_exact(device, conv_pass, input_shape, kernel, options):
    check(device, "banded", depthwise(conv_pass, input_shape, kernel, **options), fused=True)


@every_pass
@pytest.mark.parametrize(
    ("input_shape", "kernel", "options"),
    [
        ((2, 5, 11, 14, 3), (2, 3, 4), {"multiplier": 2, "padding": 3, "stride": (1, 2, 4), "dilation": (2, 3, 2)}),
        ((3, 17, 16, 16), (2, 2), {"stride": 3}),
        ((2, 40, 5), (11,), {"padding": 12, "dilation": 3, "dtype": dtypes.float64}),
        ((2, 4, 7, 23, 12), (3, 5, 3), {"padding": 1}),
        ((2, 6, 31, 3), (3, 5), {"multiplier": 8, "padding": 2, "stride": 2, "dtype": dtypes.float32}),
        ((2, 6, 29, 6), (3, 3), {"multiplier": 2, "padding": 2, "dilation": 2}),
        pytest.param((8, 16, 56, 56, 108), (3, 3, 3), {"padding": 1}, marks=pytest.mark.gpu),
        pytest.param((32, 56, 56, 48), (3, 3), {"multiplier": 2, "dilation": 2}, marks=pytest.mark.gpu),
    ],
    ids=["3-d mixed", "stride above the filter", "float64", "3-d", "8 filters", "2 filters", "video", "many filters"],
)
def test_direct_kernels_are_exact_with_every_tile(device, conv_pass, input_shape, kernel, options):
    problem = depthwise(conv_pass, input_shape, kernel, **options)
    check_family(device, problem, "depthwise:direct", bias=conv_pass == "forward")


@every_pass
@pytest.mark.parametrize(
    "options",
    [{"kernel": (3, 3, 3), "dtype": dtypes.float32}, {"kernel": (3, 3), "dilation": 2, "multiplier": 2}],
    ids=str,
)
def test_the_direct_kernels_are_chosen_with_several_columns_and_do_not_spill(conv_pass, options):
    pytest.importorskip("cuda.bindings.nvrtc")
    plan = plan_conv(depthwise(conv_pass, (32, *[30] * len(options["kernel"]), 108), **options), H200)
    assert plan.algorithm in ("depthwise:direct-4x4", "depthwise:direct-4x7")
    assert " 0 bytes spill stores" in compile_kernel(plan.launches[0].kernel, 90).log


@every_pass
def test_direct_kernels_take_a_filter_too_large_for_shared_memory(device, conv_pass):
    check(device, "direct", depthwise(conv_pass, (1, 80, 81, 2), (79, 80), dtype=dtypes.float64))


@every_pass
@pytest.mark.parametrize("kind", ["sliding", "toeplitz", "banded"])
@pytest.mark.needs("mma_k16")
def test_sums_are_rounded_once(device, conv_pass, kind):
    shape, kernel, padding = ((5, 19, 13, 72), (3, 3), 1) if kind == "sliding" else ((2, 37, 41, 24), (7, 7), 3)
    check(device, kind, depthwise(conv_pass, shape, kernel, padding=padding), fused=True, integers=False)


@pytest.mark.parametrize("conv_pass", ["forward", "input_grad"])
@pytest.mark.parametrize(
    ("kind", "side", "stride"),
    [("sliding", 3, 2), ("toeplitz", 5, 1), ("banded", 5, 1), ("rolling", 3, 1), ("direct", 3, 2)],
)
@pytest.mark.needs("mma_k16")
def test_each_pixel_is_stored_with_what_was_fetched_for_it(device, conv_pass, kind, side, stride):
    problem = depthwise(conv_pass, (9, 37, 21, 24), (side, side), padding=1, stride=stride)
    code = declarations(include("kernels/kit/epilogue.cuh") + RESIDUAL_EPILOGUE)
    params = Fields(plain=store_epilogue(problem).params, residual=Pointer("residual"))
    epilogue = Epilogue(code.ResidualEpilogue, params)
    plan = next(plan for plan in candidate_plans(problem, device.properties, epilogue) if kind in plan.algorithm)
    operands = make_operands(problem)
    expected = reference(problem, operands)
    residual = np.random.default_rng(1).integers(-20, 20, expected.shape).astype(problem.dtype.numpy)
    result, _ = run_plan(device, problem, plan, {**operands, "residual": residual})
    np.testing.assert_array_equal(result.astype(np.float64), expected + residual.astype(np.float64))


@pytest.mark.parametrize("kind", ["sliding", "direct"])
@pytest.mark.parametrize("splits", [1, 100])
def test_forced_splits_are_honoured(device, kind, splits):
    problem = depthwise("weight_grad", (5, 19, 13, 72), (3, 3), padding=1, splits=splits)
    assert plans_of(problem, device.properties, f"depthwise:{kind}")[0].workspace_bytes == splits * 72 * 9 * 4
    check(device, kind, problem)


@every_pass
@pytest.mark.parametrize(("side", "kind"), [(7, "banded"), (13, "toeplitz"), (31, "toeplitz")])
def test_large_filters_go_to_tensor_cores(conv_pass, side, kind):
    problem = depthwise(conv_pass, (64, 40, 40, 128), (side, side), padding=side // 2)
    assert plan_conv(problem, H200).algorithm.startswith(prefix_of(kind, conv_pass))


@every_pass
def test_a_strided_3x3_filter_stays_on_cuda_cores(conv_pass):
    problem = depthwise(conv_pass, (64, 40, 40, 128), (3, 3), padding=1, stride=2)
    assert plan_conv(problem, H200).algorithm.startswith("depthwise:sliding")
