"""Layers that keep state, cache tables or call hooks give the same training steps compiled as in eager mode."""

import pytest

import minidl
from minidl import nn
from tests.nn.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("backend")


def hooked():
    layer = nn.Conv2d(2, 2, 1)
    layer.register_forward_hook(lambda module, args, output: output * 2)
    layer.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3,))
    return layer


LAYERS = {
    "cumulative batch norm": lambda: nn.BatchNorm2d(2, momentum=None),
    "dropout": lambda: nn.Dropout(inplace=True),
    "bilinear": lambda: nn.Upsample((13, 11), mode="bilinear"),
    "uneven average": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "uneven max": lambda: nn.AdaptiveMaxPool2d(4),
    "hooks": hooked,
    "weight norm": lambda: nn.utils.weight_norm(nn.Conv2d(2, 2, 1)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Conv2d(2, 2, 1)),
    "parametrized": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 2, 1)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_compiled_steps_match_eager_ones_across_modes(layer):
    def run(wrap):
        minidl.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 2, 1), LAYERS[layer]()).double()
        optimizer = minidl.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(input):
            optimizer.zero_grad()
            loss = model(input).sin().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        losses = []
        for seed, training in enumerate([True, True, True, False, False, True]):
            model.train(training)
            losses.append(step(minidl.tensor(normal(3, 2, 6, 7, seed=seed))))
        return [*losses, *model.state_dict().values()]

    for compiled, eager in zip(run(minidl.compile), run(lambda step: step), strict=True):
        assert_close(compiled, eager)
