"""Runs a matrix product's plan on whole numbers, whose sums are exact in any order. Gaps in the operands hold NaN."""

import numpy as np

from minidl.core.dtypes import bfloat16
from minidl_cupy.device.headers import declarations, include
from minidl_cupy.device.kernel import Fields, Pointer, round_up
from minidl_cupy.kernels.matmul.dispatch import matmul_plans
from minidl_cupy.kernels.matmul.problem import MatmulProblem, Matrix
from minidl_cupy.tuning.problem import BIAS, Epilogue
from tests.minidl_cupy.kernels.conv import harness


def make_problem(m, n, k, majors="kk", dtype=bfloat16, precision="high", batch=(), broadcast=("", ""), align=8):
    """For each operand, `majors` has "k" or "t" (transposed), and `broadcast` the digits of such batch axes."""

    def matrix(name, size, major, axes, align):
        rows, length = (k, size) if major == "t" else (size, k)
        pitch = round_up(length, align)
        strides, step = [], pitch * (rows + 1)
        for axis, count in enumerate(batch):
            strides.append(0 if str(axis) in axes else step)
            step *= count if strides[-1] else 1
        return Matrix(Pointer(name), major == "t", pitch, tuple(strides))

    aligns = align if isinstance(align, tuple) else (align, align)
    return MatmulProblem(m, n, k, *map(matrix, "ab", (m, n), majors, broadcast, aligns), dtype, precision, batch)


def epilogue_of(problem, kind):
    """The kinds are "plain", "bias", and "sums", which has a bias too and is fused."""
    plain = problem.plain_epilogue
    if kind != "plain":
        plain = plain._replace(params=Fields(plain.params, bias_values=BIAS))
    if kind != "sums":
        return plain
    code = declarations(include("kernels/kit/epilogue.cuh") + harness.SUMMING_EPILOGUE)
    params = Fields(plain=plain.params, partials=Pointer("statistics"))
    return Epilogue(code.SummingEpilogue(problem.dtype), params, True)


def plans_of(problem, gpu, kind="plain"):
    return matmul_plans(problem, gpu, epilogue_of(problem, kind))


class _Result:
    """What the convolutions' harness asks of a problem."""

    def __init__(self, problem):
        self.problem, self.result, self.dtype = problem, problem.result, problem.dtype

    def shape_of(self, _):
        return self.problem.matrices * self.problem.m, self.problem.n

    def __str__(self):
        return str(self.problem)


def _draw(generator, problem, matrix, size):
    """The operand's memory, and its values as (batch..., size, k)."""
    shape = (*problem.batch[::-1], size, problem.k)
    strides = (*matrix.batch_strides[::-1], *((1, matrix.pitch) if matrix.transposed else (matrix.pitch, 1)))
    length = 1 + sum(max(count - 1, 0) * stride for count, stride in zip(shape, strides, strict=True))
    memory = np.full(length, np.nan, np.float32)
    values = np.lib.stride_tricks.as_strided(memory, shape, [4 * stride for stride in strides])
    values[...] = generator.integers(-3, 4, shape, np.int8)
    return memory.astype(problem.dtype.numpy), values


def check_plans(device, problem, plans, kind="plain"):
    generator = np.random.default_rng(0)
    (a, left), (b, right) = (
        _draw(generator, problem, *pair) for pair in ((problem.a, problem.m), (problem.b, problem.n))
    )
    bias = generator.integers(-3, 4, problem.n) * (kind != "plain")
    expected = (left @ right.swapaxes(-1, -2) + bias).astype(problem.dtype.numpy).reshape(-1, problem.n)
    operands = {"a": a, "b": b, BIAS.buffer: bias.astype(problem.dtype.numpy)}
    device.prepare(launch.kernel for plan in plans for launch in plan.launches)
    for plan in plans:
        result, published = harness.run_plan(device, _Result(problem), plan, operands)
        wrong = result != expected
        assert not wrong.any(), f"{plan.algorithm}: {wrong.sum()} are wrong, first {np.argwhere(wrong)[0]}; {problem}"
        if kind == "sums":
            counts, sums = published.astype(np.float64).sum(0).T
            assert (counts == len(expected)).all(), plan.algorithm
            np.testing.assert_array_equal(sums, expected.astype(np.float64).sum(0), plan.algorithm)
