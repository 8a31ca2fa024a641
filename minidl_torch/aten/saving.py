"""Passes on the joint graph that let backward need less of forward. They touch only nodes that minidl runs."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from minidl_torch.aten import library
from minidl_torch.aten.outputs import source_of
from minidl_torch.aten.support import why_unsupported
from minidl_torch.aten.table import aten, overloads

_BATCH_NORMS = overloads("_native_batch_norm_legit_functional _native_batch_norm_legit.no_stats")
_NORM_GRADIENTS = overloads("native_batch_norm_backward native_layer_norm_backward native_group_norm_backward")
_SLOPES = "threshold hardtanh leaky_relu gelu silu mish hardswish hardsigmoid softplus"
_ACTIVATION_GRADIENTS = overloads(" ".join(f"{name}_backward" for name in _SLOPES.split()))
_MOST_TAPS = 256  # that a byte can number
_MOST_SUMMANDS = 4  # how many additions may lie between a batch norm and its ReLU


def _calls(graph: Graph, *targets: Any) -> Iterator[Node]:
    found = [node for target in targets for node in graph.find_nodes(op="call_function", target=target)]
    return (node for node in sorted(found) if why_unsupported(node) is None)


def _is_checkpointed(node: Node) -> bool:
    """The user has said what becomes of it."""
    return "recompute" in node.meta


def _insert(before: Node, target: Callable[..., Any], args: tuple[Any, ...], value: Any) -> Node:
    """A node that belongs to the same pass and region as `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta = {key: kept for key, kept in before.meta.items() if key != "tensor_meta"} | {"val": value}
    return node


def _results(node: Node) -> dict[Any, Node]:
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}


def _replace_by_pair(old: Node, output: Node, target: Any, args: tuple[Any, ...], kept: torch.Tensor) -> Node:
    """Has `output`, which is `old` or its first result, come from a new operator. Returns that one's second result."""
    values = output.meta["val"], kept
    pair = _insert(old, target, args, values)
    first, second = (_insert(old, operator.getitem, (pair, at), values[at]) for at in (0, 1))
    output.replace_all_uses_with(first)
    return second


def _retarget(node: Node, target: Any, *args: Any) -> None:
    node.replace_all_uses_with(_insert(node, target, args, node.meta["val"]))
    node.graph.erase_node(node)


def _uncopied(node: Any) -> Node:
    while node.target is aten.clone.default and node.args[0].op != "placeholder":  # an input may be written later
        node = node.args[0]
    return node


def _unwidened(node: Any) -> Node:
    """The 16-bit tensor that this is a float32 copy of, or else itself."""
    wide = _uncopied(node)
    if wide.target is not aten._to_copy.default or why_unsupported(wide) is not None or _is_checkpointed(wide):
        return node
    source = wide.all_input_nodes[0]
    is_narrow = source.meta["val"].dtype in (torch.float16, torch.bfloat16)
    return source if is_narrow and wide.meta["val"].dtype is torch.float32 and source.op != "placeholder" else node


def drop_aliases(graph: Graph) -> None:
    """Autograd wraps each output that it saves in two of them."""
    for node in _calls(graph, aten.detach.default, aten.alias.default):
        source = node.all_input_nodes[0]
        if node.meta.get("recompute") == source.meta.get("recompute"):
            node.replace_all_uses_with(source, lambda user: user.op != "output")


def share_casts(graph: Graph) -> None:
    """Autocast converts a tensor anew for each layer that takes it, and each copy would be saved."""
    returned = {source_of(node).base for node in graph.output_node().all_input_nodes}
    first: dict[Any, Node] = {}
    for node in _calls(graph, aten._to_copy.default):
        if node not in returned and not _is_checkpointed(node):
            key = node.args[0], str(node.kwargs), node.meta.get("partitioner_tag")
            if first.setdefault(key, node) is not node:
                node.replace_all_uses_with(first[key])


def save_taps(graph: Graph) -> None:
    """A max pool saves a byte for each window, in place of an int64 position and all of its input."""
    for rank in (2, 3):
        forward, backward = overloads(f"max_pool{rank}d_with_indices max_pool{rank}d_with_indices_backward")
        for node in _calls(graph, backward):
            args: Any = node.args
            gradient, input, *window, positions = args
            pool = positions.args[0] if positions.target is operator.getitem else None
            if not pool or pool.target is not forward or len(positions.users) > 1 or 0 not in _results(pool):
                continue
            kernel = args[2] * rank if len(args[2]) == 1 else args[2]
            if not all(isinstance(size, int) for size in kernel) or torch.Size(kernel).numel() > _MOST_TAPS:
                continue
            if why_unsupported(pool) is not None or any(isinstance(n, Node) for part in window[:4] for n in part):
                continue
            size = [
                length if isinstance(length, int) else _insert(pool, aten.sym_size.int, (pool.args[0], axis), length)
                for axis, length in list(enumerate(input.meta["val"].shape))[-rank:]
            ]
            bytes_ = torch.empty_like(positions.meta["val"], dtype=torch.uint8)
            taps = _replace_by_pair(pool, _results(pool)[0], library.max_pool, (pool.args[0], rank, *window), bytes_)
            _retarget(node, library.max_pool_backward, gradient, taps, size, rank, *window)


def _batch_norm_of(node: Node) -> Node | None:
    """The batch norm in training whose output this is."""
    if node.target is not operator.getitem or node.args[1] != 0:
        return None
    norm = node.all_input_nodes[0]
    is_training = norm.target in _BATCH_NORMS and norm.args[-3]
    return norm if is_training and why_unsupported(norm) is None and not _is_checkpointed(norm) else None


def _follows_batch_norm(node: Node, depth: int = _MOST_SUMMANDS) -> bool:
    if depth and node.target is aten.add.Tensor:
        return any(_follows_batch_norm(operand, depth - 1) for operand in node.all_input_nodes)
    return _batch_norm_of(node) is not None


def _rectifier(gradient: Node) -> tuple[Node | None, int | None]:
    """The ReLU or ReLU6 whose gradient this node is, and its upper limit."""
    kept, bounds = _uncopied(gradient.args[1]), gradient.args[2:]
    if gradient.target is aten.threshold_backward.default:
        return (kept if kept.target is aten.relu.default and bounds == (0,) else None), None
    found = (user for user in kept.users if user.target is aten.hardtanh.default and user.args[1:] == bounds == (0, 6))
    return next((user for user in found if user.users and user < gradient), None), 6


def save_masks(graph: Graph) -> None:
    """A ReLU between a batch norm and a convolution saves one bit an element.

    It has a pass over memory to itself, which can pack them, and its gradient is that convolution's epilogue.
    """
    for node in _calls(graph, aten.threshold_backward.default, aten.hardtanh_backward.default):
        relu, limit = _rectifier(node)
        if relu is None or _is_checkpointed(relu) or not _follows_batch_norm(input := relu.all_input_nodes[0]):
            continue
        output, gradient = relu.meta["val"], node.all_input_nodes[0].meta["val"]
        batch, channels, *spatial = output.shape
        if not isinstance(channels, int) or channels % 8 or gradient.ndim != output.ndim:
            continue
        if any(user.target is aten.convolution.default for user in relu.users):
            bits = output.new_empty((batch, *spatial, channels // 8), dtype=torch.uint8)
            stopped = _replace_by_pair(relu, relu, library.relu, (input, limit), bits)
            _retarget(node, library.relu_backward, node.args[0], stopped)


def keep_statistics_wide(graph: Graph) -> None:
    """PyTorch's trace rounds a 16-bit norm's saved mean and deviation on the CPU, though its eager kernels do not."""
    gradients = set(_calls(graph, *_NORM_GRADIENTS))
    for norm in _calls(graph, *_BATCH_NORMS, *overloads("native_layer_norm native_group_norm")):
        values = list(norm.meta["val"])
        for at, result in _results(norm).items():
            if at in (1, 2) and values[at].element_size() == 2 and gradients.issuperset(result.users):
                values[at] = result.meta["val"] = torch.empty_like(values[at], dtype=torch.float32)
        norm.meta["val"] = tuple(values)


def recompute_batch_norms(graph: Graph) -> None:
    """An activation's slope is taken from the input of the batch norm before it, which backward reads anyway."""
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    for node in _calls(graph, *_ACTIVATION_GRADIENTS):
        kept = _uncopied(node.args[1])
        if node.target is aten.threshold_backward.default and kept.target is aten.relu.default and node.args[2] == 0:
            kept = kept.all_input_nodes[0]
        norm = _batch_norm_of(kept)
        if norm is None or not {1, 2} <= (results := _results(norm)).keys() or written.intersection(norm.args[:3]):
            continue
        if results[1].meta["val"].element_size() >= 4:  # or the saved statistics would be rounded
            again = _insert(node, library.batch_norm_output, (*norm.args[:3], results[1], results[2]), kept.meta["val"])
            node.update_arg(1, again)


def recompute_group_norms(graph: Graph) -> None:
    """Likewise, also through a cast. Under autocast the norm's output is twice the size of its input."""
    written = {node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    norms = set(_calls(graph, aten.native_group_norm.default))
    for node in _calls(graph, *_ACTIVATION_GRADIENTS) if norms else ():
        kept = _uncopied(node.args[1])
        is_cast = kept.target is aten._to_copy.default and why_unsupported(kept) is None
        output = _uncopied(kept.args[0]) if is_cast else kept
        norm = output.all_input_nodes[0] if output.target is operator.getitem and output.args[1] == 0 else None
        if norm is None or norm not in norms or _is_checkpointed(norm) or written.intersection(norm.args[:3]):
            continue
        results, is_rounded_twice = _results(norm), is_cast and output.meta["val"].element_size() < 4
        if {1, 2} <= results.keys() and results[1].meta["val"].element_size() >= 4 and not is_rounded_twice:
            args = _unwidened(norm.args[0]), *norm.args[1:3], results[1], results[2]
            node.update_arg(1, _insert(node, library.group_norm_output, args, kept.meta["val"]))


def trim_norm_gradients(graph: Graph) -> None:
    """They need the running statistics or the batch's. They widen their input themselves, so autocast's copy can go."""
    for node in _calls(graph, aten.native_batch_norm_backward.default):
        for at in (3, 4) if node.args[7] else (5, 6):
            node.update_arg(at, None)
    for node in _calls(graph, *overloads("native_layer_norm_backward native_group_norm_backward")):
        node.update_arg(1, _unwidened(node.args[1]))


def save_longest_concatenation(graph: Graph) -> None:
    """A dense block's batch norms read their input as the start of its last concatenation. The others need no copy."""
    targets = aten.native_batch_norm_backward.default, library.batch_norm_output
    longest: dict[Node, list[Node]] = {}
    for node in reversed(list(_calls(graph, aten.cat.default))):
        args: Any = node.args
        readers = [user for user in node.users if user.target in targets and why_unsupported(user) is None]
        parts, value = list(args[0]), node.meta["val"]
        if args[1:] != (1,) or not readers or _is_checkpointed(node) or not isinstance(channels := value.shape[1], int):
            continue
        whole = next((other for other, its_parts in longest.items() if its_parts[: len(parts)] == parts), None)
        if whole is None or whole.meta["val"].dtype is not value.dtype:
            longest[node] = parts
            continue
        for reader in (reader for reader in readers if whole < reader):
            start = _insert(reader, aten.slice.Tensor, (whole, 1, 0, channels), whole.meta["val"][:, :channels])
            reader.replace_input_with(node, start)


PASSES = (
    drop_aliases,
    share_casts,
    save_taps,
    save_masks,
    keep_statistics_wide,
    recompute_batch_norms,
    recompute_group_norms,
    trim_norm_gradients,
    save_longest_concatenation,
)
