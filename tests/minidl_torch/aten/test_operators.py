"""Each operator in the table against PyTorch's own, forward and backward."""

import math

import pytest
import torch
from torch.nn import functional as F

from minidl_torch.aten import why_unsupported
from tests.minidl_torch.aten.shadow import Shadow, graph_of_call, run_graph

aten = torch.ops.aten
NAN, INF = math.nan, math.inf
IMAGES, VOLUMES = (2, 4, 7, 6), (2, 2, 5, 4, 6)


def index(*values):
    return torch.tensor(values)


def frozen_batch_norm(x, weight, bias):
    mean, variance = bias.detach() * 0.5, weight.detach().exp()
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, 0.1, 1e-3)[0]


def batch_norm(x, weight, bias):
    mean, variance = bias.detach() * 0.5, weight.detach().exp()
    return aten._native_batch_norm_legit_functional(x, weight, bias, mean, variance, True, 0.3, 1e-3)[0]


# A function, and the shapes of its arguments.
CASES = {
    "conv1d": (lambda x, w: F.conv1d(x, w, None, 2, 1, 2), (2, 3, 9), (4, 3, 3)),
    "grouped conv2d": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 0), groups=2), IMAGES, (6, 2, 3, 2), (6,)),
    "conv3d": (lambda x, w: F.conv3d(x, w, padding=1), VOLUMES, (3, 2, 3, 1, 2)),
    "transposed conv": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1, 2), IMAGES, (4, 3, 3, 3), (6,)),
    "conv of no images": (F.conv2d, (0, 2, 4, 4), (3, 2, 3, 3)),
    "linear": (F.linear, (2, 3, 4), (5, 4), (5,)),
    "products": (lambda a, b, v: ((a @ b)[0] @ v) @ v[:3], (2, 3, 4), (2, 4, 5), (5,)),
    "scaled product": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=2), (3, 1), (2, 3, 4), (2, 4, 5)),
    "ignored addend": (lambda a: torch.addmm(torch.full_like(a, NAN), a, a, beta=0), (3, 3)),
    "batch norm": (batch_norm, IMAGES, (4,), (4,)),
    "frozen batch norm": (frozen_batch_norm, IMAGES, (4,), (4,)),
    "plain batch norm": (lambda x: aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5)[0], (6, 3)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (7, 6), w, b) + F.layer_norm(x, (6,)), IMAGES, (7, 6), (7, 6)),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b) + F.group_norm(x, 4), IMAGES, (4,), (4,)),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGES),
    "max pool with ties": (lambda x: F.max_pool2d(x + (x.round() - x).detach(), (2, 3), 1, 0, (2, 1)), (4, 7, 6)),
    "max pool 3d": (lambda x: F.max_pool3d(x, 2, 1), VOLUMES),
    "average pool": (lambda x: F.avg_pool2d(F.avg_pool2d(x, 3, 1, 1, True, False), 2), IMAGES),
    "adaptive pools": (lambda x: F.adaptive_avg_pool2d(x, (3, 4)) + F.adaptive_max_pool2d(x, (3, 4)), IMAGES),
    "softmax": (lambda x: x.softmax(1) + x.log_softmax(-1), IMAGES),
    "masked softmax": (lambda x: aten._safe_softmax(x.masked_fill(index(True, False)[:, None], -INF), -1), (2, 5)),
    "cross entropy": (lambda x: F.cross_entropy(x, index(1, -100, 4), x.detach()[0].exp()), (3, 5)),
    "pixel losses": (
        lambda x: F.nll_loss(x, torch.arange(84).view(2, 7, 6) % 4, ignore_index=2, reduction="none"),
        IMAGES,
    ),
    "all targets ignored": (lambda x: F.nll_loss(x, index(0, 0), ignore_index=0), (2, 3)),
    "distances": (lambda a, b: F.mse_loss(a, b) + F.smooth_l1_loss(a, b, beta=0.5) + F.huber_loss(a, b), (9,), (9,)),
    "logistic loss": (lambda a, b: F.binary_cross_entropy_with_logits(a, b.detach().sigmoid()), (9,), (9,)),
    "slices": (lambda x: torch.cat([x[1, :, 1::2], x[0, :, -2:], x[0, :, 5:2]], 1).flip(0).roll(2, -1), IMAGES),
    "splits": (lambda x: torch.stack(x.split([1, 3], 1)[1].chunk(2)[0].unbind(-1)[1:], 2).repeat(2, 1, 1, 1), IMAGES),
    "writes to slices": (
        lambda x, y: x.slice_scatter(y, 0, 1, 3).slice_scatter(y, 0, step=3).select_scatter(y[0], 0, -1),
        (5, 3),
        (2, 3),
    ),
    "padding": (
        lambda x: F.pad(F.pad(F.pad(x, (1, -2), value=3), (1, 2, 2, 0), "reflect"), (0, 2, 1, 1), "replicate"),
        IMAGES,
    ),
    "patches": (lambda x: F.fold(F.unfold(x, 2, stride=2), (7, 6), 2, stride=2).unfold(2, 3, 2), IMAGES),
    "shuffles": (lambda x: F.pixel_shuffle(F.channel_shuffle(x, 2), 2), IMAGES),
    "repeated indices": (lambda x: x[:, index(0, -1, 0)[:, None], :, index(2, 2)], IMAGES),
    "gather": (lambda x: x.gather(1, index([0, 0], [2, 1])).index_select(0, index(1, 1, 0)), (2, 3)),
    "embedding": (lambda w: F.embedding(index([1, 3], [1, 0]), w, padding_idx=3), (4, 5)),
    "statistics": (lambda x: sum(torch.var_mean(x, (1, 2))) + x.std((1, 2)) + x.norm(dim=(1, 2)) + x.mean(), IMAGES),
    "extremes": (lambda x: x.amax((0, 1)) + x.min(0).values[0] + x.logsumexp((0, 1)), IMAGES),
    "promotion": (lambda x: x * torch.tensor(1.5, dtype=torch.float64) + torch.arange(3) / 2 - (x > 0) * 2, (3,)),
    "arithmetic": (
        lambda a, b: (2 - a) / b.exp() + a.abs() ** 1.5 + a.lerp(b, 0.3) + a.add(b, alpha=2) % 3,
        (9,),
        (9,),
    ),
    "gates": (lambda x, w: F.glu(F.prelu(x, w)), IMAGES, (4,)),
}

ACTIVATIONS = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu")},
    **{name: getattr(F, name) for name in ("mish", "hardswish", "hardsigmoid", "softplus", "sigmoid", "tanh")},
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "in-place elu": lambda x: F.elu(x * 1, 0.5, inplace=True),
    "threshold": lambda x: F.threshold(x, 3, -1),
    "clamp": lambda x: x.clamp(-3, 6).maximum(x.flip(0)),
}


def assert_shadowed(function, *arguments):
    with Shadow() as shadow:
        result = function(*arguments)
        result.backward(torch.linspace(-1, 2, result.numel(), dtype=result.dtype).view(result.shape))
    assert shadow.checked
    assert not shadow.refused


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_an_operator_and_its_gradient_agree_with_pytorch(name, dtype):
    function, *shapes = CASES[name]
    torch.manual_seed(0)
    assert_shadowed(function, *(torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_agrees_with_pytorch_at_its_corners(name):
    values = [-30, -6, -3, -1, -0.25, 0, 0.5, 1, 3, 6, 30]
    assert_shadowed(ACTIVATIONS[name], torch.tensor(values, requires_grad=True))


@pytest.mark.parametrize(
    "function", [F.relu, F.leaky_relu, torch.abs, torch.amax, lambda x: F.max_pool2d(x.view(1, 2, 3), 2, 1)]
)
def test_nan_and_ties_get_pytorchs_gradient(function):
    assert_shadowed(function, torch.tensor([2, 2, NAN, -INF, 0, 2], requires_grad=True))


def called(target, *args, **kwargs):
    return graph_of_call(target, args, kwargs, target(*args, **kwargs))


@pytest.mark.parametrize(
    ("target", "args", "reason"),
    [
        (aten.abs.default, [torch.ones(2, dtype=torch.complex64)], "minidl has no torch.complex64"),
        (aten.mm.default, [torch.ones(2, 2, dtype=torch.int64)] * 2, "got int64"),
        (aten.index.Tensor, [torch.ones(2), [index(True, False)]], "needs a tensor's values"),
        (aten.as_strided.default, [torch.ones(4), [2], [2]], "how a tensor lies in memory"),
        (aten.lgamma.default, [torch.ones(2)], "no such operator"),
        (aten.mul.Tensor, [torch.ones(2, device="meta"), torch.tensor(2.0)], "on cpu and meta"),
    ],
)
def test_what_minidl_lacks_is_refused_with_a_reason(target, args, reason):
    assert reason in why_unsupported(called(target, *args)[1])


def test_a_result_of_another_dtype_than_promised_is_refused():
    _, node, _ = graph_of_call(aten.relu.default, [torch.ones(2)], {}, torch.ones(2, dtype=torch.float64))
    assert "would be float32 (2,), and PyTorch's is float64" in why_unsupported(node)


@pytest.mark.parametrize(
    ("target", "args"),
    [
        (aten.embedding.default, lambda bad: (torch.ones(3, 2), bad)),
        (aten.index.Tensor, lambda bad: (torch.ones(3), [bad])),
        (aten.gather.default, lambda bad: (torch.ones(3), 0, bad)),
        (aten.nll_loss_forward.default, lambda bad: (torch.ones(1, 3), bad, torch.ones(3), 1, -100)),
    ],
)
def test_an_index_out_of_range_raises(target, args):
    gm, _, inputs = called(target, *args(positions := index(0)))
    positions.fill_(3)
    with pytest.raises(IndexError):
        run_graph(gm, inputs)


@pytest.mark.parametrize(
    ("target", "settings", "mean", "deviation"),
    [
        (aten.rand_like.default, (), 0.5, 12**-0.5),
        (aten.randn_like.default, (), 0, 1),
        (aten.uniform.default, (-1, 5), 2, 3**0.5),
        (aten.normal_functional.default, (3, 2), 3, 2),
        (aten.bernoulli.p, (0.2,), 0.2, 0.4),
        (aten.native_dropout.default, (0.2, True), 1, 0.5),
    ],
)
def test_random_operators_have_pytorchs_distribution_and_follow_its_seed(target, settings, mean, deviation):
    count = 20_000
    gm, _, inputs = called(target, torch.ones(count), *settings)
    torch.manual_seed(0)
    first, second = run_graph(gm, inputs)[0], run_graph(gm, inputs)[0]
    torch.manual_seed(0)
    assert torch.equal(run_graph(gm, inputs)[0], first)
    assert not torch.equal(first, second)
    five_sigma = 5 * deviation / count**0.5
    assert abs(first.mean() - mean) < five_sigma
    assert abs(first.std() - deviation) < five_sigma
