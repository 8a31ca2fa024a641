"""One case on one backend. Its batch repeats a few samples, so a reference for those few judges every value."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from minidl.autograd import grad
from minidl.autograd.modes import ModeChange
from minidl.check.cases import Case
from minidl.core import dtypes
from minidl.core.backend import Backend, Buffer
from minidl.core.dtypes import DType
from minidl.core.program import Program, Value
from minidl.core.registry import EMBEDDED, get_backend
from minidl.core.spec import Spec
from minidl.core.switches import switches
from minidl.testing.tolerances import epsilon, rounded, sum_error
from minidl.tracing.composites.tracer import CompositeTracer

_LONGEST_SUM = 1 << 20
_GRADIENT_SCALE = 1 / 32  # so that float16 holds a weight's gradient


@contextmanager
def _precision_of(case: Case) -> Iterator[None]:
    before = switches.conv_precision, switches.matmul_precision
    switches.conv_precision = switches.matmul_precision = case.precision
    try:
        yield
    finally:
        switches.conv_precision, switches.matmul_precision = before


def trace(case: Case, backend: Backend, dtype: DType, repeats: int) -> tuple[Program, list[Buffer]]:
    """From the result's gradient, x, the weights and constant tables, to the result and the gradients."""
    tracer = CompositeTracer([])
    tracer.use_backend(backend)
    shapes = (repeats * case.input[0], *case.input[1:]), *case.weights
    values = [Value(Spec(shape, dtype)) for shape in shapes]
    with _precision_of(case), ModeChange(tracer=tracer, grad_enabled=True, autocast=()):
        operands = [tracer.new_storage(value).tensor().requires_grad_() for value in values]
        result = case.function(*operands)
        gradient = Value(Spec(tuple(result.shape), dtype))
        gradients = grad(result, operands, tracer.new_storage(gradient).tensor())
        outputs = tuple(tracer.read(tensor) for tensor in (result, *gradients))
    program = Program((gradient, *values, *tracer.captured.values()), tuple(tracer.nodes), outputs)
    return program, [storage.buffer for storage in tracer.captured]


class Trial:
    def __init__(self, case: Case, backend: Backend, elements: int) -> None:
        """The larger of x and the result gets about so many elements."""
        self.case, self.backend = case, backend
        self.reference, self.host_tables = trace(case, get_backend(EMBEDDED), dtypes.float64, repeats=1)
        largest = max(math.prod(value.spec.shape) for value in self.reference.inputs[:2])
        self.repeats = -(-elements // largest) if case.grows else 1
        self.program, self.tables = trace(case, backend, case.dtype, self.repeats)

    def _operands(self) -> list[np.ndarray]:
        fan_ins = (math.prod(shape[1:]) if len(shape) > 1 else 16 for shape in self.case.weights)
        scales, generator = (_GRADIENT_SCALE, 1, *(fan_in**-0.5 for fan_in in fan_ins)), np.random.default_rng(0)
        drawn = (generator.standard_normal(value.spec.shape) for value in self.reference.inputs[: len(scales)])
        return [rounded(values * scale, self.case.dtype) for values, scale in zip(drawn, scales, strict=True)]

    def run(self) -> float:
        """The largest error, as a share of its bound. Raises AssertionError if a value is wrong or does not repeat."""
        operands, host = self._operands(), get_backend(EMBEDDED)
        exact = (host.from_host(array.astype(np.float64)) for array in operands)
        expected = host.compile(self.reference)(*exact, *self.host_tables)
        batches = [np.concatenate([array] * self.repeats) for array in operands[:2]]
        buffers = [*map(self.backend.from_host, (*batches, *operands[2:])), *self.tables]
        executable, worst = self.backend.compile(self.program), 0.0
        runs: list[Sequence[np.ndarray]] = [list(map(self.backend.to_host, executable(*buffers))) for _ in range(2)]
        labels = "the result", "the input's gradient", *(f"weight {at}'s gradient" for at in range(len(operands) - 2))
        for at, (label, wanted, first, second) in enumerate(zip(labels, expected, *runs, strict=True)):
            worst = max(worst, self._error(label, first, host.to_host(wanted) * (1 if at < 2 else self.repeats)))
            if first.tobytes() != second.tobytes():
                raise AssertionError(f"{label} has other bits in a second run")
        return worst

    def _error(self, label: str, actual: np.ndarray, expected: np.ndarray) -> float:
        """Where terms cancel, the error is that of a typical value."""
        case, wide = self.case, dtypes.compute_dtype(self.case.dtype).numpy
        share = case.roundings * (epsilon(case.dtype) / 2 + sum_error(case.dtype, _LONGEST_SUM, case.precision))
        wanted = expected.ravel().astype(wide)
        bound = share * (np.abs(wanted) + np.sqrt(np.mean(wanted**2)))
        errors = (np.abs(actual.astype(wide).reshape(-1, wanted.size) - wanted) / bound).ravel()
        if (wrong := np.flatnonzero(~(errors <= 1))).size:
            place = tuple(map(int, np.unravel_index(wrong[0], actual.shape)))
            raise AssertionError(
                f"{label} is wrong in {wrong.size} places of {actual.shape}; "
                f"at {place} it is {float(actual[place]):.6g} and not {wanted[wrong[0] % wanted.size]:.6g}"
            )
        return float(errors.max())
