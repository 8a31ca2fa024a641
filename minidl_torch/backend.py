"""The entry point by which `torch.compile` finds minidl. AOTAutograd differentiates, and minidl runs its graphs."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from minidl_torch.aten import decompositions, partition, rewrite
from minidl_torch.aten.fakes import example, is_dense
from minidl_torch.direct import Direct, can_run_directly
from minidl_torch.execution import Rehearsal
from minidl_torch.graph import CompiledGraph, has_fixed_sizes, inputs_of, outputs_of, stand_in_for
from minidl_torch.internals import (
    aot_autograd,
    autograd_is_compiled,
    boxed,
    decline_donated_buffers,
    has_plain_tensors,
    min_cut_partition,
    plain_signature,
    static_input_positions,
)
from minidl_torch.options import Options, read_options
from minidl_torch.pieces import unsupported_nodes, with_promised_strides
from minidl_torch.report import Fallback, counted, describe, forget, note


def _has_shape_of(gradient: Any, primal: Any) -> bool:
    if not (isinstance(gradient, torch.Tensor) and isinstance(primal, torch.Tensor)) or primal.layout != torch.strided:
        return False
    shape = list(map(example, primal.shape))
    return None not in shape and shape == list(map(example, gradient.shape)) and is_dense(primal)


class _Compilation:
    """AOTAutograd's callbacks for one of Dynamo's graphs. It passes nodes from forward to backward by name."""

    def __init__(self, options: Options, gm: GraphModule, example_inputs: Sequence[Any]) -> None:
        self.options, self.autograd_is_compiled = options, autograd_is_compiled()
        self.plain_inputs = len(example_inputs) if has_plain_tensors(gm, example_inputs) else 0
        self.direct: Direct | None = None
        self.trains = False
        self.forward_code = ""
        self.private: set[str] = set()  # saved for backward, and read there by our own kernels alone
        self.resident: set[str] = set()
        self.primals: list[Any] = []  # the forward graph's inputs, as fake tensors
        self.fallbacks: list[Fallback] = []
        self.backward_module: GraphModule | None = None  # known before AOTAutograd asks for it, at the first backward
        self.backward_graphs: dict[str, CompiledGraph] = {}  # by source code

    def unsupported(self, gm: GraphModule, graph: str) -> dict[Node, str]:
        found = unsupported_nodes(gm)
        calls = (node for node in found if node.target is not operator.getitem)
        self.fallbacks += [describe(node, found[node], graph) for node in calls]
        return found

    def partition(self, joint: GraphModule, inputs: Sequence[Any], **settings: Any) -> tuple[GraphModule, GraphModule]:
        self.trains = True
        if self.autograd_is_compiled:  # so backward needs PyTorch's own operators and strides
            return min_cut_partition(joint, inputs, **settings)
        forward, backward = partition(joint, inputs, **settings)
        seen = with_promised_strides(backward, self.unsupported(backward, "backward"), ())
        returned = [node for node in outputs_of(forward)[: settings["num_fwd_outputs"]] if isinstance(node, Node)]
        self.private = {node.name for node in inputs_of(backward)} - {node.name for node in (*seen, *returned)}
        self.forward_code, self.backward_module = forward.code, backward
        return forward, backward

    def forward(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        unsupported, inputs = self.unsupported(gm, "forward"), inputs_of(gm)
        if self.options.strict and self.fallbacks:
            lines = "".join(f"\n  {fallback}" for fallback in counted(self.fallbacks))
            raise NotImplementedError(f"the minidl backend is strict, and these would stay in PyTorch:{lines}")
        note(self.fallbacks)
        decline_donated_buffers()
        static = set(static_input_positions())
        self.resident = {node.name for at, node in enumerate(inputs) if at in static}
        self.primals = [node.meta.get("val") for node in inputs]
        visible = [node for node in outputs_of(gm) if isinstance(node, Node) and node.name not in self.private]
        freezing = self.options.freezing and not self.trains
        graph = CompiledGraph(gm, unsupported, visible, self.resident, {}, self.options.cudagraphs, freezing)
        must_rehearse = has_fixed_sizes(gm)
        # AOTAutograd changes the graphs after their partition, where saved tensors have hooks that it can trace.
        if self.backward_module and self.plain_inputs and not self.fallbacks and gm.code == self.forward_code:
            backward, signature = self.backward_module, plain_signature(self.plain_inputs)
            if signature and can_run_directly(gm, backward, signature):
                like, replay = self.gradients_like(backward), self.options.cudagraphs
                self.direct = Direct(gm, backward, signature, self.resident, like, replay)

        def run(inputs: list[Any]) -> list[Any]:
            nonlocal must_rehearse
            if must_rehearse:
                self.rehearse(gm, graph, inputs)
                must_rehearse = False
            return graph(inputs)

        return boxed(run)

    def backward(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return boxed(self.backward_graph(gm))

    def gradients_like(self, backward: GraphModule) -> dict[Node, torch.Tensor]:
        """Autograd takes a gradient in any strides, but copies one that lacks its parameter's."""
        return {
            gradient: primal
            for gradient, primal in zip(outputs_of(backward), self.primals, strict=False)
            if isinstance(gradient, Node) and _has_shape_of(gradient.meta.get("val"), primal)
        }

    def backward_graph(self, gm: GraphModule) -> CompiledGraph:
        if gm.code not in self.backward_graphs:
            like = self.gradients_like(gm)
            graph = CompiledGraph(gm, unsupported_nodes(gm), (), self.resident, like, self.options.cudagraphs)
            self.backward_graphs[gm.code] = graph
        return self.backward_graphs[gm.code]

    def rehearse(self, gm: GraphModule, graph: CompiledGraph, inputs: list[Any]) -> None:
        """Has the kernels of all regions, forward and backward, compile side by side."""
        with Rehearsal() as rehearsal:
            pairs = zip(outputs_of(gm), graph.rehearse(inputs, rehearsal), strict=True)
            saved = {node.name: value for node, value in pairs if isinstance(node, Node)}
            if (backward := self.backward_module) and has_fixed_sizes(backward):
                taken = [saved[node.name] if node.name in saved else stand_in_for(node) for node in inputs_of(backward)]
                self.backward_graph(backward).rehearse(taken, rehearsal)


def compile_graph(
    gm: GraphModule, example_inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    compilation = _Compilation(read_options(mode, options), gm, example_inputs)
    rewrite(gm)
    wrapped = aot_autograd(
        fw_compiler=compilation.forward,
        bw_compiler=compilation.backward,
        partition_fn=compilation.partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(gm, example_inputs)
    direct = compilation.direct
    if direct is None:
        return wrapped
    is_fake = direct.signature.is_first_call_fake

    def call(*inputs: Any) -> Any:
        nonlocal is_fake
        if is_fake or not torch.is_grad_enabled():  # the graph may turn it on by itself
            is_fake = False
            return wrapped(*inputs)
        return direct(*inputs)

    return torch.compiler.disable(call) if is_fake else call  # Dynamo itself disables only a whole graph's function


compile_graph.reset = forget  # type: ignore[attr-defined]  # for `torch.compiler.reset`
