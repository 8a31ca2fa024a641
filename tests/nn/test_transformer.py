import numpy as np
import pytest
import torch

import minidl
from minidl import nn
from tests.nn.oracle import assert_close, derivatives, leaves, normal, twins
from tests.tracing.twins import is_replayed

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

FUTURE = np.triu(np.ones((5, 5), bool), 1)
PADDING = np.arange(5) >= np.array([[5], [3]])
CASES = {
    "plain": ({}, (5, 2, 8), {}),
    "norm_first": (dict(norm_first=True, activation="gelu", layer_norm_eps=0.1), (5, 2, 8), dict(mask=normal(5, 5))),
    "padded": (dict(batch_first=True, bias=False), (2, 5, 8), dict(mask=FUTURE, src_key_padding_mask=PADDING)),
    "causal": ({}, (5, 2, 8), dict(mask=FUTURE, is_causal=True)),
    "unbatched": (dict(activation=lambda x: x.tanh()), (5, 8), dict(src_key_padding_mask=PADDING[1])),
}


def encoder(nn, dropout=0.0, **settings):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, dropout, **settings), 2, nn.LayerNorm(8))


@pytest.mark.parametrize("settings, shape, options", CASES.values(), ids=CASES)
def test_outputs_and_gradients_match_pytorch(settings, shape, options):
    results = []
    for library, model in zip((minidl, torch), twins(lambda nn: encoder(nn, **settings)), strict=True):
        (source,) = leaves(library, [normal(*shape)])
        given = {name: library.tensor(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
        results.append(derivatives(library, (model(source, **given),), [source, *model.parameters()], 1))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("padding", [PADDING, PADDING[:, ::-1].copy()], ids=["trailing", "leading"])
@pytest.mark.parametrize("mode", ["no_grad", "enable_grad"])
@pytest.mark.parametrize("settings", [{}, {"norm_first": True}, {"bias": False}, {"activation": "gelu"}], ids=str)
def test_padded_positions_match_pytorchs_in_inference(settings, mode, padding):
    results = []
    for library, model in zip(
        (minidl, torch), twins(lambda nn: encoder(nn, batch_first=True, **settings)), strict=True
    ):
        with getattr(library, mode)():
            results.append(model.eval()(library.tensor(normal(2, 5, 8)), src_key_padding_mask=library.tensor(padding)))
    assert_close(*results)


def test_modules_and_state_have_pytorchs_names_and_order():
    ours, theirs = (encoder(nn, activation=nn.PReLU()) for nn in (minidl.nn, torch.nn))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_modules())) == list(dict(theirs.named_modules()))
    assert len(list(ours.parameters())) == len(ours.state_dict())  # the copies share none


def test_dropout_acts_on_both_branches_in_training_only():
    layer, x = nn.TransformerEncoderLayer(8, 2, 12, dropout=1.0, norm_first=True), minidl.randn(5, 2, 8)
    assert minidl.equal(layer(x), x) and (layer.eval()(x) != x).all()


def test_a_compiled_step_is_replayed_with_eagers_losses(backend):
    def losses(compile):
        minidl.manual_seed(0)
        model, mask = encoder(nn, 0.1, activation="gelu"), minidl.tensor(FUTURE)
        optimizer = minidl.optim.SGD(model.parameters(), 0.1)

        @compile
        def step(x, padding):
            optimizer.zero_grad()
            loss = (model(x, mask, padding) - x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, [step(minidl.randn(5, 2, 8), minidl.tensor(PADDING)).item() for _ in range(4)]

    (step, found), (_, expected) = losses(minidl.compile), losses(lambda step: step)
    assert is_replayed(step), minidl.tracing.explain(step)
    np.testing.assert_allclose(found, expected, rtol=80 * 2.0**-24)  # a mean of 80


def test_bad_arguments_are_named():
    with pytest.raises(RuntimeError, match="activation must be 'relu', 'gelu' or a function, got 'silu'"):
        nn.TransformerEncoderLayer(8, 2, activation="silu")
    with pytest.raises(ValueError, match="num_layers must be 0 or more, got -1"):
        nn.TransformerEncoder(nn.Identity(), -1)
