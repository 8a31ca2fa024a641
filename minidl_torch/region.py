"""A graph of supported nodes as a function. It is translated for each set of sizes that it meets."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.fx import GraphModule

from minidl_torch.aten import Precisions, Translation, precisions, translate
from minidl_torch.aten.fakes import SYMBOLIC, Symbols
from minidl_torch.execution import Rehearsal
from minidl_torch.freezing import Folder, freeze
from minidl_torch.variant import Variant, stashing

MAX_TRANSLATIONS = 64


class Hints(NamedTuple):
    """What a region may assume. Inputs and outputs go by position."""

    resident: Collection[int]  # the inputs that stay where they are from call to call
    free: Collection[int]  # the outputs that may have any strides
    like: Mapping[int, torch.Tensor]  # of those, the ones that are best given a fake tensor's
    replay: bool
    stashable: Collection[int] | None = None  # of those too, the ones that need not be tensors at all
    freezing: bool = False  # whether work on the resident inputs alone may be kept


class Region:
    def __init__(self, gm: GraphModule, device: torch.device | None, hints: Hints) -> None:
        self.gm, self.device, self.hints = gm, device or torch.device("cpu"), hints
        self.fakes = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]
        self.numbers = [at for at, fake in enumerate(self.fakes) if not isinstance(fake, torch.Tensor)]
        self.resizable = [
            at
            for at, fake in enumerate(self.fakes)
            if isinstance(fake, torch.Tensor) and any(isinstance(size, SYMBOLIC) for size in fake.shape)
        ]
        self.variants: dict[Hashable, Variant] = {}  # the latest used is the last
        self.folders: WeakValueDictionary[Hashable, Folder] = WeakValueDictionary()

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Empties the list."""
        return self.variant(inputs)(inputs)

    def rehearse(self, inputs: list[Any], rehearsal: Rehearsal) -> list[Any]:
        return self.variant(inputs).rehearse(inputs, rehearsal)

    def variant(self, inputs: list[Any]) -> Variant:
        precision = precisions()
        key = (precision, *[repr(inputs[at]) for at in self.numbers], *[inputs[at].shape for at in self.resizable])
        known = self.variants.pop(key, None)
        variant = self.variants[key] = known or self._new_variant(inputs, precision)
        return variant

    def translate(self, inputs: list[Any], precision: Precisions) -> Translation:
        translation = translate(self.gm, inputs, self.hints.free, precision)
        program, strides, symbols = translation.program, list(translation.strides), Symbols(self.fakes, inputs)
        for at, fake in self.hints.like.items():
            kind, number, steps = translation.outputs[at]
            if kind == "result" and not steps and strides[number] is None:
                strides[number] = symbols.strides(fake, program.outputs[number].spec.shape)
        taken = zip(translation.arguments, program.inputs, strict=False)
        resident = program.resident.union(value for at, value in taken if at in self.hints.resident)
        return replace(translation, program=replace(program, resident=resident), strides=tuple(strides))

    def _new_variant(self, inputs: list[Any], precision: Precisions) -> Variant:
        if len(self.variants) >= MAX_TRANSLATIONS:
            self.variants.pop(next(iter(self.variants.copy())), None)
        translation, stashed, frozen = self.translate(inputs, precision), None, None
        if self.hints.freezing:
            translation, frozen = freeze(translation, inputs, self.device, self.folders)
        if self.hints.stashable is not None:
            translation, stashed = stashing(translation, self.hints.stashable)
        return Variant(translation, self.device, self.hints.replay, stashed, frozen=frozen)
