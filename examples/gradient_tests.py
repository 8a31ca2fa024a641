"""Hypothesis finds a wrong gradient in a custom operator and in a custom backend, and shrinks the input that shows it.

Each has a mistake planted in it, which the obvious test misses. Run this file to see both found, and both repairs pass.
It needs `pip install hypothesis`.
"""

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import minidl
import minidl.nn.functional as F
from minidl.autograd import Function, GradcheckError, gradcheck
from minidl.core.primitives import ConvWeightGrad
from minidl.numpy_backend import NumpyBackend
from minidl.testing.strategies import seeded

quick = settings(seeded, max_examples=20, phases=[Phase.generate, Phase.shrink])


def values(*shape):
    """Float64, as finite differences need, and with no two alike."""
    return minidl.tensor(np.random.default_rng(shape).normal(size=shape), requires_grad=True)


class Shift(Function):
    """Moves each row `by` places to the right, around its end."""

    @staticmethod
    def forward(ctx, x, by):
        ctx.by = by
        return x.roll(by, 1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.roll(-ctx.by, 1), None


class WrongShift(Shift):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.roll(ctx.by, 1), None  # the same way again, which is right for a shift by half the width


def operator_test(operator):
    @quick
    @given(rows=st.integers(1, 4), width=st.integers(1, 8), by=st.integers(-8, 8))
    def test(rows, width, by):
        gradcheck(operator.apply, (values(rows, width), by))

    return test


class TapBackend(NumpyBackend):
    """Has its own weight gradient for dense 1-D convolutions: one product for each of the filter's taps."""

    name = "taps"

    def first_cell(self, axis, tap):
        return tap * axis.dilation

    def run(self, primitive, *operands):
        geometry = primitive.geometry if isinstance(primitive, ConvWeightGrad) else None
        if geometry is None or geometry.window.rank != 1 or geometry.groups != 1:
            return super().run(primitive, *operands)
        (axis,), (x, gradient) = geometry.window.axes, operands
        padded = np.pad(x, [(0, 0), (0, 0), (axis.before, max(axis.after, 0))])
        seen = [
            padded[..., self.first_cell(axis, tap) :: axis.stride][..., : axis.output] for tap in range(axis.kernel)
        ]
        return (np.einsum("nkp,rncp->kcr", gradient, np.stack(seen)),)


class WrongTapBackend(TapBackend):
    def first_cell(self, axis, tap):
        return tap  # forgets the dilation


def backend_test(backend):
    small = st.integers(1, 3)

    @quick
    @given(
        channels=small, kernel=small, stride=small, dilation=small, padding=st.integers(0, 2), spare=st.integers(0, 4)
    )
    def test(channels, kernel, stride, dilation, padding, spare):
        with minidl.use_backend(backend):
            x, weight = values(2, channels, (kernel - 1) * dilation + 1 + spare), values(2, channels, kernel)
            gradcheck(F.conv1d, (x, weight, None, stride, padding, dilation))

    return test


def main():
    tests = {kind.__name__: operator_test(kind) for kind in (WrongShift, Shift)}
    tests |= {kind.__name__: backend_test(kind()) for kind in (WrongTapBackend, TapBackend)}
    for name, test in tests.items():
        try:
            test()
            print(f"{name}: passed\n")
        except GradcheckError as error:
            print(f"{name}: {error}\n{error.__notes__[0]}\n")


if __name__ == "__main__":
    main()
