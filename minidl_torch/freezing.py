"""The option "freezing": what an inference graph computes from its weights alone is kept from call to call."""

import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from minidl.core.primitives import Conv, ConvInputGrad, Pointwise, View
from minidl.core.program import Node, Program, Value, make_node
from minidl.tracing.programs import live_nodes, needed_nodes
from minidl_cupy.compiler.layout import channels_last, dense_strides
from minidl_torch.aten import Translation
from minidl_torch.execution import Rehearsal, Strides, executable
from minidl_torch.execution.tensors import strides_like
from minidl_torch.internals import has_storage, write_count

_MOST_GROWN_ELEMENTS = 1 << 20  # in a kept value that is larger than any weight that it comes from

_address = torch.Tensor.data_ptr
_folders: "weakref.WeakSet[Folder]" = weakref.WeakSet()


def _after_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    """A fused optimizer leaves the versions of its parameters as they were, unless it is compiled."""
    if torch.compiler.is_compiling() or not _folders:
        return
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    stepped = {_address(each) for each in parameters if has_storage(each)}
    for folder in list(_folders):
        for addresses, kept in list(folder.kept.items()):
            if not stepped.isdisjoint(addresses):
                kept.stamp.clear()


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


class _Kept(NamedTuple):
    stamp: list[int]
    results: list[torch.Tensor]
    watchers: list[Any]  # they drop it when a weight's memory is freed, since its address may come back


class Folder:
    """Runs a program on weights, unless it has run on those very weights. Models of one class may share it."""

    def __init__(self, program: Program, strides: list[Strides | None], device: torch.device) -> None:
        self.run, self.device = executable(program, device, strides), device
        self.kept: dict[tuple[int, ...], _Kept] = {}
        _folders.add(self)
        _watch_optimizers()

    def __call__(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            stamp = list(map(write_count, weights))
        except RuntimeError:  # one that was made in inference mode has no version
            return self.run(weights)
        kept = self.kept.get(key := tuple(map(_address, weights)))
        if kept and kept.stamp == stamp:
            return kept.results
        results = self.run(weights.copy())
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return results  # which have no values before the graph is replayed
        if kept:  # a user's CUDA graph may hold their addresses
            with torch.inference_mode():
                for old, new in zip(kept.results, results, strict=True):
                    old.copy_(new)
        else:
            table = self.kept
            watchers = [weakref.ref(each.untyped_storage(), lambda _: table.pop(key, None)) for each in weights]
            kept = _Kept(stamp, results, watchers)
        if self.device.type == "cuda":  # the next call may come on another stream
            torch.cuda.current_stream(self.device).synchronize()
        self.kept[key] = kept._replace(stamp=stamp)
        return kept.results


class Frozen(NamedTuple):
    """Gives the inputs that a program takes between its arguments and its constants."""

    folder: Folder
    arguments: tuple[int, ...]

    def __call__(self, inputs: list[Any]) -> list[torch.Tensor]:
        return self.folder([inputs[at] for at in self.arguments])

    def rehearse(self, inputs: list[Any], rehearsal: Rehearsal) -> list[Any]:
        return self.folder.run.rehearse([inputs[at] for at in self.arguments], rehearsal)


def _arrays(node: Node) -> list[Value]:
    return [operand for operand in node.operands if isinstance(operand, Value)]


def _is_packed(weight: torch.Tensor) -> bool:
    return weight.movedim(1, -1).is_contiguous()


def _packed_strides(value: Value) -> Strides:
    shape = value.spec.shape
    return strides_like(shape, dense_strides(shape, channels_last(len(shape))))


def _is_convolution(node: Node) -> bool:
    return isinstance(node.primitive, Conv | ConvInputGrad)


def _with_filters_copied(nodes: Iterable[Node], weights: Mapping[Value, torch.Tensor]) -> Iterator[Node]:
    """Only what a node makes can be kept, so one copies each weight that a convolution would have to repack."""
    for node in nodes:
        if _is_convolution(node) and (weight := _arrays(node)[1]) in weights and not _is_packed(weights[weight]):
            yield (copy := make_node(Pointwise("cast", weight.spec.dtype), weight))
            node = node._replace(operands=(node.operands[0], *copy.results, *node.operands[2:]))
        yield node


def _split(nodes: Iterable[Node], weights: Iterable[Value]) -> tuple[list[Node], list[Node]]:
    """Those that can run once, and those for each call. Views, and what no weight goes into, are among both."""
    largest = {value: value.spec.size for value in weights}  # of the weights behind each value that can be kept
    once, each_call = [], []
    for node in nodes:
        sizes, is_view = [largest.get(value, -1) for value in _arrays(node)], isinstance(node.primitive, View)
        size = max(sizes, default=0)
        is_small = is_view or node.results[0].spec.size <= max(size, _MOST_GROWN_ELEMENTS)
        can_be_kept = is_small and -1 not in sizes and not node.primitive.checks
        if can_be_kept:
            once.append(node)
            largest.update(dict.fromkeys(node.results, size))
        if is_view or not size or not can_be_kept:
            each_call.append(node)
    return once, each_call


def _form(program: Program) -> Hashable:
    values = (*program.inputs, *(value for node in program.nodes for value in node.results))
    numbers: dict[Any, int] = {value: at for at, value in enumerate(values)}
    nodes = [(node.primitive, *[numbers.get(item, repr(item)) for item in node.operands]) for node in program.nodes]
    return (*[value.spec for value in program.inputs], *nodes, *map(numbers.get, program.outputs))


def freeze(
    translation: Translation, inputs: list[Any], device: torch.device, folders: MutableMapping[Hashable, Folder]
) -> tuple[Translation, Frozen | None]:
    """Takes out the work on resident arguments alone. Translations for other sizes share its results by `folders`."""
    program, count = translation.program, len(translation.arguments)
    positions = dict(zip(program.inputs, translation.arguments, strict=False))
    unwritten = program.resident.difference(write.target for write in program.writes)
    weights = {value: inputs[at] for value, at in positions.items() if value in unwritten}
    once, each_call = _split(_with_filters_copied(program.nodes, weights), weights)
    ends = [*program.outputs, *(value for write in program.writes for value in write)]
    nodes = needed_nodes(each_call, ends)
    used = dict.fromkeys([*(value for node in nodes for value in _arrays(node)), *ends])
    made = {*program.inputs, *(value for node in nodes for value in node.results)}
    kept = tuple(value for value in used if value not in made)
    if not kept:
        return translation, None
    folded = live_nodes(once, kept)
    read = {value for node in folded for value in _arrays(node)}
    sources, arguments = ([value for value in positions if value in among] for among in (read, used))
    folding = Program(tuple(sources), folded, kept, resident=frozenset(sources))
    filters = {node.operands[1] for node in nodes if _is_convolution(node)}
    strides = [_packed_strides(value) if value in filters else None for value in kept]
    key = (_form(folding), *strides)
    folder = folders[key] = folders.get(key) or Folder(folding, strides, device)
    taken = (*arguments, *kept, *program.inputs[count:])
    rest = replace(program, inputs=taken, nodes=nodes, resident=program.resident.intersection(taken).union(kept))
    frozen = Frozen(folder, tuple(positions[value] for value in sources))
    return replace(translation, program=rest, arguments=tuple(positions[value] for value in arguments)), frozen
