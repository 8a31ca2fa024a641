"""Attention through the whole compiler: what is copied, what is composed, and the values."""

import numpy as np
import pytest

import minidl
import minidl.nn.functional as F
from benchmarks import attention as benchmark
from minidl.core.dtypes import bfloat16, float32
from minidl.core.registry import use_backend
from minidl.tracing import composite
from tests.emulator import EmulatedDevice
from tests.minidl_cupy.compiler.test_matmul import launches_of
from tests.nn.oracle import host, normal

BATCH, TOKENS, HEADS, WIDTH = 2, 24, 2, 16
FEATURES = HEADS * WIDTH
# Ways to take (batch, tokens, 3 features) apart.
UNPACKINGS = {
    "unbind": lambda qkv: qkv.reshape(BATCH, TOKENS, 3, HEADS, WIDTH).permute(2, 0, 3, 1, 4).unbind(),
    "chunk": lambda qkv: [part.unflatten(2, (HEADS, WIDTH)).transpose(1, 2) for part in qkv.chunk(3, 2)],
    "heads": lambda qkv: qkv.reshape(BATCH, TOKENS, 3 * HEADS, WIDTH).transpose(1, 2).chunk(3, 1),
}


def block(unpack, x, inner, outer, grad):
    """A layer's result and gradients, as one program."""

    def both(x, inner, outer, grad):
        x, inner, outer = leaves = [each.detach().requires_grad_() for each in (x, inner, outer)]
        output = F.linear(F.scaled_dot_product_attention(*unpack(F.linear(x, inner))).transpose(1, 2).flatten(2), outer)
        return output.detach(), *minidl.autograd.grad(output, leaves, grad)

    return composite(both)(x, inner, outer, grad)


SHAPES = (BATCH, TOKENS, FEATURES), (3 * FEATURES, FEATURES), (FEATURES, FEATURES), (BATCH, TOKENS, FEATURES)


@pytest.mark.parametrize("name", UNPACKINGS)
def test_nothing_is_copied_between_attention_and_its_linear_layers(name):
    names = [launch.kernel.name for launch in launches_of(lambda *given: block(UNPACKINGS[name], *given), *SHAPES)]
    others = [name for name in names if not name.startswith("matmul")]
    assert others == ["attention_forward", "attention_query_grad", "attention_key_grad"] and len(names) == 9


@pytest.mark.parametrize("name", UNPACKINGS)
def test_packed_gradients_land_in_their_places(kernel_backend, name):
    arrays = [normal(*shape, seed=seed) * (0.2 if len(shape) == 2 else 1) for seed, shape in enumerate(SHAPES)]
    operands = [minidl.tensor(array).bfloat16() for array in arrays]
    found = block(UNPACKINGS[name], *operands)
    with use_backend("numpy"):
        expected = block(UNPACKINGS[name], *[minidl.tensor(host(x)) for x in operands])
    for ours, exact in zip(map(host, found), map(host, expected), strict=True):
        assert np.linalg.norm(ours - exact) < 7 * 2.0**-9 * np.linalg.norm(exact)  # seven roundings lie on the way


def test_a_mask_that_was_expanded_has_its_gradient_summed_in_the_kernel():
    def mask_grad(x, bias):
        bias = bias.detach().requires_grad_()
        return minidl.autograd.grad(F.scaled_dot_product_attention(x, x, x, bias.expand(4000, 2, 64, 64)), bias, x)

    launches = launches_of(composite(mask_grad), (4000, 2, 64, 8), (1, 2, 64, 64))
    (launch,) = [launch for launch in launches if launch.kernel.name == "attention_query_grad"]
    assert launch.params["own"]["slots"] < 1000


@pytest.mark.parametrize(
    ("width", "dtype", "scale", "fused"),
    [(128, bfloat16, 1, True), (136, bfloat16, 1, False), (64, float32, 1, False), (64, bfloat16, -1, False)],
)
def test_what_the_kernels_do_not_take_is_composed(width, dtype, scale, fused):
    launches = launches_of(lambda x: F.scaled_dot_product_attention(x, x, x, scale=scale), (2, 9, width), dtype=dtype)
    assert any(launch.kernel.name == "attention_forward" for launch in launches) == fused


def test_the_benchmark_checks_its_results(kernel_backend, device):
    row, engine = benchmark.Row("small", 3, 2, 9, 16, bias=True), kernel_backend.engine
    with benchmark.lowering(engine, row) as lowered:
        tensors = row.make("cpu" if isinstance(device, EmulatedDevice) else "cuda")
    results = benchmark.ours(engine, lowered, tensors)
    assert benchmark.error_of(row, results, tensors) < benchmark.TOLERANCE
    results[-1][0, 0, 0] = 0
    assert benchmark.error_of(row, results, tensors) > benchmark.TOLERANCE
