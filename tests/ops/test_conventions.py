"""What the table of drawn calls cannot state: keywords, limits, sharing and precision."""

import itertools
import math

import numpy as np
import pytest
import torch

import minidl
from tests.ops.drawing import ANY, FLOATS, INTEGERS, Type
from tests.ops.oracle import compare, convert

MATRIX = np.array([[1, -2, 3], [4, 0.5, -6]], np.float32)


def test_promotion_agrees_with_pytorch_for_every_pair():
    operands = [True, 2, 2.5, *(np.ones(shape, name) for name in sorted(set(ANY)) for shape in ((), (1,)))]
    for pair in itertools.product(operands, repeat=2):
        assert compare(lambda library, *pair: library.result_type(*pair), pair, gradients=False)


@pytest.mark.parametrize(
    "program",
    [
        lambda lib, x: lib.sum(x, axis=1, keepdims=True),
        lambda lib, x: lib.cat(tensors=(x, x), axis=1),
        lambda lib, x: lib.add(input=x, other=2),
        lambda lib, x: lib.add(2, 3.5),
        lambda lib, x: x.view(size=(3, 2)).permute(dims=(1, 0)).reshape(shape=(6,)).repeat(repeats=(2,)),
        lambda lib, x: x.split(split_size=2, dim=1),
        lambda lib, x: lib.var(x, False),
        lambda lib, x: lib.max(x, other=-x),
        lambda lib, x: lib.where(x > 0),
        lambda lib, x: lib.where(x > 0, 1, 0.5),
        lambda lib, x: x * np.float32(2) + np.int64(1),
        lambda lib, x: np.float64(2) * x,
        lambda lib, x: sum(x),
        lambda lib, x: [lib.zeros(2, dtype=bool), lib.tensor([1], dtype=float), lib.arange(3, dtype=int)],
        lambda lib, x: [x.sum(dtype=float), x.softmax(1, dtype=float), lib.as_tensor(np.ones(2), dtype=int)],
        lambda lib, x: [lib.FloatTensor(np.int64(3)).fill_(1), lib.LongTensor(size=(2, 3)).fill_(1)],
        lambda lib, x: x.cpu().get_device(),
        lambda lib, x: [lib.add(x, 2, x), x.clone().sub_(0.5, x), x.addcmul(2, x, x), x.clone().addcdiv_(2, x, x)],
        lambda lib, x: (x @ x.t()).addmm_(3, -2, x, x.t()),
        lambda lib, x: lib.zeros(x.size(0), lib.tensor(2)),
        lambda lib, x: lib.arange(5) + lib.arange(end=5),
        lambda lib, x: lib.full((2,), x[0, 0].detach()),
        lambda lib, x: lib.tensor([x[0, 0].detach(), 2]),
        lambda lib, x: lib.tensor([np.float64(1), 2.0]),
        lambda lib, x: lib.tensor([np.ones(2, np.uint8)] * 2),
        lambda lib, x: lib.tensor(range(3)),
        lambda lib, x: lib.tensor([]),
        lambda lib, x: lib.as_tensor(np.arange(3, dtype=np.uint16), dtype=lib.int64),
        lambda lib, x: (lib.arange(0.5, 7.9, 2.5, dtype=lib.int64), lib.linspace(4.3, -3, 9, dtype=lib.int64)),
        lambda lib, x: lib.repeat_interleave(lib.tensor([2, 0, 1])),
        lambda lib, x: x.quantile(lib.tensor([0.1, 0.6]), 1),
        lambda lib, x: lib.tensor([250, 3], dtype=lib.uint8) + 300,
        lambda lib, x: lib.tensor([250, 3], dtype=lib.uint8) / 300,
        lambda lib, x: lib.full((1,), 0.1, dtype=lib.bfloat16) == 0.1,
        lambda lib, x: lib.log2(2.0 ** lib.arange(30)).long(),
        lambda lib, x: lib.tensor([-1e30, -1e-30, 1e5]).asinh().abs().log(),
        lambda lib, x: lib.tensor([0.999999, -1e-9]).erfinv().abs().log(),
        lambda lib, x: (x * 1e4).log_softmax(1),
        lambda lib, x: (x * 0).norm() + (x * 0).std(),
        lambda lib, x: x.clamp(-2, 3) + x.relu() + (x - 0.5).abs() + (x - 0.5).relu(),
        lambda lib, x: (x == None, x != "a"),  # noqa: E711
        lambda lib, x: x.type(lib.LongTensor),
        lambda lib, x: lib.linalg.vector_norm(x, 1, dim=1),
        lambda lib, x: [lib.linalg.norm(x, order) for order in (None, "fro", 1, -1, math.inf, -math.inf)],
        lambda lib, x: lib.linalg.norm(x, dim=0, keepdim=True) + lib.linalg.matrix_norm(x, 1, keepdim=True),
        lambda lib, x: lib.linalg.cross(x, x.flip(0)),
        lambda lib, x: lib.distributions.Normal(x, 2).log_prob(x * x),
    ],
)
def test_idioms_agree_with_pytorch(backend, program):
    assert compare(program, (MATRIX,))


@pytest.mark.parametrize(
    "program",
    [
        lambda lib, x: lib.sum([1, 2]),
        lambda lib, x: lib.cat(x),
        lambda lib, x: lib.cat([x, x.t()]),
        lambda lib, x: lib.stack([x, x[0]]),
        lambda lib, x: x + x.t(),
        lambda lib, x: x + "a",
        lambda lib, x: x @ 2,
        lambda lib, x: x.logical_and(other=2),
        lambda lib, x: x @ x,
        lambda lib, x: x @ x.t().double(),
        lambda lib, x: x.sum(2),
        lambda lib, x: x.sum((0, -2)),
        lambda lib, x: x.sum(1.0),
        lambda lib, x: x.long().mean(),
        lambda lib, x: x.long().add_(0.5),
        lambda lib, x: x[0].add_(x),
        lambda lib, x: x.long() ** -1,
        lambda lib, x: x.long() // 0,
        lambda lib, x: x.bool() - x.bool(),
        lambda lib, x: x[:0].max(),
        lambda lib, x: x[:0].max(0),
        lambda lib, x: x.view(4, -1),
        lambda lib, x: x.expand(4, 3),
        lambda lib, x: x.topk(4),
        lambda lib, x: x.gather(0, x),
        lambda lib, x: x.clamp(),
        lambda lib, x: list(x[0, 0]),
        lambda lib, x: lib.zeros(-1),
        lambda lib, x: lib.zeros(2.0),
        lambda lib, x: lib.zeros(2, colour="red"),
        lambda lib, x: lib.zeros(2, dtype=np.float32),
        lambda lib, x: lib.zeros(2, dtype=lib.int64, requires_grad=True),
        lambda lib, x: lib.full((1,), 300, dtype=lib.uint8),
        lambda lib, x: lib.arange(0, 1, 0),
        lambda lib, x: lib.tensor([[1], [2, 3]]),
        lambda lib, x: lib.tensor("a"),
        lambda lib, x: lib.add(x, x, out=x.long()),
    ],
)
def test_mistakes_raise_what_pytorch_raises(backend, program):
    assert not compare(program, (MATRIX,), gradients=False)


def test_out_receives_the_result(backend):
    def program(library, x):
        fitting, empty, pair = library.zeros(4, 3), library.empty(0), (library.empty(0), library.empty(0).long())
        library.mul(x, 2, out=fitting[1:3])
        assert library.matmul(x, x.t(), out=empty) is empty
        library.max(x, 1, out=pair)
        return fitting, empty, pair, library.ones(2, out=library.zeros(2).int())

    assert compare(program, (MATRIX,), gradients=False)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        minidl.exp(minidl.ones(1, requires_grad=True), out=minidl.ones(1))


def test_limits_agree_with_pytorch():
    for name in FLOATS:
        ours, theirs = minidl.finfo(getattr(minidl, name)), torch.finfo(getattr(torch, name))
        for field in ("bits", "eps", "min", "max", "tiny", "smallest_normal", "resolution", "dtype"):
            assert getattr(ours, field) == getattr(theirs, field)
    for name in INTEGERS:
        ours, theirs = minidl.iinfo(getattr(minidl, name)), torch.iinfo(getattr(torch, name))
        assert (ours.bits, ours.min, ours.max) == (theirs.bits, theirs.min, theirs.max)


def test_from_numpy_and_as_tensor_share_memory_and_tensor_copies():
    array = np.zeros(2, np.float32)
    shared, also_shared, copied = minidl.from_numpy(array), minidl.as_tensor(array), minidl.tensor(array)
    shared.add_(1)
    assert (array.tolist(), also_shared.tolist(), copied.tolist()) == ([1, 1], [1, 1], [0, 0])


def test_empty_tensors_have_the_shape_and_dtype_asked_for(backend):
    like = minidl.empty(2, 3, dtype=minidl.int32)
    for tensor in (like, minidl.empty_like(like), like.new_empty((2, 3)), like.new(2, 3), minidl.IntTensor(2, 3)):
        assert (tensor.shape, tensor.dtype, tensor._backend) == ((2, 3), minidl.int32, backend)


def test_tensor_types_name_their_dtype(backend):
    def program(lib):
        floats = (lib.DoubleTensor, lib.FloatTensor, lib.HalfTensor, lib.BFloat16Tensor)
        others = (lib.LongTensor, lib.ShortTensor, lib.CharTensor, lib.ByteTensor, lib.BoolTensor)
        return [(kind([1, 0]), isinstance(kind([1]), lib.FloatTensor)) for kind in (*floats, *others)]

    assert compare(program, ())
    assert minidl.ones(1).type(minidl.ones(1).long().type()).dtype is minidl.int64


def test_the_default_dtype_decides_what_floats_become():
    minidl.set_default_dtype(minidl.float64)
    try:
        made = [minidl.zeros(1), minidl.tensor([0.5]), minidl.randn(1), minidl.arange(2) / 2, minidl.arange(2).log2()]
        assert {tensor.dtype for tensor in made} == {minidl.get_default_dtype()} == {minidl.float64}
    finally:
        minidl.set_default_dtype(minidl.float32)


def test_variance_is_accurate_far_from_zero(backend):
    values = (1000 + 0.1 * np.random.default_rng(0).standard_normal(4096)).astype(np.float32)
    assert minidl.tensor(values).var().item() == pytest.approx(values.astype(np.float64).var(ddof=1), rel=1e-4)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_16_bit_sums_round_once(backend, name):
    ones = minidl.ones(8192, dtype=convert(minidl, Type(name)))
    assert (ones.sum().item(), ones.cumsum(0)[-1].item(), (ones * 1024).mean().item()) == (8192, 8192, 1024)


def test_autocast_runs_products_in_16_bits(backend):
    x = minidl.ones(2, 2)
    with minidl.autocast(backend.device_type, dtype=minidl.bfloat16):
        products = [x @ x, minidl.addmm(x, x, x), minidl.einsum("ij,jk", x, x)]
        softmax = products[0].softmax(0)
    assert {product.dtype for product in products} == {minidl.bfloat16}
    assert softmax.dtype is (minidl.bfloat16 if backend.device_type == "cpu" else minidl.float32)
