"""One trace for every batch size: its numbers are fitted to three traces, and it must then predict the others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from minidl.core.dtypes import DType
from minidl.core.primitives import Primitive, View
from minidl.core.registry import EMBEDDED, get_backend
from minidl.core.spec import Spec
from minidl.onnx.formulas import Formula, agree, fitted
from minidl.onnx.trace import ModelTracer, OnnxExporterError, Trace, host_values, refusal
from minidl.onnx.watching import PRIME, WatchingTracer
from minidl.tensor.storage import Storage
from minidl.tracing.errors import Line

_FITTED = (1009, 1013, 1021)  # primes, which are unlikely to meet a model's own sizes
_CHECKED = (1, 2, 3, 2**12 * 315)  # the last has many divisors
_MOST_COMPARED = 2**26  # elements, where views are compared by following each one

TraceAt = Callable[[ModelTracer, int], Trace]


class _Differ(Exception):
    pass


def _merged(numbers: Callable[[Sequence[Any]], Any], *trees: Any) -> Any:
    """Trees that are the same but for their numbers, as one, with what `numbers` makes of those."""
    first = trees[0]
    if all(isinstance(tree, int | float | Formula) for tree in trees):
        return numbers(trees)
    if any(type(tree) is not type(first) for tree in trees):
        raise _Differ
    if isinstance(first, tuple) and len(set(map(len, trees))) == 1:
        items = [_merged(numbers, *parts) for parts in zip(*trees, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else tuple(items)
    if is_dataclass(first) and not isinstance(first, DType | type):
        parts = {field.name: [getattr(tree, field.name) for tree in trees] for field in fields(first)}
        return replace(first, **{name: _merged(numbers, *values) for name, values in parts.items()})
    if isinstance(first, Storage) and all(map(partial(_same_values, first), trees)):
        return first
    if any(tree != first for tree in trees):
        raise _Differ
    return first


def _same_values(first: Storage, second: Storage) -> bool:
    if first is second or first.spec != second.spec:
        return first is second
    return host_values(first).tobytes() == host_values(second).tobytes()


def _fit(values: Sequence[Any]) -> Any:
    if all(value == values[0] or value != value for value in values):
        return values[0]
    if (formula := fitted(_FITTED, values)) is None:
        raise _Differ
    return formula


def _require_agreement(values: Sequence[Any]) -> Any:
    if not agree(*values):
        raise _Differ
    return values[0]


def _agree(first: Any, second: Any) -> bool:
    try:
        _merged(_require_agreement, first, second)
    except _Differ:
        return False
    return True


def varies(tree: Any) -> bool:
    found: list[Any] = []
    _merged(lambda values: found.append(values[0]), tree)
    return any(isinstance(number, Formula) for number in found)


def _depends(what: str, line: Line | None) -> OnnxExporterError:
    return refusal(f"the batch size cannot be variable, since {what}. Export it with fixed sizes, or change this", line)


def _general(traces: Sequence[Trace]) -> Trace:
    first, steps = traces[0], []
    for at, alike in enumerate(zip_longest(*(trace.steps for trace in traces))):
        try:
            steps.append(_merged(_fit, *alike))
            for name in first.constants.keys() & steps[-1].operands:
                _merged(_fit, *(trace.constants.get(name) for trace in traces))
        except _Differ:
            line = next(trace.lines[at] for trace in traces if at < len(trace.lines))
            raise _depends("an operation depends on it in a way that a graph cannot express", line) from None
    inputs = {name: _merged(_fit, *(trace.inputs[name] for trace in traces)) for name in first.inputs}
    return Trace(inputs, first.constants, steps, first.lines, first.outputs)


def _at(general: Trace, batch: int) -> Trace:
    number = partial(_merged, lambda values: values[0].at(batch) if isinstance(values[0], Formula) else values[0])
    inputs = {name: number(spec) for name, spec in general.inputs.items()}
    return replace(general, inputs=inputs, steps=list(map(number, general.steps)))


class _Read(NamedTuple):
    """An operand, as views of an input, a constant or a computed value."""

    source: Any
    spec: Spec
    views: tuple[Primitive, ...] = ()

    def positions(self) -> np.ndarray:
        array = np.arange(self.spec.size).reshape(self.spec.shape)
        for view in self.views:
            view.infer(Spec(array.shape, self.spec.dtype))
            (array,) = get_backend(EMBEDDED).run(view, array)
        return array


def _computations(trace: Trace) -> Iterator[tuple[Any, list[Any], Line | None]]:
    """The steps that are no views, and last the outputs. minidl takes other views where an axis has size 1."""
    reads = {name: _Read(name, spec) for name, spec in trace.inputs.items()}
    reads |= {name: _Read(storage, storage.spec) for name, storage in trace.constants.items()}
    lines, count = {}, 0
    for step, line in zip(trace.steps, trace.lines, strict=True):
        lines[step.results[0]] = line
        if isinstance(step.primitive, View):
            read = reads[step.operands[0]]
            reads[step.results[0]] = read._replace(views=(*read.views, step.primitive))
            continue
        yield step.primitive, [reads.get(operand, operand) for operand in step.operands], line
        for name, spec in zip(step.results, step.specs, strict=True):
            reads[name], count = _Read(count, spec), count + 1
    for name in trace.outputs:
        yield None, [reads[name]], lines.get(name)


def _same_operand(first: Any, second: Any) -> bool:
    if _agree(first, second):
        return True
    if not (isinstance(first, _Read) and isinstance(second, _Read) and _agree(first[:2], second[:2])):
        return False
    try:
        return first.spec.size <= _MOST_COMPARED and np.array_equal(first.positions(), second.positions())
    except ValueError:  # a predicted view doesn't fit
        return False


def _check(general: Trace, found: Trace, batch: int) -> None:
    nothing: tuple[Any, list[Any], Any] = ("nothing", [], None)
    for predicted, actual in zip_longest(_computations(_at(general, batch)), _computations(found), fillvalue=nothing):
        alike = _agree(predicted[0], actual[0]) and len(predicted[1]) == len(actual[1])
        if not (alike and all(map(_same_operand, predicted[1], actual[1]))):
            what = f"the model does something else for a batch of {batch:,} than for one of {_FITTED[0]:,}"
            raise _depends(what, actual[2] or predicted[2])


def for_every_batch(trace_at: TraceAt, example: Trace, example_batch: int) -> Trace:
    most_nodes = 10 * len(example.steps) + 2000  # the steps leave out what no output needs

    def traced(batch: int, tracer: ModelTracer | None = None) -> Trace:
        try:
            return trace_at(tracer or ModelTracer(most_nodes), batch)
        except Exception as error:
            cause = str(error).removeprefix("onnx.export: ")
            raise refusal(f"the batch size cannot be variable, since a batch of {batch:,} fails: {cause}") from error

    traces = list(map(traced, _FITTED))
    general = _general(traces)
    for batch, trace in (*zip(_FITTED[1:], traces[1:], strict=True), (example_batch, example)):
        _check(general, trace, batch)
    watcher = WatchingTracer(most_nodes)
    _check(general, traced(PRIME, watcher), PRIME)
    for batch in sorted({*_CHECKED, *watcher.turning_points} - {example_batch}):
        _check(general, traced(batch), batch)
    return general
