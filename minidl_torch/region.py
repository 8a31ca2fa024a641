"""A graph of supported nodes as a function. It is translated for each set of sizes that it meets."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from minidl_torch.aten import Precisions, Translation, precisions, translate
from minidl_torch.aten.fakes import SYMBOLIC, Symbols
from minidl_torch.execution import Executable, Rehearsal, executable, stand_in

MAX_TRANSLATIONS = 64


class Hints(NamedTuple):
    """What a region may assume. Inputs and outputs go by position."""

    resident: Collection[int]  # the inputs that stay where they are from call to call
    free: Collection[int]  # the outputs that may have any strides
    like: Mapping[int, torch.Tensor]  # of those, the ones that are best given a fake tensor's
    replay: bool


class _Variant(NamedTuple):
    translation: Translation
    run: Executable | None  # None where there is nothing to compute, as for views
    constants: list[torch.Tensor]
    viewed: list[int]  # the inputs that outputs are views of


class Region:
    def __init__(self, gm: GraphModule, device: torch.device | None, hints: Hints) -> None:
        self.gm, self.device, self.hints = gm, device, hints
        self.fakes = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]
        self.numbers = [at for at, fake in enumerate(self.fakes) if not isinstance(fake, torch.Tensor)]
        self.resizable = [
            at
            for at, fake in enumerate(self.fakes)
            if isinstance(fake, torch.Tensor) and any(isinstance(size, SYMBOLIC) for size in fake.shape)
        ]
        self.variants: dict[Hashable, _Variant] = {}  # the latest used is the last

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Empties the list."""
        translation, run, constants, viewed = self._variant(inputs)
        arguments = [inputs[at] for at in translation.arguments] + constants
        bases: Any = {at: inputs[at] for at in viewed}
        inputs.clear()
        if translation.takes_seed:  # from PyTorch's generator, which `manual_seed`, checkpoints and CUDA graphs know
            arguments.append(torch.empty(2, dtype=torch.int64, device=self.device).random_())
        return translation.assemble(bases, run(arguments) if run else [])

    def rehearse(self, inputs: list[Any], rehearsal: Rehearsal) -> list[Any]:
        translation, run, constants, _ = self._variant(inputs)
        seed = [stand_in((2,), (1,), torch.int64)] * translation.takes_seed
        arguments = [inputs[at] for at in translation.arguments] + constants + seed
        return translation.assemble(inputs, run.rehearse(arguments, rehearsal) if run else [])

    def _variant(self, inputs: list[Any]) -> _Variant:
        precision = precisions()
        key = (precision, *[repr(inputs[at]) for at in self.numbers], *[inputs[at].shape for at in self.resizable])
        known = self.variants.pop(key, None)
        variant = self.variants[key] = known or self._translate(inputs, precision)
        return variant

    def _translate(self, inputs: list[Any], precision: Precisions) -> _Variant:
        if len(self.variants) >= MAX_TRANSLATIONS:
            self.variants.pop(next(iter(self.variants.copy())), None)
        translation = translate(self.gm, inputs, self.hints.free, precision)
        program, strides, symbols = translation.program, list(translation.strides), Symbols(self.fakes, inputs)
        for at, fake in self.hints.like.items():
            kind, number, steps = translation.outputs[at]
            if kind == "result" and not steps and strides[number] is None:
                strides[number] = symbols.strides(fake, program.outputs[number].spec.shape)
        taken = zip(translation.arguments, program.inputs, strict=False)
        staying = [value for at, value in taken if at in self.hints.resident]
        program = replace(program, resident=program.resident.union(staying))
        is_idle = not (program.nodes or program.outputs or program.writes)
        return _Variant(
            translation,
            None if is_idle else executable(program, self.device or torch.device("cpu"), strides, self.hints.replay),
            [constant.to(self.device) for constant in translation.constants],
            [output.value for output in translation.outputs if output.kind == "input"],
        )
