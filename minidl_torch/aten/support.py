"""Whether minidl runs a node. That depends on dtypes and arguments too, so each distinct call is tried in a trace."""

import operator
from typing import Any

import torch
from torch.fx import Node

from minidl.core.program import Value
from minidl.core.spec import Spec
from minidl_torch.aten.fakes import DTYPES, SYMBOLIC, Symbols, example, tensors_in
from minidl_torch.aten.table import RULES, Precisions, Unsupported, aten
from minidl_torch.aten.tracing import NodeTracer

_ATTENTION = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_ATTENTION_LIMITS = "minidl's fused attention is for 16 bits, and off Hopper for narrow heads and short sequences"
_LEFT_TO_PYTORCH = {
    **{
        getattr(aten, f"_scaled_dot_product_{kind}{suffix}"): _ATTENTION_LIMITS
        for kind in _ATTENTION
        for suffix in ("", "_backward")
    },
    **dict.fromkeys((aten.as_strided, aten.as_strided_scatter), "it depends on how a tensor lies in memory"),
}

_TRIALS_KEPT = 8192
_trials: dict[Any, str | None] = {}


def why_unsupported(node: Node) -> str | None:
    """The reason why a node must stay in PyTorch, or None if `translate` takes it."""
    if node.op in ("placeholder", "output"):
        return None
    if node.op == "get_attr":
        constant = operator.attrgetter(str(node.target))(node.graph.owning_module)
        return why_not_tensors([constant]) if isinstance(constant, torch.Tensor) else "it is not a tensor"
    if node.target is operator.getitem:
        return why_unsupported(node.all_input_nodes[0])
    if node.target not in RULES:
        return _LEFT_TO_PYTORCH.get(getattr(node.target, "overloadpacket", None), "minidl has no such operator")
    if any("val" not in each.meta for each in (node, *node.all_input_nodes)):
        return "PyTorch recorded no shapes for it"
    values = [each.meta["val"] for each in (node, *node.all_input_nodes)]
    tensors = [tensor for value in values for tensor in tensors_in(value)]
    if any(example(value) is None for value in values if isinstance(value, SYMBOLIC)):
        return "it takes a number that depends on a tensor's values"
    if reason := why_not_tensors(tensors):
        return reason
    if node.target is aten.copy_.default and node.all_input_nodes[0].op != "placeholder":
        return "it writes to a tensor that is not an input of the graph"
    device_type = tensors[0].device.type if tensors else "cpu"
    key = (node.target, device_type, *map(_signature, (node.args, tuple(node.kwargs.items()), values[0])))
    if key not in _trials:
        if len(_trials) >= _TRIALS_KEPT:
            _trials.clear()
        _trials[key] = _trial(node, device_type)
    return _trials[key]


def why_not_tensors(tensors: list[torch.Tensor]) -> str | None:
    for tensor in tensors:
        if tensor.dtype not in DTYPES:
            return f"minidl has no {tensor.dtype}"
        if tensor.layout is not torch.strided:
            return f"minidl has no {tensor.layout} tensors"
        if tensor.is_neg():
            return "it takes a lazily negated view"
        if any(example(size) is None for size in tensor.shape):
            return "a size depends on a tensor's values"
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        return f"its tensors are on {' and '.join(sorted(map(str, devices)))}"
    return next(
        (f"minidl has no {device.type} device" for device in devices if device.type not in ("cpu", "cuda")), None
    )


def _signature(given: Any) -> Any:
    if isinstance(given, Node):
        return _signature(given.meta["val"])
    if isinstance(given, torch.Tensor):
        return given.dtype, *map(example, given.shape)
    if isinstance(given, list | tuple):
        return tuple(map(_signature, given))
    return repr(example(given))  # which tells 1, 1.0 and True apart


def _stand_in(node: Node) -> Any:
    fake = node.meta["val"]
    if isinstance(fake, torch.Tensor):
        return Value(Spec(tuple(map(example, fake.shape)), DTYPES[fake.dtype]))
    return example(fake)


def _trial(node: Node, device_type: str) -> str | None:
    tracer = NodeTracer(device_type, Precisions(), Symbols())
    try:
        with tracer.active():
            tracer.run_node(node, _stand_in)
    except Unsupported as refusal:
        return str(refusal)
    except Exception as error:  # PyTorch then runs it, or raises its own error
        return f"minidl refuses its arguments ({error})"
    return None
