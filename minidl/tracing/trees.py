"""Takes nested arguments and results apart into their tensors and a structure, and puts them together again."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

from minidl.autograd.tape import Leaf
from minidl.core.dtypes import DType
from minidl.core.primitives import Conv, ConvInputGrad
from minidl.tensor.declaration import Tensor

Structure = tuple[Any, ...]  # a tag, then its details; hashable if the plain values in it are

NO_HISTORY, LEAF, COMPUTED = range(3)
_TENSOR, _PLAIN, _SEQUENCE, _MAPPING, _RECORD = range(5)
_ATOMS = frozenset(
    {bool, int, str, type(None), DType, Conv, ConvInputGrad}
)  # what is often passed, and holds no tensor


def history_kind(tensor: Tensor) -> int:
    return flatten(tensor, [])[3]


def flatten_all(items: Iterable[Any], tensors: list[Tensor], kind: type = tuple) -> Structure:
    """`flatten`, for a sequence of this kind."""
    structure: list[Any] = [_SEQUENCE, kind]
    for item in items:  # every composite call passes here, so the common cases take no call of their own
        kind = type(item)
        if kind in _ATOMS or (kind is float and item > 0):
            structure.append((_PLAIN, kind, item))
        elif isinstance(item, Tensor):
            tensors.append(item)
            edge = item._edge if item._base is None else item._history()
            history = NO_HISTORY if edge is None else LEAF if type(edge[0]) is Leaf else COMPUTED
            storage = item._storage
            structure.append((_TENSOR, item._spec, storage.backend, history, (item._view or storage).strides))
        else:
            structure.append(flatten(item, tensors))
    return tuple(structure)


def flatten(tree: Any, tensors: list[Tensor]) -> Structure:
    """Appends the tree's tensors to `tensors`."""
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_fields")):
        return flatten_all(tree, tensors, kind)
    if kind is dict or kind is OrderedDict:
        return _MAPPING, kind, tuple(tree), *flatten_all(tree.values(), tensors)[2:]
    if isinstance(tree, Tensor):
        return flatten_all((tree,), tensors)[2]
    if kind is float and tree != tree:
        return _PLAIN, kind, _NAN
    if kind is float and tree == 0:
        return _PLAIN, str(tree), tree  # -0.0 is not 0.0
    if kind.__hash__ is None and hasattr(kind, "__dataclass_fields__") and hasattr(tree, "__dict__"):
        return _RECORD, kind, flatten(vars(tree), tensors)
    return _PLAIN, kind, tree


_NAN = float("nan")  # one object, so that it is found again in a dict


def unflatten(structure: Structure, tensors: Iterator[Tensor]) -> Any:
    tag, kind = structure[0], structure[1]
    if tag == _TENSOR:
        return next(tensors)
    if tag == _PLAIN:
        return structure[2]
    if tag == _SEQUENCE:
        items = [unflatten(item, tensors) for item in structure[2:]]
        return kind(items) if kind is tuple or kind is list else kind(*items)
    if tag == _MAPPING:
        return kind(zip(structure[2], [unflatten(item, tensors) for item in structure[3:]], strict=True))
    record = object.__new__(kind)
    vars(record).update(unflatten(structure[2], tensors))
    return record


def _tensor_strides(structure: Structure) -> Iterator[Any]:
    if structure[0] == _TENSOR:
        yield structure[4]
    elif structure[0] != _PLAIN:
        for item in structure[3 if structure[0] == _MAPPING else 2 :]:
            yield from _tensor_strides(item)


def strided_tensors(structure: Structure) -> list[tuple[int, Any]]:
    """The position and the strides of each tensor that is not row-major."""
    return [(at, strides) for at, strides in enumerate(_tensor_strides(structure)) if strides is not None]


def builder(structure: Structure) -> Callable[[list[Tensor]], Any]:
    """`unflatten` as a function of a list that starts with the tensors. One tensor, or a list of them, runs no loop."""
    if structure[0] == _TENSOR:
        return itemgetter(0)
    if structure[:2] == (_SEQUENCE, list) and all(item[0] == _TENSOR for item in structure[2:]):
        return itemgetter(slice(len(structure) - 2))
    return lambda tensors: unflatten(structure, iter(tensors))


def plain_values(structure: Structure) -> Iterator[Any]:
    if structure[0] == _PLAIN:
        yield structure[2]
    elif structure[0] != _TENSOR:
        for item in structure[3 if structure[0] == _MAPPING else 2 :]:
            yield from plain_values(item)
