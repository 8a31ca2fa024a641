import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minidl
import minidl.nn.functional as F
from tests.nn.oracle import assert_rounded, compare, compare_modules, host, normal
from tests.versions import mended_in_pytorch

pytestmark = pytest.mark.usefixtures("backend")

REDUCTIONS = st.sampled_from(["mean", "sum", "none"])
SHAPES = st.sampled_from([(6, 5), (2, 5, 3, 2), (5,)])


def probabilities(*shape, seed=0):
    return 1 / (1 + np.exp(normal(*shape, seed=seed)))


def classes(shape):
    return np.asarray(np.random.default_rng(0).integers(0, 5, (*shape[:1], *shape[2:]) if shape[1:] else ()))


@given(shape=SHAPES, reduction=REDUCTIONS, weighted=st.booleans(), smoothing=st.sampled_from([0, 0.2]), data=st.data())
def test_cross_entropy_matches_pytorch(shape, reduction, weighted, smoothing, data):
    soft, order = data.draw(st.booleans()), data.draw(st.integers(1, 2))
    options = {"ignore_index": -100 if soft else data.draw(st.sampled_from([-100, 1])), "reduction": reduction}

    def loss(F, x, target, weight):
        return F.cross_entropy(x, target, weight.detach() if weighted else None, label_smoothing=smoothing, **options)

    compare(loss, normal(*shape), probabilities(*shape) if soft else classes(shape), probabilities(5), order=order)


@given(shape=SHAPES, reduction=REDUCTIONS, weighted=st.booleans())
def test_nll_loss_matches_pytorch(shape, reduction, weighted):
    def loss(F, x, target, weight):
        return F.nll_loss(x, target, weight.detach() if weighted else None, ignore_index=1, reduction=reduction)

    compare(loss, normal(*shape), classes(shape), probabilities(5))


@pytest.mark.parametrize(
    ("logits", "target"),
    [
        ([[1e4, -1e4, 0], [1e4, 1e4, -1e4]], [1, 0]),
        ([[1, 2, 3], [4, 5, 6]], [-100, -100]),
        ([[1, -np.inf, 3], [4, 5, 6]], [0, -100]),
        (np.zeros((0, 3)), []),
    ],
    ids=["huge logits", "all ignored", "masked class", "empty batch"],
)
def test_cross_entropy_at_the_edges(logits, target):
    arrays = np.array(logits, np.float32), np.array(target, np.int64)
    compare(lambda F, x, y: F.cross_entropy(x, y), *arrays, tolerance=4 * 2.0**-24)


@pytest.mark.parametrize("target", [3, -1, 2**40])
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss, lambda x, y: F.one_hot(y, 3).sum()])
def test_a_class_out_of_range_is_an_error(loss, target):
    with pytest.raises(IndexError):
        loss(minidl.zeros(2, 3), minidl.tensor([0, target])).item()


def test_autocast_gives_a_float32_loss(backend):
    logits, target = minidl.tensor(normal(64, 5)).bfloat16(), classes((64, 5))
    with minidl.autocast(backend.device_type, dtype=minidl.bfloat16):
        loss = F.cross_entropy(logits, minidl.tensor(target))
    assert loss.dtype is minidl.float32
    assert_rounded(loss, torch.nn.functional.cross_entropy(torch.tensor(host(logits)), torch.tensor(target)), terms=64)


def test_a_long_16_bit_mean_is_summed_in_float32():
    ones = minidl.ones(300_000, dtype=minidl.float16)
    assert F.mse_loss(ones * 3, ones).item() == 4


LOSSES = {
    "l1_loss": {},
    "mse_loss": {},
    "smooth_l1_loss": {"beta": 0.3},
    "huber_loss": {"delta": 0.3},
    "kl_div": {"log_target": True},
    "binary_cross_entropy": {},
    "binary_cross_entropy_with_logits": {},
}


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("name", LOSSES)
@given(reduction=REDUCTIONS)
def test_elementwise_losses_match_pytorch(name, reduction):
    def loss(F, x, y):
        return getattr(F, name)(x, y, reduction=reduction, **LOSSES[name])

    compare(loss, probabilities(4, 5), probabilities(4, 5, seed=1))


def test_binary_losses_stay_finite_at_the_ends():
    target = np.array([0, 1, 1, 0, 1.0])
    compare(lambda F, x, y: F.binary_cross_entropy(x, y.detach()), np.array([0, 0, 1, 1, 0.5]), target, tolerance=1e-7)
    compare(lambda F, x, y: F.binary_cross_entropy_with_logits(x, y), np.array([-1e4, -1e4, 1e4, 1e4, 0]), target)


def test_kl_div_takes_targets_of_zero():
    compare(
        lambda F, x, y: F.kl_div(x, y.detach(), reduction="batchmean"), normal(2, 2), np.array([[0, 1], [0.3, 0.7]])
    )


def weights(nn):
    return (minidl if nn is minidl.nn else torch).tensor([0.5, 1, 2, 3, 4])


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize(
    ("build", "others"),
    [
        (lambda nn: nn.CrossEntropyLoss(weights(nn), ignore_index=1, label_smoothing=0.2), "classes"),
        (lambda nn: nn.NLLLoss(reduce=False), "classes"),
        (lambda nn: nn.MSELoss(size_average=False), 1),
        (lambda nn: nn.L1Loss(), 1),
        (lambda nn: nn.SmoothL1Loss(beta=0), 1),
        (lambda nn: nn.HuberLoss(delta=0.3), 1),
        (lambda nn: nn.KLDivLoss(reduction="batchmean"), 1),
        (lambda nn: nn.BCELoss(weights(nn)), 1),
        (lambda nn: nn.BCEWithLogitsLoss(weights(nn), pos_weight=weights(nn)), 1),
        (lambda nn: nn.TripletMarginLoss(0.2, swap=True), 2),
        (lambda nn: nn.CosineSimilarity(), 1),
        (lambda nn: nn.PairwiseDistance(3, keepdim=True), 1),
    ],
)
def test_loss_layers_match_pytorch(build, others):
    others = [classes((6, 5))] if others == "classes" else [probabilities(6, 5, seed=1 + at) for at in range(others)]
    compare_modules(build, probabilities(6, 5), *others)


@pytest.mark.parametrize(("name", "shape"), [("MarginRankingLoss", (6,)), ("CosineEmbeddingLoss", (6, 5))])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_losses_on_pairs_match_pytorch(name, shape, reduction):
    arrays = normal(*shape), normal(*shape, seed=1), np.array([1, -1, -1, 1, -1, -1])
    compare_modules(lambda nn: getattr(nn, name)(0.1, reduction=reduction), *arrays)


@mended_in_pytorch
def test_an_integer_input_is_compared_in_the_targets_dtype():
    compare(lambda F, x, y: F.mse_loss(x, y), np.arange(4), normal(4))


def test_a_subclass_of_pytorchs_private_base_keeps_its_weight_as_a_buffer():
    layer = minidl.nn.modules.loss._WeightedLoss(minidl.ones(3), reduction="sum")
    assert (list(layer.state_dict()), layer.reduction) == (["weight"], "sum")


def test_normalize_matches_pytorch_on_a_zero_vector_too():
    compare(lambda F, x: F.normalize(x, eps=1e-3), np.concatenate([normal(2, 4), np.zeros((1, 4))]))


def test_broadcasting_a_target_warns():
    with pytest.warns(UserWarning, match="will be broadcast"):
        F.mse_loss(minidl.zeros(3, 1), minidl.zeros(3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, y: F.cross_entropy(x, y[:1]), ValueError, r"needs a target of \(2,\)"),
        (lambda x, y: F.cross_entropy(x, y.float()), RuntimeError, "must be int64"),
        (lambda x, y: F.cross_entropy(x, y, x[0, :2]), RuntimeError, "each of 3 classes"),
        (lambda x, y: F.cross_entropy(x, y, label_smoothing=2), RuntimeError, "between 0 and 1"),
        (lambda x, y: F.cross_entropy(x, y, reduction="average"), ValueError, "reduction must be one of"),
        (lambda x, y: F.binary_cross_entropy(x, x[0]), ValueError, "differs from the input's"),
        (lambda x, y: F.binary_cross_entropy(x.cpu() + 2, x.cpu()), RuntimeError, "between 0 and 1"),
        (lambda x, y: F.binary_cross_entropy(x.cpu(), x.cpu() + 255), RuntimeError, "all of target"),
        (lambda x, y: F.binary_cross_entropy(x[:, :1], x[:, :1], x[:, 0]), RuntimeError, "weight must broadcast"),
        (
            lambda x, y: F.binary_cross_entropy_with_logits(x[:, :1], x[:, :1], pos_weight=x[:, 0]),
            RuntimeError,
            r"pos_weight must broadcast to the input's shape \(2, 1\)",
        ),
        (lambda x, y: F.triplet_margin_loss(x, x[0], x), RuntimeError, "one rank"),
        (lambda x, y: F.margin_ranking_loss(x, x, y), RuntimeError, "one rank"),
        (lambda x, y: F.cosine_embedding_loss(x, x, y[:, None]), RuntimeError, r"takes \[N, D\]"),
        (lambda x, y: minidl.nn.CrossEntropyLoss(x, y), TypeError, "make a loss layer first"),
        (lambda x, y: minidl.nn.MSELoss(weight=x), TypeError, "weight"),
        (lambda x, y: minidl.nn.MSELoss()(x, x, reduction="none"), TypeError, "reduction"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(minidl.zeros(2, 3), minidl.tensor([0, 1]))
