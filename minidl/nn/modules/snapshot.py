"""A record of a module tree's state, by which a load that fails half way is undone."""

import contextlib
import copy
from collections.abc import Callable
from itertools import chain
from typing import Any

from minidl.autograd import no_grad
from minidl.nn.modules.tree import ModuleTree
from minidl.tensor import Tensor
from minidl.tensor.storage import Storage


def _identities(container: Any) -> list[int]:
    return list(map(id, chain(container, container.values() if isinstance(container, dict) else ())))


def _refill(container: Any, contents: Any) -> None:
    if _identities(container) != _identities(contents):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)


class Snapshot:
    """Covers each module's attributes, the items of its lists, dicts and sets, and the values of all their tensors.

    The values are lazy copies, so only a tensor that is written while the snapshot lives takes more memory.
    """

    def __init__(self, root: ModuleTree) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._aliases: list[tuple[Tensor, Tensor, type[Tensor]]] = []
        self._values: dict[Storage, tuple[int, Tensor]] = {}
        self._extra_states: list[tuple[Callable[[Any], None], Any]] = []
        for module in root.modules():
            for container in (vars(module), *vars(module).values()):
                if isinstance(container, dict | list | set):
                    self._containers.append((container, container.copy()))
                    for item in container.values() if isinstance(container, dict) else container:
                        if isinstance(item, Tensor):
                            self._keep(item)

    def _keep(self, tensor: Tensor) -> None:
        storage = tensor._storage
        self._aliases.append((tensor, tensor.data, type(tensor)))  # a lazy layer's tensors change their class
        if storage not in self._values:
            self._values[storage] = storage.changes, storage.tensor().clone()

    def move_to_host(self, tensor: Tensor) -> None:
        """For a tensor that is about to be written: a model may fill its card, and leave no room for a copy."""
        if tensor._storage in self._values:
            changes, values = self._values[tensor._storage]
            self._values[tensor._storage] = changes, values.cpu()

    def keep_extra_state(self, module: Any) -> None:
        with contextlib.suppress(Exception):  # a module may have no such state until its first load
            self._extra_states.append((module.set_extra_state, copy.deepcopy(module.get_extra_state())))

    def restore(self) -> None:
        try:
            for set_extra_state, state in reversed(self._extra_states):
                set_extra_state(state)
        finally:
            for container, contents in self._containers:
                _refill(container, contents)
            with no_grad():
                for tensor, alias, kind in self._aliases:
                    tensor.data, tensor.__class__ = alias, kind
                for storage, (changes, values) in self._values.items():
                    unseen_writes = storage.shared and not storage.write_refusal
                    if storage.changes != changes or unseen_writes:
                        storage.tensor().copy_(values)
