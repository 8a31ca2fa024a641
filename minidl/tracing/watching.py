"""Notices changes to the Python state that a trace may have read.

From the compiled function it follows closures, the globals and attributes that the user's code names, and containers.
An object with an `_unguarded` tuple, such as a module or an optimizer, has all its attributes followed but those.
"""

import functools
import sys
from collections.abc import Iterator
from itertools import chain, repeat
from operator import attrgetter, is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from minidl.tensor import Tensor
from minidl.tensor.storage import Storage
from minidl.tracing.errors import PACKAGE_FOLDER

MISSING: Any = type("Missing", (), {})()

_LARGEST_CONTAINER = 16384  # anything larger is data, and only its identity is watched
_PLAIN = frozenset({bool, int, float, str, bytes, type(None)})
_contents = attrgetter("cell_contents")


@functools.cache
def _library_folders() -> tuple[str, ...]:
    import sysconfig  # here, to keep `import minidl` quick

    return (PACKAGE_FOLDER, "<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


def _is_users(owner: Any) -> bool:
    kind = owner if isinstance(owner, type) else type(owner)
    if kind.__name__ in ("Namespace", "SimpleNamespace") or kind.__module__ == "__main__":
        return True
    module = owner if isinstance(owner, ModuleType) else sys.modules.get(kind.__module__)
    if module is None:
        return True
    path = vars(module).get("__file__")
    return path is not None and not path.startswith(_library_folders())


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def same(first: Any, second: Any) -> bool:
    """The same object, or equal plain values."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) in (tuple, list):
        return len(first) == len(second) and all(map(same, first, second))
    return type(first) in _PLAIN and first == second


def _is_traced(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value._storage) is not Storage


def _is_ready_state(value: Any) -> bool:
    """Whether it holds only tensors that exist outside the trace."""
    if isinstance(value, dict):
        return all(map(_is_ready_state, value.values()))
    return value is None or (isinstance(value, Tensor) and not _is_traced(value))


class Watcher:
    """Collects the state before and during a trace."""

    def __init__(self) -> None:
        self.dicts: list[tuple[dict[Any, Any], dict[Any, Any], tuple[str, ...] | None]] = []  # with copy and exceptions
        self.lists: list[tuple[list[Any], list[Any]]] = []
        self.items: dict[tuple[int, Any], tuple[dict[Any, Any], Any, Any]] = {}
        self.cells: list[tuple[CellType, Any]] = []
        self.seen: dict[int, Any] = {}
        self._names = {"forward", "__call__"}
        self._owners: list[tuple[Any, set[str]]] = []  # objects watched by name, with the names tried so far

    def watch(self, root: Any, unguarded: tuple[str, ...] | None = None) -> None:
        if id(root) in self.seen:
            return
        pending = [(root, unguarded)]
        while pending:
            while pending:
                obj, unguarded = pending.pop()
                if type(obj) not in _PLAIN and id(obj) not in self.seen:
                    self.seen[id(obj)] = obj
                    pending.extend(self._visit(obj, unguarded, is_root=obj is root))
            pending = [(child, None) for owner, tried in self._owners for child in self._visit_names(owner, tried)]

    def _visit(self, obj: Any, unguarded: tuple[str, ...] | None, is_root: bool) -> list[tuple[Any, Any]]:
        children: Any = ()
        if isinstance(obj, Tensor) or (isinstance(obj, dict | list | tuple) and len(obj) > _LARGEST_CONTAINER):
            return []
        if isinstance(obj, dict):
            self.dicts.append((obj, dict(obj), unguarded))
            children = [value for key, value in obj.items() if not (type(key) is str and key in (unguarded or ()))]
        elif isinstance(obj, list | tuple):
            children = obj
            if isinstance(obj, list):
                self.lists.append((obj, list(obj)))
        elif isinstance(obj, MethodType):
            children = obj.__self__, obj.__func__
        elif isinstance(obj, functools.partial):
            children = obj.func, obj.args, obj.keywords
        elif isinstance(obj, FunctionType):
            return [(child, None) for child in self._visit_function(obj, is_root)]
        elif hasattr(type(obj), "_unguarded"):
            if _is_users(obj):
                self._owners.append((type(obj), set()))
            return [(vars(obj), tuple(obj._unguarded))]
        elif hasattr(obj, "__dict__") and _is_users(obj):
            self._owners.append((obj, set()))
            children = (type(obj),)
        return [(child, unguarded) for child in children]

    def _visit_function(self, function: FunctionType, is_root: bool) -> list[Any]:
        code = function.__code__
        if code.co_filename.startswith(_library_folders()) and not is_root:
            return [vars(function).get("__wrapped__")]
        names = set(_names(code))
        self._names |= names
        children = [self._item(function.__globals__, name) for name in names if name in function.__globals__]
        for cell in function.__closure__ or ():
            try:
                self.cells.append((cell, cell.cell_contents))
            except ValueError:  # a variable that is not bound yet
                continue
            children.append(cell.cell_contents)
        return [*children, function.__defaults__]

    def _visit_names(self, owner: Any, tried: set[str]) -> list[Any]:
        names = self._names - tried
        tried |= names
        if isinstance(owner, type):
            found = [vars(kind)[name] for kind in owner.__mro__ for name in names & vars(kind).keys()]
            return [getattr(item, "fget", None) or getattr(item, "__func__", item) for item in found]
        return [self._item(vars(owner), name) for name in names & vars(owner).keys()]

    def _item(self, mapping: dict[Any, Any], key: Any) -> Any:
        return self.items.setdefault((id(mapping), key), (mapping, key, mapping[key]))[2]

    def take_assignments(self) -> list[tuple[dict[Any, Any], Any, Any]]:
        """Finds where the trace stored tensors, as (dict, key, earlier value), and stops watching those places."""
        found = {place: item for place, item in self.items.items() if _is_traced(item[0].get(item[1]))}
        for place in found:
            del self.items[place]
        for number, (mapping, before, unguarded) in enumerate(self.dicts):
            keys = tuple(key for key, value in mapping.items() if _is_traced(value))
            if keys:
                found.update({(id(mapping), key): (mapping, key, before.get(key, MISSING)) for key in keys})
                self.dicts[number] = (mapping, before, (*(unguarded or ()), *keys))
        return list(found.values())

    def accept_new_state(self) -> None:
        """State that was made ready outside the trace was the same to it as state made earlier."""
        for mapping, before, unguarded in list(self.dicts):
            if unguarded is not None and len(mapping) > len(before):
                for key, value in mapping.items():
                    if key not in before and _is_ready_state(value):
                        before[key] = value
                        self.watch(value, unguarded)

    def roll_back(self) -> None:
        """Undoes what a failed trace changed."""
        for mapping, before, _ in self.dicts:
            if len(mapping) != len(before) or not all(map(is_, mapping.values(), before.values())):
                mapping.clear()
                mapping.update(before)
        for mapping, key, value in self.items.values():
            mapping[key] = value
        for items, earlier in self.lists:
            items[:] = earlier


class Snapshot:
    """The watched state, laid out so that comparing it runs no Python code for each item."""

    def __init__(self, watcher: Watcher) -> None:
        items = list(watcher.items.values())
        whole: list[tuple[Any, Any, Any]] = [(now, then, repeat("a list item")) for now, then in watcher.lists]
        for mapping, before, unguarded in watcher.dicts:
            skipped = [key for key in unguarded or () if key in mapping or key in before]
            if skipped:
                ignored = dict.fromkeys(skipped)
                items += [(mapping, key, value) for key, value in before.items() if key not in ignored]
            else:
                whole.append((dict.values(mapping), before.values(), before))
        self._empty = [now for now, then, _ in whole if not then]
        self._containers = [now for now, then, _ in whole if then]
        self._lengths = [len(then) for _, then, _ in whole if then]
        self._mappings, self._keys = [item[0] for item in items], [item[1] for item in items]
        self._cells = [cell for cell, _ in watcher.cells]
        labelled = [pair for _, then, keys in whole for pair in zip(keys, then, strict=False)]
        labelled += [item[1:] for item in items] + [("a closure's variable", value) for _, value in watcher.cells]
        self._labels, self._values = [pair[0] for pair in labelled], [pair[1] for pair in labelled]

    def _present(self) -> Iterator[Any]:
        items = map(dict.get, self._mappings, self._keys, repeat(MISSING))
        return chain(chain.from_iterable(self._containers), items, map(_contents, self._cells))

    def change(self) -> str | None:
        """What differs now, if anything."""
        if any(self._empty) or list(map(len, self._containers)) != self._lengths:
            return "a list, dict or object gained or lost an item"
        if all(map(is_, self._present(), self._values)):
            return None
        for label, now, then in zip(self._labels, self._present(), self._values, strict=True):
            if now is not then and not same(now, then):
                return f"{label if isinstance(label, str) else 'a dict item'} changed"
        self._values = list(self._present())  # equal values in new objects: be quick next time
        return None
