import re

import pytest

import minidl
from minidl import nn
from minidl.autograd import Function, anomaly, detect_anomaly, set_detect_anomaly
from minidl.utils.checkpoint import checkpoint
from tests.tracing.twins import is_replayed


class Careless(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0 / 0


def in_backward(x):
    y = (x * 0).sqrt()  # here
    return y * 0


def in_forward(x):
    y = (-x).log()  # here
    z = minidl.zeros(2, 2)
    z[0] = y.flip(0) + 1
    return nn.functional.mse_loss(z.T.softmax(1), minidl.ones(2, 2))


def in_a_composite(x):
    y = nn.functional.layer_norm(x * 0, [2], eps=0)  # here
    return y.square()


def in_a_composites_backward(x):
    y = minidl.tracing.composite(minidl.sqrt)(x * 0)  # here
    return y * 0


def in_a_function(x):
    y = Careless.apply(x)  # here
    return y + 1


def after_a_discarded_nan(x):
    y = minidl.where(x > 9, (-x).log(), x * 0)
    z = y.sqrt()  # here
    return z * 0


def under_a_checkpoint(x):
    return checkpoint(in_backward, x)


def step(model, x, **options):
    model(x).sum().backward(**options)


def step_with_detection(model, x):
    with detect_anomaly():
        step(model, x)


def leaf():
    return minidl.tensor([1.0, 2.0], requires_grad=True)


def named_line(error):
    return re.findall(r"line \d+, in \w+\n *(.*)", str(error.value))[-1]


RUNS = {
    "eager": step_with_detection,
    "compiled": lambda model, x: step_with_detection(minidl.compile(model), x),
    "inside_compiled": lambda model, x: minidl.compile(step_with_detection)(model, x),
}
MODELS = [in_backward, in_forward, in_a_composite, in_a_composites_backward, in_a_function, after_a_discarded_nan]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("model", [*MODELS, under_a_checkpoint])
def test_the_error_ends_with_the_line_that_made_the_nan(backend, model, run):
    with pytest.raises(RuntimeError, match="returned nan values") as error:
        RUNS[run](model, leaf())
    assert named_line(error).endswith("# here") and not minidl.is_anomaly_enabled()
    assert ("forward pass had NaN" in str(error.value)) == (model in (in_forward, in_a_composite))


def test_a_composite_answers_for_its_parts_when_its_backward_is_recorded():
    with pytest.raises(RuntimeError) as error, detect_anomaly():
        step(in_a_composites_backward, leaf(), create_graph=True)
    assert named_line(error).endswith("# here")


def test_a_step_that_is_replayed_already_is_checked_too_and_replayed_again_afterwards():
    x = leaf()

    @minidl.compile
    def compiled():
        x.grad = None
        in_backward(x).sum().backward()

    for _ in range(3):
        compiled()
    with set_detect_anomaly(True), pytest.raises(RuntimeError, match="# here"):
        compiled()
    compiled()
    assert is_replayed(compiled) and x.grad.isnan().all()


@pytest.mark.parametrize("run", RUNS)
def test_a_sound_step_gives_the_same_gradients(run):
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8, 1))
    images = minidl.randn(3, 1, 3, 3, dtype=minidl.float64)
    step(model.double(), images)
    expected = model[0].weight.grad
    model.zero_grad()
    RUNS[run](model, images)
    assert minidl.allclose(model[0].weight.grad, expected, rtol=1e-12, atol=1e-14)


def test_any_other_error_in_backward_gets_its_forward_line():
    with pytest.raises(RuntimeError, match="inplace") as error, detect_anomaly(check_nan=False):
        y = in_backward(leaf()).exp()  # changed
        y.add_(1).sum().backward()
    assert "# changed" in error.value.__notes__[0]
    with detect_anomaly(check_nan=False):
        step(in_backward, leaf())


def test_a_plain_call_lasts_and_nothing_is_done_while_it_is_off(monkeypatch):
    restore = set_detect_anomaly(True)
    with restore:
        assert minidl.is_anomaly_enabled() and minidl.is_anomaly_check_nan_enabled()
    monkeypatch.delattr(anomaly, "_has_values")  # with which all its work starts
    for model in MODELS:
        step(model, x := leaf())
        assert x.grad.isnan().any()
