"""Runs PyTorch eagerly, and each of its operators a second time through minidl's table."""

import operator

import torch
from torch.fx import Graph, GraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from minidl_torch.aten import translate, why_unsupported
from minidl_torch.execution import executable

CPU = torch.device("cpu")
ROUNDINGS = 16  # of a result, at most: a formula's few steps, or the short sums of these tests


def run_graph(gm, inputs, free=()):
    translation = translate(gm, inputs, free)
    given = [inputs[at].detach() for at in translation.arguments] + list(translation.constants)
    if translation.takes_seed:
        given.append(torch.empty(2, dtype=torch.int64).random_())
    return translation.assemble(inputs, executable(translation.program, CPU, translation.strides)(given))


def graph_of_call(target, args, kwargs, result):
    """A graph of the one call, its node and its inputs. Real tensors describe themselves as well as fake ones do."""
    graph, inputs = Graph(), []

    def placeholder(tensor):
        node = graph.placeholder(f"input{len(inputs)}")
        node.meta["val"] = tensor
        inputs.append(tensor)
        return node

    node = graph.call_function(target, *tree_map_only(torch.Tensor, placeholder, (tuple(args), kwargs)))
    node.meta["val"], outputs = result, [node]
    if isinstance(result, list | tuple):
        outputs = [graph.call_function(operator.getitem, (node, at)) for at in range(len(result))]
        for output, value in zip(outputs, result, strict=True):
            output.meta["val"] = value
    graph.output(outputs)
    return GraphModule({}, graph), node, inputs


def assert_agree(found, expected, target):
    tolerance = scale = 0
    if expected.is_floating_point() and expected.numel():
        tolerance, scale = ROUNDINGS * torch.finfo(expected.dtype).eps, expected.nan_to_num(0, 0, 0).abs().max().item()
    options = {"rtol": tolerance, "atol": tolerance * max(scale, 1), "equal_nan": True}
    torch.testing.assert_close(found, expected, **options, msg=lambda text: f"{target}: {text}")


class Shadow(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.checked, self.refused = set(), {}

    def __torch_dispatch__(self, target, types, args=(), kwargs=None):
        result = target(*args, **(kwargs or {}))
        if target._schema.is_mutable:
            return result
        gm, node, inputs = graph_of_call(target, args, kwargs or {}, result)
        if reason := why_unsupported(node):
            self.refused[target] = reason
            return result
        self.checked.add(target)
        has_values = torch.Tag.nondeterministic_seeded not in target.tags and "empty" not in target.name()
        expected = result if isinstance(result, list | tuple) else [result]
        for ours, theirs in zip(self.run(gm, inputs), expected, strict=True):
            if theirs is not None and ours is not None and has_values:
                assert_agree(ours, theirs, target)
        return result

    @staticmethod
    def run(gm, inputs):
        """A view of an input would be taken by PyTorch, so each result is copied."""
        output = gm.graph.output_node()
        for result in output.all_input_nodes:
            if isinstance(value := result.meta["val"], torch.Tensor):
                with gm.graph.inserting_before(output):
                    copy = gm.graph.call_function(torch.ops.aten.clone.default, (result,))
                copy.meta["val"] = value.clone()
                output.replace_input_with(result, copy)
        return run_graph(gm, inputs)
