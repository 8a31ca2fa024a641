"""A translated graph as a function, for one set of sizes."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from minidl.core.program import Value
from minidl_torch.aten import Translation
from minidl_torch.execution import Place, Rehearsal, Stash, executable, stand_in
from minidl_torch.freezing import Frozen


class Variant:
    def __init__(
        self,
        translation: Translation,
        device: torch.device,
        replay: bool,
        stashed: tuple[int, ...] | None = None,
        places: tuple[Place, ...] = (),
        frozen: Frozen | None = None,
    ) -> None:
        """The outputs at the positions `stashed` give way to their bundles and their `Stash`, which come last."""
        self.translation, self.device, self.stashed, self.frozen = translation, device, stashed, frozen
        program, count = translation.program, None if stashed is None else len(stashed)
        is_idle = not (program.nodes or program.outputs or program.writes) and stashed is None  # as for views alone
        self.run = None if is_idle else executable(program, device, translation.strides, replay, count, places)
        self.returned = len(program.outputs) - (count or 0)
        self.constants = [constant.to(device) for constant in translation.constants]
        self.viewed = [output.value for output in translation.outputs if output.kind == "input"]

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Empties the list."""
        translation = self.translation
        arguments = [inputs[at] for at in translation.arguments]
        arguments += self.frozen(inputs) + self.constants if self.frozen else self.constants
        bases: Any = {at: inputs[at] for at in self.viewed}
        inputs.clear()
        if translation.takes_seed:  # from PyTorch's generator, which `manual_seed`, checkpoints and CUDA graphs know
            arguments.append(torch.empty(2, dtype=torch.int64, device=self.device).random_())
        results = self.run(arguments) if self.run else []
        return translation.assemble(bases, results) + results[self.returned :]

    def rehearse(self, inputs: list[Any], rehearsal: Rehearsal) -> list[Any]:
        seed = [stand_in((2,), (1,), torch.int64)] * self.translation.takes_seed
        kept = self.frozen.rehearse(inputs, rehearsal) if self.frozen else []
        arguments = [inputs[at] for at in self.translation.arguments] + kept + self.constants + seed
        results = self.run.rehearse(arguments, rehearsal) if self.run else []
        return self.translation.assemble(inputs, results) + results[self.returned :]


def stashing(translation: Translation, allowed: Collection[int]) -> tuple[Translation, tuple[int, ...]]:
    """Drops those of the allowed outputs that have a result to themselves, and says which. Their results come last."""
    outputs, program = translation.outputs, translation.program
    uses = Counter(output.value for output in outputs if output.kind == "result")
    stashed = {
        at: number
        for at, (kind, number, steps) in enumerate(outputs)
        if at in allowed and kind == "result" and not steps and uses[number] == 1
    }
    order = [*sorted(uses.keys() - stashed.values()), *stashed.values()]
    numbers = {old: new for new, old in enumerate(order)}
    return replace(
        translation,
        program=replace(program, outputs=tuple(program.outputs[number] for number in order)),
        strides=tuple(translation.strides[number] for number in order),
        outputs=tuple(
            output._replace(value=numbers[output.value]) if output.kind == "result" else output
            for at, output in enumerate(outputs)
            if at not in stashed
        ),
    ), tuple(stashed)


def unstashing(
    translation: Translation,
    stash: Stash,
    members: Mapping[int, Place],
    positions: Mapping[int, int],
    first_bundle: int,
) -> tuple[Translation, tuple[Place, ...]]:
    """For a call in which the graph's inputs are `members` of a stash, or else have moved to `positions`."""
    program, count = translation.program, len(translation.arguments)
    values = dict(zip(translation.arguments, program.inputs, strict=False))
    passed, unpacked = [at for at in values if at not in members], [at for at in values if at in members]
    inputs = (*map(Value, stash.bundles), *[values[at] for at in passed], *program.inputs[count:])
    return replace(
        translation,
        program=replace(program, inputs=(*inputs, *[values[at] for at in unpacked])),
        arguments=(*range(first_bundle, first_bundle + len(stash.bundles)), *[positions[at] for at in passed]),
        outputs=tuple(
            output._replace(value=positions[output.value]) if output.kind == "input" else output
            for output in translation.outputs
        ),
    ), tuple(members[at] for at in unpacked)
