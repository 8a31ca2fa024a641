"""Makes the objects that a parsed pickle describes, in time and memory that are linear in its length."""

from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minidl.nn.parameter import Parameter
from minidl.serialization.pytorch.allowed import DTYPES, FACTORIES, PATHS
from minidl.serialization.pytorch.arrays import array_of, dtype_of
from minidl.serialization.pytorch.pickles import Call, Global, Pickle, Reference
from minidl.serialization.pytorch.storages import Storages, Stored, are_counts, stored
from minidl.serialization.structure import MAX_DEPTH, CheckpointError
from minidl.tensor import Size, Tensor, device

MAX_COLLISIONS = 64  # keys with one hash; many would make a dict quadratic

_LEVELS = MAX_DEPTH + 4  # a parameter at the deepest level still has its data, and that its sizes
_SIZED = (str, bytes, bytearray, list, tuple, dict)
_MAPPINGS: dict[str, Any] = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict}


def _with_attributes(target: Any, attributes: Any) -> Any:
    """Leaves out those that would hide a part of the object."""
    own = getattr(target, "_OWN_ATTRIBUTES", ())
    for name, value in attributes.items():
        if type(name) is str and name not in own and not name.startswith("__") and not hasattr(type(target), name):
            vars(target)[name] = value
    return target


def _with_gradient(tensor: Tensor, requires_grad: bool) -> Tensor:
    if requires_grad and not tensor.is_floating_point():
        raise CheckpointError(f"a tensor has requires_grad, but is {tensor.dtype.name}")
    return tensor.requires_grad_(requires_grad)


def _device(kind: str, index: int | None = None) -> device | str:
    """A device that minidl lacks comes back as its name, since the rest of the file is still of use."""
    if kind in ("cpu", "cuda"):
        return device(kind, index)
    return kind if index is None else f"{kind}:{index}"


class Builder:
    def __init__(self, pickle: Pickle, storages: Storages) -> None:
        self._storages = storages
        self._built: dict[int, tuple[Any, int]] = {}  # by a node's id: the object, and how many levels it has
        self._deepest = 0
        self._keys: defaultdict[int, set[Any]] = defaultdict(set)
        self._allowance = 4 * pickle.size + 2**16  # a pickle can use one large value any number of times

    def _spend(self, work: int) -> None:
        self._allowance -= work
        if self._allowance < 0:
            raise CheckpointError("it repeats its values until they are far larger than the file")

    def _reach(self, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > _LEVELS:
            raise CheckpointError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")

    def build(self, node: Any, depth: int = 0) -> Any:
        if type(node) is Reference:
            raise CheckpointError("it holds a bare storage, which minidl lacks; save a tensor")
        if type(node) is Global:
            if node.name not in DTYPES:
                raise CheckpointError(f"it holds {node.name} itself, which is code and no value")
            return DTYPES[node.name]
        if type(node) not in (list, tuple, Call):
            return node
        if id(node) not in self._built:
            outer, self._deepest = self._deepest, 0
            self._reach(depth)
            if type(node) is Call:
                value = self._call(node, depth + 1)
            else:
                value = type(node)([self.build(item, depth + 1) for item in node])
            self._built[id(node)], self._deepest = (value, self._deepest - depth), outer
        value, height = self._built[id(node)]
        self._reach(depth + height)
        return value

    def _argument(self, node: Any, depth: int) -> Any:
        if type(node) is Reference:
            return stored(node)
        value = node if type(node) is Global else self.build(node, depth)
        self._spend(1 + (len(value) if isinstance(value, _SIZED) else 0))
        return value

    def _call(self, call: Call, depth: int) -> Any:
        function, arguments, state = call.function, call.arguments, call.state
        match function, arguments:
            case Global("torch._tensor._rebuild_from_type_v2"), (inner, Global("torch.Tensor"), parts, attributes):
                function, arguments, state = inner, parts, attributes
        if type(function) is not Global or type(arguments) is not tuple:
            raise CheckpointError("it calls something that is no function, or without a tuple of arguments")
        name = function.name
        given, state = [self._argument(node, depth) for node in arguments], self._argument(state, depth)
        items = [self.build(item, depth) for item in call.items]
        if name.startswith("numpy."):
            value = self._numpy_value(name, given, state)
        else:
            value = self._tensor(name, given) if name.startswith("torch.") else self._collection(name, given, items)
            value = _plain_value(name, given) if value is None else value
            if isinstance(state, dict) and isinstance(value, Tensor | OrderedDict | Namespace):
                return _with_attributes(value, state)
            value = value if state is None else None
        if value is None or (items and not isinstance(value, dict | set)):
            raise CheckpointError(f"it holds a malformed {name}")
        return value

    def _weigh(self, key: Any) -> None:
        """Pays for hashing and comparing a key, before that is done."""
        key = str(key) if isinstance(key, Path) else key
        size = key.bit_length() // 8 if type(key) is int else len(key) if isinstance(key, str | bytes) else 0
        self._spend(1 + size // 64)
        for part in key if isinstance(key, tuple | frozenset) else ():
            self._weigh(part)

    def _key(self, key: Any) -> Any:
        self._weigh(key)
        if type(key) is not str:  # whose hash cannot be foreseen
            try:
                alike = self._keys[hash(key)]
                alike.add(key)
            except (TypeError, RuntimeError):
                raise CheckpointError(f"it has a {type(key).__name__} as a key that cannot be hashed") from None
            if len(alike) > MAX_COLLISIONS:
                raise CheckpointError(f"it has more than {MAX_COLLISIONS} keys with the same hash")
        return key

    def _filled(self, mapping: Any, pairs: Any, items: Sequence[Any]) -> Any:
        if len(items) % 2 or not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in pairs):
            return None
        for key, value in (*pairs, *zip(items[::2], items[1::2], strict=True)):
            mapping[self._key(key)] = value
        return mapping

    def _collection(self, name: str, arguments: list[Any], items: list[Any]) -> Any:
        match name, arguments:
            case _, [] | [list()] if name in _MAPPINGS:
                return self._filled(_MAPPINGS[name](), arguments[0] if arguments else (), items)
            case "collections.Counter", [dict(counts)]:
                return self._filled(Counter(), counts.items(), items)
            case "collections.defaultdict", []:
                return self._filled(defaultdict(), (), items)
            case "collections.defaultdict", [Global(factory)] if factory in FACTORIES:
                return self._filled(defaultdict(FACTORIES[factory]), (), items)
            case "builtins.set" | "builtins.frozenset", [] | [list()]:
                members = map(self._key, [*(arguments[0] if arguments else ()), *items])
                return set(members) if name == "builtins.set" else frozenset(members)
        return None

    def _tensor(self, name: str, arguments: list[Any]) -> Tensor | None:
        match name.rpartition(".")[2], arguments:
            case "_rebuild_tensor", [Stored() as storage, offset, tuple(shape), tuple(strides)]:
                return self._storages.tensor(storage, offset, tuple(shape), tuple(strides))
            case "_rebuild_tensor_v2", [Stored() as storage, offset, tuple(shape), tuple(strides), bool(tracked), _]:
                return _with_gradient(self._storages.tensor(storage, offset, tuple(shape), tuple(strides)), tracked)
            case "_rebuild_parameter", [Tensor() as data, bool(tracked), _]:
                return _with_gradient(Parameter(data, False), tracked)
            case "_rebuild_parameter_with_state", [Tensor() as data, bool(tracked), _, dict(attributes)]:
                return _with_attributes(_with_gradient(Parameter(data, False), tracked), attributes)
            case "Parameter", [Tensor() as data, *rest] if len(rest) < 2:
                return _with_gradient(Parameter(data, False), not rest or rest[0] is True)
        return None

    def _numpy_value(self, name: str, arguments: list[Any], state: Any) -> Any:
        match name.rpartition(".")[2], arguments, state:
            case "dtype", [str(code), _, _], (_, str(byte_order), *_):
                return dtype_of(code, byte_order)
            case "scalar", [np.dtype() as dtype, bytes() | str() as data], None:
                return array_of(data, dtype, (), "C").item()
            case "_frombuffer", [bytes() | bytearray() as data, np.dtype() as dtype, tuple(shape), str(order)], None:
                return array_of(data, dtype, shape, order)
            case "_reconstruct", _, (_, tuple(shape), np.dtype() as dtype, bool(by_columns), bytes() | str() as data):
                self._spend(len(data))
                return array_of(data, dtype, shape, "F" if by_columns else "C")
        return None


def _plain_value(name: str, arguments: list[Any]) -> Any:
    match name, arguments:
        case "_codecs.encode", [str(text), str("latin1")] if max(text, default="") <= "\xff":
            return text.encode("latin-1")
        case "builtins.bytes" | "builtins.bytearray", [] | [bytes()]:
            return (bytes if name == "builtins.bytes" else bytearray)(*arguments)
        case "builtins.complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "argparse.Namespace", []:
            return Namespace()
        case "torch.Size", [tuple(sizes)] if all(type(size) is int for size in sizes):
            return Size(sizes)
        case "torch.device", [str(kind), *index] if len(index) < 2 and are_counts(*index):
            return _device(kind, *index)
        case "torch.torch_version.TorchVersion", [str(version)]:
            return version
        case _, parts if name in PATHS and all(type(part) is str for part in parts):
            return Path(*parts)
    return None
