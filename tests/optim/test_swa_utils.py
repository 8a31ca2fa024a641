import pytest
import torch

import minidl
from minidl.optim import swa_utils
from tests.nn.oracle import assert_close, normal, twins

pytestmark = pytest.mark.usefixtures("backend")

AVERAGES = {
    "equal": lambda utils: {},
    "exponential": lambda utils: {"multi_avg_fn": utils.get_ema_multi_avg_fn(0.75)},
    "exponential, with buffers": lambda utils: {"multi_avg_fn": utils.get_ema_multi_avg_fn(0.75), "use_buffers": True},
    "one by one": lambda utils: {"avg_fn": utils.get_ema_avg_fn(0.75), "use_buffers": True},
}


def models():
    return twins(lambda nn: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)))


def averaged_state(library, model, kind, wrap):
    utils, optimizer = library.optim.swa_utils, library.optim.SGD(model.parameters(), 0.5)
    averaged = utils.AveragedModel(model, **AVERAGES[kind](utils))

    @wrap
    def step(input):
        optimizer.zero_grad()
        model(input).sin().mean().backward()
        optimizer.step()
        averaged.update_parameters(model)

    for seed in range(4):
        step(library.tensor(normal(4, 2, 3, 3, seed=seed)))
    return averaged.state_dict()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", AVERAGES)
def test_an_averaged_model_matches_pytorchs(kind, compiled):
    our_model, their_model = models()
    ours = averaged_state(minidl, our_model, kind, minidl.compile if compiled else lambda step: step)
    theirs = averaged_state(torch, their_model, kind, lambda step: step)
    assert list(ours) == list(theirs)
    for name in theirs:
        assert_close(ours[name], theirs[name])


def test_update_bn_matches_pytorch_and_puts_the_settings_back():
    ours, theirs = models()
    for library, model in ((minidl, ours), (torch, theirs)):
        batches = [(library.tensor(normal(4, 2, 3, 3, seed=seed)), None) for seed in range(3)]
        library.optim.swa_utils.update_bn(batches, model.eval())
    assert_close(ours[1].running_var, theirs[1].running_var)
    assert (ours.training, ours[1].momentum) == (False, 0.1)


def test_another_model_is_refused_before_anything_changes():
    averaged = swa_utils.AveragedModel(minidl.nn.Linear(2, 3))
    with pytest.raises(ValueError, match="must have the shapes"):
        averaged.update_parameters(minidl.nn.Linear(2, 1))
    assert averaged.n_averaged.item() == 0
