"""Bad values raise PyTorch's error, eagerly and compiled, whoever wrote the backend."""

import math
import re

import pytest
import torch

import minidl
from minidl.core.backend import Interpreter
from minidl.core.primitives import Check
from minidl.core.registry import use_backend
from minidl.numpy_backend import NumpyBackend


@pytest.fixture(autouse=True)
def pytorch_validates(monkeypatch):
    """A first `torch.compile` turns this off for the whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


def gradient(lib, loss, *shape):
    x = lib.full(shape, 0.5, requires_grad=True)
    return lib.autograd.grad(loss(lib.nn.functional, x), x)[0]


def sixes(lib):
    return lib.full((2,), 6)


# A function of the library and a tensor, a good and a bad value for that tensor's last element, and the message.
CASES = {
    "cross_entropy": (lambda lib, t: lib.nn.functional.cross_entropy(lib.ones(2, 3), t), -100, 3, "target.* 0 to 2"),
    "its gradient": (lambda lib, t: gradient(lib, lambda F, x: F.cross_entropy(x, t), 2, 3), 2, -1, "ignore_index"),
    "nll_loss": (
        lambda lib, t: gradient(lib, lambda F, x: F.nll_loss(x, t, lib.ones(3)), 2, 3),
        0,
        9,
        "nll_loss: target",
    ),
    "bce input": (lambda lib, p: lib.nn.functional.binary_cross_entropy(p, lib.ones(2)), 0.5, math.nan, "of input"),
    "bce target": (lambda lib, t: gradient(lib, lambda F, x: F.binary_cross_entropy(x, t), 2), 0.0, 255.0, "of target"),
    "floor_divide": (lambda lib, n: sixes(lib) // n, -4, 0, "floor_divide: ZeroDivisionError: other"),
    "remainder": (lambda lib, n: 7 % n, -4, 0, "remainder: ZeroDivisionError"),
    "fmod": (lambda lib, n: sixes(lib).fmod_(n), -4, 0, "fmod: ZeroDivisionError"),
    "div": (lambda lib, n: sixes(lib).div(n, rounding_mode="trunc"), -4, 0, "div: ZeroDivisionError"),
    "wrapped": (lambda lib, n: sixes(lib).byte() // n[1], 3, 256, "ZeroDivisionError"),
    "bernoulli": (lambda lib, p: lib.bernoulli(p), 0.0, 1.1, r"probability must be in \[0, 1\]"),
    "normal": (lambda lib, std: lib.normal(0.0, std)[1], 0.0, -1.0, "std must be at least 0"),
    "multinomial": (lambda lib, w: lib.multinomial(w, 1), 0.0, -1.0, "weights in input"),
    "Normal": (lambda lib, s: lib.distributions.Normal(0.0, s).log_prob(s), 2.0, 0.0, "scale must be positive"),
    "Uniform": (lambda lib, low: lib.distributions.Uniform(low, 2.0).sample() < 2, 0.0, 2.0, "low must be less"),
    "Beta": (lambda lib, c: lib.distributions.Beta(1.0, c).sample() <= 1, 2.0, -2.0, "concentration0"),
}


def operand(lib, last):
    return lib.tensor([type(last)(1), last])


def assert_refused(name, compiled):
    function, good, bad, message = CASES[name]
    with pytest.raises(Exception) as theirs:
        function(torch, operand(torch, bad))
    ours = minidl.compile(lambda values: function(minidl, values), disable=not compiled)
    for _ in range(2):
        with pytest.raises(theirs.type, match=f"{message}.*, got {re.escape(str(bad))}$"):
            ours(operand(minidl, bad)).tolist()
        found, expected = ours(operand(minidl, good)).cpu().numpy(), function(torch, operand(torch, good)).numpy()
        assert found == pytest.approx(expected)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", CASES)
def test_a_bad_value_raises_as_in_pytorch_and_the_next_call_works(backend, name, compiled):
    assert_refused(name, compiled)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["its gradient", "bce target", "floor_divide"])
def test_kernels_report_the_same(kernel_backend, name, compiled):
    assert_refused(name, compiled)


@pytest.mark.parametrize("name", ["bernoulli", "Normal"])
def test_parameters_of_a_draw_are_refused_at_once_in_eager_mode(kernel_backend, name):
    function, _, bad, message = CASES[name]
    with pytest.raises((RuntimeError, ValueError), match=message):
        function(minidl, operand(minidl, bad))


def test_nothing_is_divided_by_zero_where_nothing_is_divided(backend):
    assert (minidl.ones(0, 2).long() // minidl.tensor([1, 0])).tolist() == []
    assert (minidl.ones(1) // minidl.tensor([0])).item() == math.inf


class OwnCompiler(NumpyBackend):
    def compile(self, program):
        assert not any(isinstance(node.primitive, Check) for node in program.nodes)
        return Interpreter(self, program)


@pytest.mark.parametrize("name", ["its gradient", "bce target", "wrapped"])
def test_a_compiler_that_knows_no_check_gets_an_index_out_of_range(name):
    function, good, bad, _ = CASES[name]
    with use_backend(OwnCompiler()):
        ours = minidl.compile(lambda values: function(minidl, values))
        assert ours(operand(minidl, good)).numpy() == pytest.approx(function(torch, operand(torch, good)).numpy())
        with pytest.raises(IndexError):
            ours(operand(minidl, bad))
