import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minidl
import minidl.nn.functional as F
from minidl import nn
from tests.nn.oracle import assert_rounded, compare, compare_modules, host, normal

pytestmark = pytest.mark.usefixtures("backend")

IN_PLACE = [
    *[(name, ()) for name in ("ReLU", "ReLU6", "SELU", "SiLU", "Mish", "Hardswish", "Hardsigmoid")],
    *[("LeakyReLU", (0.2,)), ("ELU", (0.7,)), ("CELU", (0.5,)), ("Hardtanh", (-2.0, 3.0)), ("Threshold", (1.0, -4.0))],
]
OTHERS = [
    *[(name, ()) for name in ("Sigmoid", "Tanh", "LogSigmoid", "Softsign", "GELU", "GLU", "PReLU")],
    *[("GELU", ("tanh",)), ("LeakyReLU", (-0.5,)), ("Softplus", (2.0, 5.0)), ("PReLU", (3,))],
    *[("Softmax", (1,)), ("LogSoftmax", (-1,))],
]
KINKS = np.array([0, 1, -1, -2, 3, -3, 6, 2.5, 30, -30, 700, -700.0]).reshape(1, 3, 4)


def tolerance(name):
    return 1e-7 if name == "Hardsigmoid" else 1e-9  # PyTorch's slope is 1 / 6 in float32


@pytest.mark.parametrize(("name", "arguments"), IN_PLACE + OTHERS)
@given(seed=st.integers(0, 3))
def test_values_and_slopes_match_pytorch_at_kinks_and_far_out(name, arguments, seed):
    def activate(F, x):
        return getattr(nn if isinstance(x, minidl.Tensor) else torch.nn, name)(*arguments).double()(x)

    compare(activate, np.concatenate([KINKS, 3 * normal(2, 3, 4, seed=seed)]), tolerance=tolerance(name))


@pytest.mark.parametrize(("name", "arguments"), IN_PLACE)
def test_inplace_writes_the_input_and_keeps_the_gradient(name, arguments):
    def activate(F, x):
        x = x * 1
        assert getattr(nn if isinstance(x, minidl.Tensor) else torch.nn, name)(*arguments, inplace=True)(x) is x
        return x

    compare(activate, 3 * normal(3, 3, 4), tolerance=tolerance(name))


@pytest.mark.parametrize("name", ["gelu", "silu", "mish", "elu", "softplus", "leaky_relu", "hardswish", "logsigmoid"])
def test_second_derivatives_match_pytorch(name):
    compare(lambda F, x: getattr(F, name)(x).sin(), np.append(3 * normal(8), 0.5), order=2)


@pytest.mark.parametrize("name", ["gelu", "silu", "hardswish"])
def test_16_bit_activations_round_once(name):
    input = minidl.tensor(2 * normal(256)).bfloat16()
    assert_rounded(getattr(F, name)(input), getattr(torch.nn.functional, name)(torch.tensor(host(input))))


def test_prelu_trains_its_slopes():
    compare_modules(lambda nn: nn.PReLU(3), normal(2, 3, 4))


@pytest.mark.parametrize(("name", "axes"), [("Dropout", 0), ("Dropout1d", 1), ("Dropout2d", 2), ("Dropout3d", 3)])
def test_dropout_zeroes_its_share_and_scales_the_rest(name, axes):
    minidl.manual_seed(0)
    layer, input = getattr(nn, name)(0.25), minidl.ones(50, 80, *(2,) * axes, requires_grad=True)
    output = layer(input)
    output.sum().backward()
    cells = host(output).reshape(4000, -1)
    assert (cells == cells[:, :1]).all() and set(np.unique(cells)) == {0, np.float32(4 / 3)}
    assert abs((cells == 0).mean() - 0.25) < 4 * np.sqrt(0.25 * 0.75 / 4000)
    assert (host(input.grad) == host(output)).all()
    assert (host(layer(input)) != host(output)).any()
    minidl.manual_seed(0)
    assert (host(layer(input)) == host(output)).all()
    assert layer.eval()(input) is input


def test_dropout_takes_the_ends_of_its_range_and_nothing_beyond():
    input = minidl.ones(8)
    assert host(F.dropout(input, 0.0)).all()
    assert F.dropout(input, 1.0, inplace=True) is input and not host(input).any()
    with pytest.raises(ValueError, match="between 0 and 1"):
        nn.Dropout(1.5)


def test_a_layer_refuses_a_setting_in_its_call():
    with pytest.raises(TypeError, match="inplace is a setting of the layer"):
        nn.ReLU()(minidl.ones(1), inplace=True)


@pytest.mark.parametrize("wrong", [np.ones((1, 1, 1), np.float32), [1.0]], ids=["array", "list"])
@pytest.mark.parametrize(
    ("label", "call"),
    [
        ("input", lambda wrong, x: F.gelu(wrong)),
        ("input", lambda wrong, x: F.softmax(wrong, 0)),
        ("input", lambda wrong, x: F.batch_norm(wrong, None, None)),
        ("input", lambda wrong, x: nn.BatchNorm1d(1)(wrong)),
        ("weight", lambda wrong, x: F.layer_norm(x, (1,), wrong)),
        ("weight", lambda wrong, x: F.conv1d(x, wrong)),
        ("bias", lambda wrong, x: F.conv1d(x, x, wrong)),
        ("bias", lambda wrong, x: F.linear(x, x[0], wrong)),
    ],
)
def test_what_is_no_tensor_is_named(wrong, label, call):
    with pytest.raises(TypeError, match=f"'{label}' must be a Tensor"):
        call(wrong, minidl.ones(1, 1, 1))
