import weakref

import pytest

import minidl
from minidl import nn
from minidl.utils.checkpoint import checkpoint, checkpoint_sequential
from tests.nn.oracle import assert_close, derivatives, normal

pytestmark = pytest.mark.usefixtures("backend")


def plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


def network():
    minidl.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.SiLU(), nn.Dropout(), nn.Conv2d(3, 2, 1)).double()


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_derivatives_and_random_draws_are_those_of_the_plain_call(input_needs_grad, order):
    def results(call):
        model, input = network(), minidl.tensor(normal(2, 2, 4, 4), requires_grad=input_needs_grad)
        outside = model[0].bias.exp()

        def block(x, scale):
            y = call(model, x[:, :, 1:]) * scale * outside.sum()
            return {"y": y, "same": x, "class": y.argmax(), "unused": y.cos()}

        output = call(block, input * 2, scale=3)
        found = derivatives(minidl, (output["y"], output["same"].sin()), [input, *model.parameters()], order)
        return [*found, output["class"], minidl.rand(2)]

    for ours, expected in zip(results(checkpoint), results(plainly), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("wrap", [lambda step: step, minidl.compile], ids=["eager", "compiled"])
def test_segments_fill_the_same_gradients(wrap):
    def gradients(run):
        model = network()
        wrap(lambda x: run(model, x).sin().sum().backward())(minidl.tensor(normal(2, 2, 4, 4)))
        return [parameter.grad for parameter in model.parameters()]

    segmented = gradients(lambda model, x: checkpoint_sequential(model, 2, x))
    for ours, expected in zip(segmented, gradients(plainly), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize(("call", "kept"), [(plainly, True), (checkpoint, False)])
def test_what_the_function_saved_is_freed_at_once(call, kept):
    inner = []

    def function(x):
        y = x * x
        inner.append(weakref.ref(y._storage))
        return y.sin()

    output = call(function, minidl.ones(3, requires_grad=True))
    assert output.requires_grad and (inner[0]() is not None) == kept


def test_the_second_call_runs_under_the_autocast_of_the_first(backend):
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    with minidl.autocast(backend.device_type, minidl.bfloat16):
        output = checkpoint(layer, minidl.ones(2))
    output.sum().backward()
    assert seen == [minidl.bfloat16] * 2


def test_an_argument_that_was_changed_since_is_an_error():
    input = minidl.ones(2)
    output = checkpoint(nn.Linear(2, 1), input)
    input += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()
