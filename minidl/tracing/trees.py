"""Takes nested arguments and results apart into their tensors and a structure, and puts them together again."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from minidl.autograd.tape import Leaf
from minidl.tensor import Tensor

Structure = tuple[Any, ...]  # a tag, then its details; hashable if the plain values in it are

NO_HISTORY, LEAF, COMPUTED = range(3)
_TENSOR, _PLAIN, _SEQUENCE, _MAPPING, _RECORD = range(5)
_ATOMS = frozenset({bool, int, str, type(None)})


def history_kind(tensor: Tensor) -> int:
    edge = tensor._edge if tensor._base is None else tensor._history()
    return NO_HISTORY if edge is None else LEAF if type(edge[0]) is Leaf else COMPUTED


class _Identity:
    """Stands in a structure for a tensor that is not taken out of it, since `==` on tensors compares elements."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.tensor is self.tensor


def _flatten_all(items: Iterable[Any], tensors: list[Tensor], kept: Collection[int]) -> list[Structure]:
    structures: list[Structure] = []
    for item in items:  # every composite call passes here, so the common cases take no call of their own
        if isinstance(item, Tensor) and not (kept and id(item) in kept):
            tensors.append(item)
            history = NO_HISTORY if item._edge is None and item._base is None else history_kind(item)
            structures.append((_TENSOR, item._spec, item._storage.backend, history))
        elif type(item) in _ATOMS:
            structures.append((_PLAIN, type(item), item))
        else:
            structures.append(flatten(item, tensors, kept))
    return structures


def flatten(tree: Any, tensors: list[Tensor], kept: Collection[int] = ()) -> Structure:
    """Appends the tree's tensors to `tensors`, except those whose ids are in `kept`."""
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_fields")):
        return _SEQUENCE, kind, *_flatten_all(tree, tensors, kept)
    if kind is dict or kind is OrderedDict:
        return _MAPPING, kind, tuple(tree), *_flatten_all(tree.values(), tensors, kept)
    if isinstance(tree, Tensor):
        return (_PLAIN, kind, _Identity(tree)) if id(tree) in kept else _flatten_all((tree,), tensors, kept)[0]
    if kind is float and tree != tree:
        return _PLAIN, kind, _NAN
    if kind is float and tree == 0:
        return _PLAIN, str(tree), tree  # -0.0 is not 0.0
    if kind.__hash__ is None and hasattr(kind, "__dataclass_fields__") and hasattr(tree, "__dict__"):
        return _RECORD, kind, flatten(vars(tree), tensors, kept)
    return _PLAIN, kind, tree


_NAN = float("nan")  # one object, so that it is found again in a dict


def unflatten(structure: Structure, tensors: Iterator[Tensor]) -> Any:
    tag, kind = structure[0], structure[1]
    if tag == _TENSOR:
        return next(tensors)
    if tag == _PLAIN:
        return structure[2].tensor if type(structure[2]) is _Identity else structure[2]
    if tag == _SEQUENCE:
        items = [unflatten(item, tensors) for item in structure[2:]]
        return kind(items) if kind is tuple or kind is list else kind(*items)
    if tag == _MAPPING:
        return kind(zip(structure[2], [unflatten(item, tensors) for item in structure[3:]], strict=True))
    record = object.__new__(kind)
    vars(record).update(unflatten(structure[2], tensors))
    return record


def plain_values(structure: Structure) -> Iterator[Any]:
    if structure[0] == _PLAIN:
        yield structure[2]
    elif structure[0] != _TENSOR:
        for item in structure[3 if structure[0] == _MAPPING else 2 :]:
            yield from plain_values(item)
