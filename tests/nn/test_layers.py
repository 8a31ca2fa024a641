import inspect

import numpy as np
import pytest
import torch

import minidl
from minidl import nn
from tests.nn.oracle import compare, compare_modules, normal

IMAGE = (2, 4, 6, 6)
LAYERS = [
    ("Linear", (6, 3), IMAGE),
    ("Linear", (6, 3, False), (6,)),
    ("Linear", (6, 3), (0, 6)),
    ("Identity", (1, 2), IMAGE),
    ("Flatten", (), IMAGE),
    ("Flatten", (), (0, 2, 3)),
    ("Unflatten", (1, (2, 2)), IMAGE),
    ("PixelShuffle", (2,), IMAGE),
    ("PixelUnshuffle", (2,), IMAGE),
    ("ChannelShuffle", (2,), IMAGE),
    ("Unfold", (2,), IMAGE),
    ("Fold", ((3, 4), 2), (2, 8, 6)),
    ("Upsample", (None, 2, "bilinear"), IMAGE),
    ("UpsamplingNearest2d", (None, 2), IMAGE),
    ("UpsamplingBilinear2d", ((7, 9),), IMAGE),
    *[
        (f"{kind}{rank}d", arguments, (2, 2, *(4,) * rank))
        for rank in (1, 2, 3)
        for kind, arguments in {
            "MaxPool": (2,),
            "AvgPool": (2,),
            "AdaptiveAvgPool": (1,),
            "AdaptiveMaxPool": (2,),
            "ZeroPad": (1,),
            "ConstantPad": ((1, 2) * rank, 3.0),
            "ReflectionPad": (2,),
            "ReplicationPad": (2,),
            "CircularPad": (2,),
        }.items()
    ],
]


@pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS, ids=[layer[0] for layer in LAYERS])
def test_layer_matches_pytorch(backend, name, arguments, shape):
    compare_modules(lambda nn: getattr(nn, name)(*arguments), normal(*shape))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_unpool_layers_match_pytorch(backend, rank):
    indices = np.broadcast_to(2 * np.arange(2**rank).reshape((2,) * rank), (1, 2, *(2,) * rank)).copy()
    compare_modules(lambda nn: getattr(nn, f"MaxUnpool{rank}d")(2), normal(*indices.shape), indices)


@pytest.mark.parametrize("options", [{}, {"padding_idx": -3}, {"max_norm": 1.5}])
def test_embedding_matches_pytorch(backend, options):
    compare_modules(lambda nn: nn.Embedding(5, 3, **options), np.array([[0, 2, 2], [4, 0, 1]]))


def test_a_pretrained_embedding_is_frozen(backend):
    layer = nn.Embedding.from_pretrained(minidl.eye(3))
    assert layer(minidl.tensor([2])).tolist() == [[0, 0, 1]] and not layer.weight.requires_grad


@pytest.mark.parametrize("classes", [-1, 6])
def test_one_hot_matches_pytorch(backend, classes):
    compare(lambda F, x: F.one_hot(x, classes), np.array([[0, 3], [2, 2]]))


def public_callables():
    for path in ("nn", "nn.functional", "nn.init", "nn.utils", "optim", "optim.lr_scheduler"):
        ours, theirs = minidl, torch
        for part in path.split("."):
            ours, theirs = getattr(ours, part), getattr(theirs, part)
        for name in ours.__all__:
            if callable(getattr(ours, name)):
                yield pytest.param(getattr(ours, name), getattr(theirs, name), id=f"{path}.{name}")


@pytest.mark.parametrize(("ours", "theirs"), list(public_callables()))
def test_positional_arguments_and_defaults_are_pytorchs(ours, theirs):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        taken = (one for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD)
        return [(one.name, one.default.__name__ if inspect.isfunction(one.default) else one.default) for one in taken]

    if not inspect.isbuiltin(theirs) and positional(theirs):
        shared = [pair for pair in zip(positional(ours), positional(theirs), strict=False) if pair[1][0][0] != "_"]
        assert shared and all(mine == wanted for mine, wanted in shared)
