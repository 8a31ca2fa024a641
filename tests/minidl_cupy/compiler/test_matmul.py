"""Matrix products through the whole compiler: what is copied, what is fused, and the values."""

import math

import numpy as np
import pytest

import minidl
import minidl.nn.functional as F
from minidl.core.dtypes import bfloat16, float32
from minidl.core.registry import use_backend
from minidl_cupy.executor.backend import CupyBackend
from tests.minidl_cupy.kernels.conv.fused import FULL_HOPPER, IdleDevice, on_host, replayed


class Recorder(IdleDevice):
    def start(self, function, launch, params):
        self.launches.append(launch)


def launches_of(function, *shapes, dtype=bfloat16):
    """On a full card that runs nothing. Operands are row-major: made whole, those of 4 axes would be channels-last."""
    device = Recorder(FULL_HOPPER)
    device.launches = []
    with use_backend(CupyBackend(device)):
        operands = [minidl.tensor(np.zeros(math.prod(shape), np.float32)).to(dtype).view(shape) for shape in shapes]
        device.launches.clear()
        function(*operands)
    return device.launches


def heads(qkv):
    """As attention takes them apart: (batch, tokens, 3, heads, width) to three of (batch, heads, tokens, width)."""
    return qkv.permute(2, 0, 3, 1, 4).unbind()


def with_sums(values):
    return values, values.float().sum((0, 1))


# Each is a function, and the shapes that it takes.
AS_THEY_LIE = {
    "attention": (lambda qkv: heads(qkv)[0] @ heads(qkv)[1].mT, (2, 24, 3, 2, 16)),
    "both transposed": (lambda a, b: a.mT @ b.mT, (3, 40, 24), (3, 16, 40)),
    "broadcast": (lambda a, b: a @ b, (2, 1, 3, 24, 16), (1, 2, 3, 16, 8)),
    "sliced": (lambda a, b: a[:, 8:29] @ b[:21, :19], (24, 40), (32, 24)),
    "reversed batch": (lambda a, b: a.transpose(0, 1) @ b, (3, 2, 8, 16), (2, 3, 16, 8)),
}
OTHERS = {
    "four batch axes": (lambda a, b: a @ b, (2, 1, 2, 1, 3, 8), (1, 2, 1, 2, 8, 8)),
    "no contiguous axis": (lambda a, b: a[:, ::2] @ b[:1, :1].expand(7, 9), (5, 14), (2, 2)),
    "rows that do not fold": (lambda a, b: a.transpose(0, 1) @ b, (5, 3, 16), (16, 8)),
    "single rows with gaps": (lambda a, b: a[:, None, ::2] @ b.expand(5, 8, 3), (5, 16), (8, 3)),
    "outer product": (lambda a, b: a @ b, (16, 1), (1, 8)),
    "batched epilogue": (
        lambda a, b, c, d: with_sums((a @ b + c).relu() * d),
        (3, 24, 16),
        (3, 16, 8),
        (24, 8),
        (3, 1, 1),
    ),
}


def check_against_numpy(function, shapes):
    """Whole numbers make the sums exact in any order."""
    arrays = [np.random.default_rng(at).integers(-2, 3, shape).astype(np.float32) for at, shape in enumerate(shapes)]

    def results(*operands):
        found = function(*operands)
        return found if isinstance(found, tuple) else (found,)

    with use_backend("numpy"):
        expected = [on_host(result) for result in results(*(minidl.tensor(x).to(bfloat16) for x in arrays))]
    for result, wanted in zip(
        results(*(minidl.tensor(x.ravel()).to(bfloat16).view(x.shape) for x in arrays)), expected, strict=True
    ):
        np.testing.assert_array_equal(on_host(result), wanted)


@pytest.mark.parametrize("name", [*AS_THEY_LIE, *OTHERS])
def test_operands_in_any_layout_give_the_right_values(kernel_backend, name):
    function, *shapes = (AS_THEY_LIE | OTHERS)[name]
    check_against_numpy(minidl.compile(function) if "epilogue" in name else function, shapes)


@pytest.mark.parametrize("name", AS_THEY_LIE)
def test_no_operand_is_copied(name):
    assert [launch.kernel.name for launch in launches_of(*AS_THEY_LIE[name])] == ["matmul_wgmma"]


def test_a_large_unaligned_operand_is_copied_to_reach_the_hopper_kernel_and_a_small_one_is_not():
    assert launches_of(minidl.matmul, (2048, 5001), (5001, 2048))[-1].kernel.name == "matmul_wgmma"
    assert [launch.kernel.name for launch in launches_of(minidl.matmul, (64, 51), (51, 63))] == ["matmul_general"]


def test_a_narrow_product_reads_an_unaligned_left_operand_where_it_lies():
    (launch,) = launches_of(minidl.matmul, (65536, 255), (255, 128))
    assert launch.kernel.operation["REALIGNS"]


def test_the_zeros_that_pad_a_copy_add_nothing(kernel_backend):
    check_against_numpy(lambda a, b: a[:, ::2] @ b[::2, ::2], [(9, 26), (26, 10)])


def test_a_linear_layer_on_three_axes_is_one_tall_product_with_its_bias_and_gelu():
    block = minidl.compile(lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)))
    (launch,) = launches_of(block, (64, 197, 768), (3072, 768), (3072,))
    assert launch.params["panels"]["rows"] == 64 * 197


def test_gelu_in_float32_is_as_exact_as_its_formula(kernel_backend):
    x = np.concatenate([np.linspace(-9, 9, 4001), [1e-30, -1e-30, 30, -30, 1e30, -1e30, np.inf]]).astype(np.float32)
    expected = np.array([value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.astype(np.float64)])
    result = on_host(F.gelu(minidl.tensor(np.append(x, np.float32("nan")))))
    # The formula rounds a number near 1 twice, and then the product.
    assert (np.abs(result[:-2] - expected[:-1]) <= 1.5 * float(np.finfo(np.float32).eps) * np.abs(x[:-1])).all()
    assert result[-2] == np.inf and np.isnan(result[-1])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_a_compiled_mlp_that_fills_the_card_gives_the_eager_values_and_the_same_bits_each_time(kernel_backend, dtype):
    minidl.manual_seed(0)
    shapes = (32, 197, 384), (1536, 384), (1536,), (384, 1536), (384,)
    scales = (1, 384**-0.5, 1, 1536**-0.5, 1)
    operands = [
        (minidl.randn(shape) * scale).to(dtype).requires_grad_() for shape, scale in zip(shapes, scales, strict=True)
    ]
    slope = minidl.randn(shapes[0])

    def run(x, *weights):
        y = F.linear(F.gelu(F.linear(x, *weights[:2])), *weights[2:]) + x
        return y, *minidl.autograd.grad((y * slope).sum(), [x, *weights])

    # The sides differ only in the order of sums. In float32 the longest has 6,304 terms, whose roundings add like a
    # random walk. In bfloat16 that may move each of the ten later roundings, which err by 0.3 of a unit each.
    bound = 2 * 2.0**-7 if dtype is bfloat16 else math.sqrt(6304) * 2.0**-23
    for result, expected in zip(replayed(run, *operands, times=5), run(*operands), strict=True):
        result, expected = on_host(result), on_host(expected)
        assert np.linalg.norm(result - expected) <= bound * np.linalg.norm(expected)
