"""Small programs that are called over and over, where the host's time for each call is what counts.

In a loop PyTorch's allocator hands out the same addresses again and again. So each launch keeps the driver's arguments
for the addresses that it has seen, and a call only allocates, looks those up and launches.
"""

from collections.abc import Callable
from functools import lru_cache, partial, reduce
from itertools import starmap
from operator import itemgetter, or_
from typing import Any

import torch

from minidl_cupy.compiler.layout import VECTOR_BYTES
from minidl_cupy.device.interface import ADDRESSES_KEPT
from minidl_cupy.device.kernel import Launch, Pointer
from minidl_torch.execution.card import Card
from minidl_torch.execution.routine import CardExecutable, Routine
from minidl_torch.internals import cuda_state_getters

_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride


def _binder(card: Card, launch: Launch, places: dict[int, tuple[int, int]]) -> tuple[Any, ...]:
    """A function that picks the launch's addresses and the stream, one that binds it to those, and the slow way.

    `places` has each slot's position among a call's addresses, and its offset there.
    """
    device, slots = card.engine.device, list(dict.fromkeys(pointer.buffer for pointer in launch.packed.pointers))
    function = device.functions[launch.kernel]
    pack = device.packer(launch, {slot: Pointer(number, places[slot][1]) for number, slot in enumerate(slots)})

    @lru_cache(ADDRESSES_KEPT)  # equal layers share a program, and each has addresses of its own
    def bind(picked: tuple[int, ...]) -> tuple[Any, ...]:
        params = pack(picked)
        return *device.bound_start(function, launch, params, picked[-1]), params

    pick = itemgetter(*[places[slot][0] for slot in slots], -1)
    return pick, bind, partial(card.in_stream, device.start, function, launch)


class _Prebound:
    def __init__(self, general: CardExecutable) -> None:
        self.general, self.card, self.empty = general, general.card, general.card.empty
        self.strides: tuple[Any, ...] | None = None
        self.index = self.card.device.index or 0
        getters: list[Any] = cuda_state_getters() if self.card.device.type == "cuda" else [int, int]  # or always 0
        self.current_card, self.stream = getters[:2]

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        addresses = [*map(_address, inputs)]
        is_aligned = not reduce(or_, addresses) % VECTOR_BYTES
        if not is_aligned or tuple(map(_strides, inputs)) != self.strides or self.current_card() != self.index:
            return self._run_and_learn(inputs, is_aligned)
        made = [*starmap(self.empty, self.births)]
        addresses += map(_address, made)
        addresses.append(self.stream(self.index))
        for pick, bind, start in self.launches:
            call, _kept, params = bind(pick(addresses))
            if call()[0]:
                start(params)  # which gives a new thread its context, or else raises
        return made[: self.output_count]

    def _run_and_learn(self, inputs: list[torch.Tensor], is_aligned: bool) -> list[torch.Tensor]:
        """Only the first strides that come aligned are learnt."""
        strides, results = tuple(map(_strides, inputs)), self.general(inputs)
        if self.strides is None and is_aligned and (routine := self.general.routines.get((strides, (), True))):
            self._learn(routine, len(strides))
            self.strides = strides
        return results

    def _learn(self, routine: Routine, input_count: int) -> None:
        births = dict(routine.outputs)
        for born, _, _ in routine.steps:
            births.update({slot: tuple(tensor) for slot, *tensor in born})
        places = {slot: (at, 0) for at, slot in enumerate([*range(input_count), *births])}
        for _, runner, _ in routine.steps:
            places |= {slot: (places[owner][0], offset) for slot, owner, offset in runner.segment.places}
        self.births, self.output_count = list(births.values()), len(routine.outputs)
        self.launches = [_binder(self.card, task.work, places) for task in routine.lowered.tasks]  # type: ignore[arg-type]


def prebound(executable: Callable[[list[torch.Tensor]], list[Any]]) -> Callable[[list[torch.Tensor]], list[Any]]:
    """A quicker executable, for a program that has inputs, writes none, checks nothing and stashes nothing."""
    return _Prebound(executable).__call__ if isinstance(executable, CardExecutable) else executable
