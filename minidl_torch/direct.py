"""Forward and backward as an autograd function of our own, for the common graph that needs nothing of AOTAutograd's.

Its wrappers rebuild aliases, apply mutations, unwrap subclasses and save each activation as a tensor. Around a small
network that takes the host longer than the card needs for the whole step.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule, Node

from minidl_torch.aten import Precisions, precisions
from minidl_torch.aten.fakes import DTYPES
from minidl_torch.execution import Rehearsal, Stash, stand_in
from minidl_torch.execution.tensors import TORCH_DTYPES
from minidl_torch.graph import inputs_of, outputs_of
from minidl_torch.internals import (
    Signature,
    is_view_tensor,
    release_saved_tensors,
    wraps_other_tensors,
    writes_to_an_argument,
)
from minidl_torch.pieces import calls_of, cut, with_promised_strides
from minidl_torch.region import Hints, Region
from minidl_torch.variant import Variant, unstashing


def _sole_device(gm: GraphModule) -> torch.device | None:
    """Of a graph that is one region."""
    for node in inputs_of(gm):
        fake = node.meta.get("val")
        is_tensor = isinstance(fake, torch.Tensor) and fake.dtype in DTYPES and fake.layout == torch.strided
        if not (is_tensor or isinstance(fake, torch.SymInt | int)):
            return None
    pieces = cut(gm, {})
    has_constants = any(isinstance(node, Node) and node.op == "get_attr" for node in outputs_of(gm))
    return pieces[0].device if len(pieces) == 1 and not has_constants else None


def can_run_directly(forward: GraphModule, backward: GraphModule, signature: Signature) -> bool:
    """For graphs that have no unsupported node."""
    outputs, count = outputs_of(forward), signature.output_count
    if not all(isinstance(node, Node) for node in outputs):
        return False
    results, saved = outputs[:count], {node.name for node in outputs[count:]}
    tangents = [node for node in inputs_of(backward) if node.name not in saved]
    return (
        _sole_device(forward) is not None
        and _sole_device(backward) is not None
        and len(set(results)) == len(results)
        and [node.name.partition("_")[0] for node in tangents] == ["tangents"] * len(signature.differentiable)
        and len(outputs_of(backward)) == len(inputs_of(forward))
        and not any(writes_to_an_argument(node.target) for node in calls_of(backward))
    )


class Direct:
    def __init__(
        self,
        forward: GraphModule,
        backward: GraphModule,
        signature: Signature,
        resident: Collection[str],
        like: Mapping[Node, torch.Tensor],
        replay: bool,
    ) -> None:
        self.signature, outputs, gradients = signature, outputs_of(forward), outputs_of(backward)
        self.names = [node.name for node in outputs]
        self.receivers = [at for at, gradient in enumerate(gradients) if gradient is not None]
        self.others = [at for at in range(signature.output_count) if at not in signature.differentiable]

        def region(gm: GraphModule, free: Collection[int], like: Any, stashable: Any = None) -> Region:
            staying = {at for at, node in enumerate(inputs_of(gm)) if node.name in resident}
            return Region(gm, _sole_device(gm), Hints(staying, free, like, replay, stashable))

        saved = range(signature.output_count, len(outputs))
        passed_on = {node.name for node in with_promised_strides(backward, (), filter(None, gradients))}
        self.forward = region(forward, saved, {}, {at for at in saved if self.names[at] not in passed_on})
        likes = {at: like[node] for at, node in enumerate(gradients) if node in like}
        self.backward = region(backward, range(len(gradients)), likes)
        self.backward_variants: WeakKeyDictionary[Stash, dict[Precisions, Variant]] = WeakKeyDictionary()
        self.rehearsed: WeakKeyDictionary[Variant, None] = WeakKeyDictionary()

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if self.signature.written:
            torch.autograd.graph.increment_version([inputs[at] for at in self.signature.written])
        return CompiledFunction.apply((self, list(inputs)), *[inputs[at] for at in self.receivers])

    def run_forward(self, inputs: list[Any]) -> tuple[list[Any], tuple[Stash, tuple[int, ...]]]:
        """The results and what is saved, with the bundles last; and what backward must know of those."""
        variant, count = self.forward.variant(inputs), self.signature.output_count
        if variant not in self.rehearsed:
            with Rehearsal() as rehearsal:  # so that the kernels of both passes compile side by side
                *outputs, stash = variant.rehearse(inputs, rehearsal)
                later = outputs[count:] + [outputs[at] for at in self.signature.differentiable]
                self.backward_variant(later, stash, variant.stashed or ()).rehearse(later, rehearsal)
            self.rehearsed[variant] = None
        *outputs, stash = variant(inputs)
        return outputs, (stash, variant.stashed or ())

    def backward_variant(self, inputs: list[Any], stash: Stash, stashed: tuple[int, ...]) -> Variant:
        """For what forward has saved, followed by the tangents."""
        variants, precision = self.backward_variants.setdefault(stash, {}), precisions()
        if precision not in variants:
            places = {self.names[at]: place for at, place in zip(stashed, stash.places, strict=True)}
            loose = [name for name in self.names[self.signature.output_count :] if name not in places]
            sources = {name: at for at, name in enumerate(loose)}
            tangents = iter(range(len(loose) + len(stash.bundles), len(inputs)))
            members, positions, taken = {}, {}, []
            for at, node in enumerate(inputs_of(self.backward.gm)):
                if node.name in places:
                    members[at] = places[node.name]
                    (shape, dtype), strides = members[at].layout.spec, members[at].layout.strides
                    taken.append(stand_in(shape, strides, TORCH_DTYPES[dtype]))
                else:
                    positions[at] = sources[node.name] if node.name in sources else next(tangents)
                    taken.append(inputs[positions[at]])
            translation = self.backward.translate(taken, precision)
            translation, unpacked = unstashing(translation, stash, members, positions, len(loose))
            variants[precision] = Variant(translation, self.backward.device, self.backward.hints.replay, None, unpacked)
        return variants[precision]


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Direct, list[Any]], *receivers: torch.Tensor) -> tuple[torch.Tensor, ...]:
        direct, inputs = call
        ctx.direct, count = direct, direct.signature.output_count
        outputs, ctx.stashing = direct.run_forward(inputs)
        ctx.numbers = {}
        for at, output in enumerate(outputs):
            if not isinstance(output, torch.Tensor):
                ctx.numbers[at - count], outputs[at] = output, None
            elif is_view_tensor(output):  # autograd would forbid writing to it, or keep its base alive for ever
                outputs[at] = output.detach()
        ctx.save_for_backward(*outputs[count:])
        results = outputs[:count]
        ctx.mark_non_differentiable(*[results[at] for at in direct.others])
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *tangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        direct = ctx.direct
        if any(map(wraps_other_tensors, tangents)):
            kinds = ", ".join(type(tangent).__name__ for tangent in tangents)
            raise TypeError(f"the graph was compiled for plain tensors as its outputs' gradients, got {kinds}")
        inputs = [*ctx.saved_tensors, *[tangents[at] for at in direct.signature.differentiable]]
        release_saved_tensors(ctx)
        for at, number in ctx.numbers.items():
            inputs[at] = number
        run = direct.backward_variant(inputs, *ctx.stashing)
        if torch.is_grad_enabled():
            gradients = _Undifferentiable.apply(run, torch.empty(0, requires_grad=True), *inputs)
        else:
            gradients = run(inputs)
        return None, *[gradients[at] for at in direct.receivers]


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Callable[[list[Any]], list[Any]], tracked: torch.Tensor, *inputs: Any
    ) -> tuple[Any, ...]:
        return tuple(run(list(inputs)))

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor) -> None:
        raise RuntimeError("torch.compile does not support double backward; call the model uncompiled for that")
