"""Finds attention that a model spells out in products and a softmax, and calls the fused operator in its place.

It works on Dynamo's graph, which still has in-place operations and switches of mode. Whatever is in doubt is left.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional as F

from minidl_cupy.kernels.attention.dispatch import MAX_WIDTH
from minidl_torch.aten import attention
from minidl_torch.aten.examples import example_of, has_tangents, is_plain
from minidl_torch.aten.fakes import example
from minidl_torch.aten.table import aten
from minidl_torch.internals import autograd_is_compiled, write_count

# Functions, and methods by name.
_PRODUCTS = (operator.matmul, torch.matmul, torch.bmm, "matmul", "bmm")
_SOFTMAXES = (F.softmax, torch.softmax, "softmax")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_SUMS = (operator.add, operator.iadd, torch.add, "add")
_FACTORS = (operator.mul, operator.imul, torch.mul, "mul")
_DIVISORS = (operator.truediv, operator.itruediv, torch.div, "div")
_VIEWS = ("view", "reshape")

# A tensor, or a bool mask that hides, with its factor, and whether it met the scores while they were split by window.
_Term = tuple[Any, float, bool]


def _mask(terms: Sequence[_Term], query: Tensor, keys: int, windows: int) -> Tensor:
    """For the scores as (batch, heads, queries, keys)."""
    parts = []
    for term, factor, is_split in terms:
        part = term if term.is_floating_point() else query.new_zeros(term.shape).masked_fill(term, -math.inf)
        part = (part if factor == 1 else part.float() * factor)[(None,) * (query.ndim + is_split - part.ndim)]
        parts.append(part if is_split else part.unflatten(0, (-1, 1 if part.shape[0] == 1 else windows)))
    total = parts[0]
    for part in parts[1:]:
        total = total.float() + part
    if total.dtype is not query.dtype:
        # A softmax ignores each row's shift. After it, the entries that matter round no worse than the scores did.
        total = (total - total.detach().amax(-1, keepdim=True)).to(query.dtype)
    if windows == 1:  # with nothing after the broadcast, the kernel sums the gradient over the batch
        return total.squeeze(1).expand(*query.shape[:-1], keys)
    return total.expand(query.shape[0] // windows, windows, *query.shape[1:-1], keys).flatten(0, 1)


def attend(query: Tensor, keys: Tensor, value: Tensor, terms: Sequence[_Term], gain: Any, *settings: Any) -> Tensor:
    """`keys` is transposed, as the first product takes it. The result is contiguous, as the second one's is."""
    dtype, scale, p, windows = settings
    query, key, value = (x.to(dtype) for x in (query if gain is None else query * gain, keys.mT, value))
    mask = _mask(terms, query, key.shape[-2], windows) if terms else None
    operands = [x if x is None or x.ndim == 4 else x.unsqueeze(1) for x in (query, key, value, mask)]
    output = aten._scaled_dot_product_efficient_attention(*operands, True, p, scale=scale)[0]
    return (output if query.ndim == 4 else output.squeeze(1)).contiguous()


def _is_call(node: Any, targets: Sequence[Any]) -> bool:
    return isinstance(node, Node) and node.op in ("call_function", "call_method") and node.target in targets


def _operands(node: Any, targets: Sequence[Any]) -> tuple[Any, ...]:
    return node.args if _is_call(node, targets) and len(node.args) == 2 and not node.kwargs else ()


def _argument(node: Node, at: int, name: str, default: Any = None) -> Any:
    return node.args[at] if at < len(node.args) else node.kwargs.get(name, default)


def _scaled(node: Node) -> tuple[Node, float] | None:
    """What the node is a multiple of, by a positive constant."""
    source, number = _operands(node, _FACTORS + _DIVISORS) or (None, None)
    if node.target in _FACTORS and not isinstance(source, Node):
        source, number = number, source
    if not is_plain(example_of(source)) or not isinstance(number, int | float) or not 0 < number < math.inf:
        return None
    return source, number if node.target in _FACTORS else 1 / number


@dataclass
class _Match:
    """Walks from the second product back to the first, through values that nothing else reads."""

    last: Node
    inner: list[Node] = field(default_factory=list)
    terms: list[_Term] = field(default_factory=list)
    gain: Node | None = None  # a tensor that scales whole rows of the first product, as Swin V2 learns one
    scale: float = 1.0
    p: float = 0.0
    windows: int | None = None

    def take(self, node: Any) -> bool:
        value, last = example_of(node), example_of(self.last)
        if not (is_plain(value) and len(node.users) == 1 and value.device == last.device):
            return False
        if sum(given is node for given in next(iter(node.users)).args) > 1:
            return False
        self.inner.append(node)
        return True

    def scores(self) -> Any:
        """The softmax's input."""
        node: Any = self.last.args[0]
        while self.take(node) and node.args:
            if _is_call(node, _SOFTMAXES):
                return node.args[0] if _argument(node, 1, "dim") in (-1, example_of(node).ndim - 1) else None
            if _is_call(node, [F.dropout]) and not self.p:
                p, is_on = _argument(node, 1, "p", 0.5), _argument(node, 2, "training", True)
                if not (isinstance(p, int | float) and isinstance(is_on, bool) and p < 1):
                    return None
                self.p = float(p * is_on)
            elif not _is_call(node, _CASTS):
                return None
            node = node.args[0]
        return None

    def first_product(self, node: Any) -> Node | None:
        shape = example_of(self.last.args[0]).shape
        while self.take(node):
            found, dtype = example_of(node).shape, example_of(node).dtype
            # Swin splits the batch into images and their windows, to add a mask for each window.
            is_split = len(found) == len(shape) + 1 > 3 and found[2:] == shape[1:] and self.windows in (None, found[1])
            if is_split:
                self.windows = int(found[1])
            elif found != shape:
                return None
            if _operands(node, _PRODUCTS):
                return None if is_split else node
            if scaled := _scaled(node):
                node, self.scale = scaled[0], self.scale * scaled[1]
            elif _is_call(node, _CASTS) or (_is_call(node, _VIEWS) and example_of(node.args[0]).dtype is dtype):
                node = node.args[0]
            elif not is_split and self.is_gain(node):
                node, self.gain = node.args
            elif (term := self.added(node)) and example_of(node.args[0]).shape == found:
                self.terms.append((term, self.scale, is_split))
                node = node.args[0]
            else:
                return None
        return None

    def is_gain(self, node: Node) -> bool:
        scores, gain = _operands(node, _FACTORS) or (None, None)
        is_of_rows = is_plain(example_of(gain)) and example_of(gain).shape[-1:] in ((), (1,))
        return is_of_rows and bool(_operands(scores, _PRODUCTS)) and example_of(gain).device == example_of(node).device

    def added(self, node: Node) -> Any:
        if _is_call(node, ["masked_fill"]) and len(node.args) == 3 and node.args[2] == -math.inf:
            return node.args[1]
        operands = _operands(node, _SUMS)
        is_sum = operands and all(is_plain(example_of(x)) and example_of(x).ndim for x in operands)
        return operands[1] if is_sum else None

    def unscaled(self, node: Any) -> Node:
        scaled = _scaled(node)
        if scaled and node.target not in (operator.imul, operator.itruediv) and self.take(node):
            self.scale *= scaled[1]
            return scaled[0]
        return node

    def is_undisturbed(self, operands: Sequence[Node]) -> bool:
        """The fused call reads its operands later than the first product did."""
        node = min(self.inner)
        while node is not self.last:
            is_known = node.op == "placeholder" or node.target is operator.setitem or example_of(node) is not None
            if not is_known:  # as for a switch of autocast or of grad mode
                return False
            node = node.next
        return not any(write_count(example_of(operand)) for operand in operands)


def _has_kernel(query: Any, keys: Any, value: Any, output: Any) -> bool:
    if not all(is_plain(x) and x.ndim == output.ndim and 0 not in map(example, x.shape) for x in (query, keys, value)):
        return False
    return (
        output.ndim in (3, 4)
        and output.dtype in (torch.float16, torch.bfloat16)
        and attention.has_kernels(output.device)
        and all(x.shape[-1] <= MAX_WIDTH for x in (query, value))
        and all(x.shape[:-2] == output.shape[:-2] for x in (query, keys, value))
    )


def fuse_attention(graph: Graph) -> None:
    for last in [node for node in graph.nodes if _operands(node, _PRODUCTS)]:
        match, output, value = _Match(last), example_of(last), last.args[1]
        if not is_plain(output) or not (scores := match.scores()) or not (first := match.first_product(scores)):
            continue
        query, keys = map(match.unscaled, first.args)
        if (
            example_of(first).dtype is output.dtype
            and _has_kernel(example_of(query), example_of(keys), example_of(value), output)
            and match.is_undisturbed([query, keys, *filter(None, [match.gain]), *(term[0] for term in match.terms)])
            and not (has_tangents(graph) or autograd_is_compiled())
        ):
            settings = match.gain, output.dtype, match.scale, match.p, match.windows or 1
            last.op, last.target, last.args = "call_function", attend, (query, keys, value, match.terms, *settings)
            for node in match.inner:
                graph.erase_node(node)
