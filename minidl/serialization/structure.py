"""Nested values as JSON. Whatever JSON lacks becomes an object with one key, its tag. Arrays are stored by name."""

import math
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.spec import MAX_RANK
from minidl.nn import Module, Parameter
from minidl.serialization.classes import allowed_classes, class_name, is_module_class
from minidl.tensor import Size, Tensor, device

MAX_DEPTH = 64
MAX_VALUES = 5_000_000
MAX_PATH_LENGTH = 200  # of the names that we make up
RESERVED_NAME = "__metadata__"

SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": Size}
MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
TEXTS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "bytes": bytes.fromhex,
    "dtype": dtypes.from_name,
    "device": device,
    "Path": Path,
}
_TAGS = {kind: tag for tag, kind in (SEQUENCES | MAPPINGS).items()} | {defaultdict: "dict"}
_STORED_DTYPES = {
    **{np.dtype(f"f{bits // 8}"): f"F{bits}" for bits in (64, 32, 16)},
    **{np.dtype(f"{kind}{bits // 8}"): f"{kind.upper()}{bits}" for kind in "iu" for bits in (64, 32, 16, 8)},
    dtypes.bfloat16.numpy: "BF16",
    np.dtype(bool): "BOOL",
}

Array = Tensor | np.ndarray
KeyPath = tuple[Any, ...]


class CheckpointError(RuntimeError, ValueError):
    """A file that `load` cannot read. The message says what it is instead, or what is wrong with it."""


def _spelled(path: KeyPath) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path[:8]) + "..." * (len(path) > 8)


def stored_dtype(array: Array) -> str | None:
    """The name that safetensors has for the dtype, in either byte order."""
    dtype = array.dtype.numpy if isinstance(array, Tensor) else array.dtype
    return _STORED_DTYPES.get(dtype if dtype.isnative else dtype.newbyteorder())


class Encoder:
    """`document` gives the JSON tree, and leaves the arrays that it names in `arrays`."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._tensors: dict[Any, dict[str, Any]] = {}
        self._ordered_dicts: list[tuple[Any, KeyPath]] = []
        self.modules: dict[int, int] = {}  # the number of each, by its id
        self._count = 0

    def document(self, value: Any) -> dict[str, Any]:
        """What the first readers of the format don't know stands beside the root, where they don't look."""
        root = self.encode(value)
        metadata = [
            [number, self.encode(state._metadata, (*path[:8], "_metadata"))]
            for number, (state, path) in enumerate(tuple(self._ordered_dicts))
            if hasattr(state, "_metadata")
        ]
        big_endian = [name for name, a in self.arrays.items() if isinstance(a, np.ndarray) and a.dtype.str[0] == ">"]
        return {"root": root, "state_metadata": metadata, "big_endian": big_endian}

    def encode(self, value: Any, path: KeyPath = ()) -> Any:
        self._count += 1
        if len(path) > MAX_DEPTH:
            raise ValueError(f"save: {_spelled(path)} is nested more than {MAX_DEPTH} deep, or contains itself")
        if self._count > MAX_VALUES:
            raise ValueError(f"save: takes at most {MAX_VALUES:,} values; put long lists of numbers in tensors")
        if isinstance(value, np.generic) and value.dtype.kind not in "mM":  # a time would lose its unit
            value = value.item()
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list or _TAGS.get(kind) in SEQUENCES:
            items = [self.encode(item, (*path, at)) for at, item in enumerate(value)]
            return items if kind is list else {_TAGS[kind]: items}
        if kind in _TAGS or kind is Namespace:
            pairs = (vars(value) if kind is Namespace else value).items()
            entries = [[self.encode(key, (*path, key)), self.encode(item, (*path, key))] for key, item in pairs]
            if kind is OrderedDict:
                self._ordered_dicts.append((value, path))
            return {_TAGS.get(kind, "Namespace"): entries}
        return {"Module": self._module(value, path)} if isinstance(value, Module) else self._leaf(value, path)

    def _module(self, module: Module, path: KeyPath) -> Any:
        module = getattr(module, "_orig_mod", module)
        if id(module) in self.modules:
            return self.modules[id(module)]
        self.modules[id(module)] = len(self.modules)
        attributes = {name: value for name, value in vars(module).items() if name != "_compiled_call"}
        try:
            return [class_name(type(module)), self.encode(attributes, path)]
        except TypeError as error:
            raise TypeError(f"{str(error).rpartition('; ')[0]}; save the module's state_dict()") from None

    def _leaf(self, value: Any, path: KeyPath) -> dict[str, Any]:
        if isinstance(value, Tensor):
            return {"tensor": self._tensor(value, path)}
        if type(value) is np.ndarray and stored_dtype(value):
            if value.ndim > MAX_RANK:
                raise ValueError(f"save: takes at most {MAX_RANK} axes, but {_spelled(path)} has {value.ndim}")
            return {"ndarray": self._store(value, path)}
        if self.modules and is_module_class(value):  # such as the norm layer that a ResNet keeps
            return {"ModuleClass": class_name(value)}
        if type(value) is bytes:
            return {"bytes": value.hex()}
        if isinstance(value, DType):
            return {"dtype": value.name}
        if type(value) in (float, device) or isinstance(value, Path):
            return {"Path" if isinstance(value, Path) else type(value).__name__: str(value)}
        given = f"an array of {value.dtype}" if type(value) is np.ndarray else f"a {type(value).__name__}"
        cure = "save its state_dict()" if hasattr(value, "state_dict") else "convert it to one of those"
        raise TypeError(
            f"save: takes tensors, numbers, strings, None, and lists, tuples, sets and dicts of them, "
            f"but {_spelled(path)} is {given}; {cure}"
        )

    def _tensor(self, tensor: Tensor, path: KeyPath) -> dict[str, Any]:
        kind = "parameter" if isinstance(tensor, Parameter) else "tensor"
        identity = (tensor._storage, tensor._layout, tensor._spec)
        if identity not in self._tensors:
            self._tensors[identity] = {"name": self._store(tensor, path)}
        elif len(path) == 1:  # other readers know nothing of ties, and expect every key of a flat state dict
            self._store(tensor, path)
        place = str(device(tensor._backend.name))
        return self._tensors[identity] | {"kind": kind, "device": place, "requires_grad": tensor.requires_grad}

    def _store(self, array: Array, path: KeyPath) -> str:
        name = "/".join(map(str, path)).encode(errors="backslashreplace").decode() if path else "tensor"
        name = name if len(path) == 1 else name[:MAX_PATH_LENGTH]
        while name in self.arrays or name == RESERVED_NAME:
            name += f"#{len(self.arrays)}"
        self.arrays[name] = array
        return name


def _expect(kind: type, value: Any, label: str) -> Any:
    if type(value) is not kind:
        raise CheckpointError(f"{label} should be a {kind.__name__}, not a {type(value).__name__}")
    return value


class Decoder:
    """The inverse of Encoder. `read_tensor(name, device)` must give one object for one name."""

    def __init__(
        self, read_tensor: Callable[[str, str], Tensor], read_array: Callable[[str], np.ndarray], trusted: bool
    ) -> None:
        self.read_tensor, self.read_array = read_tensor, read_array
        self._classes = allowed_classes(trusted)
        self._modules: list[Module] = []
        self._tensors: dict[tuple[str, str, bool], Tensor] = {}
        self._ordered_dicts: list[OrderedDict[Any, Any]] = []
        self._big_endian: set[str] = set()
        self._arrays: dict[str, np.ndarray] = {}
        self._count = 0

    def document(self, document: dict[str, Any]) -> Any:
        names = _expect(list, document.get("big_endian", []), "the list of big-endian arrays")
        self._big_endian = {_expect(str, name, "an array's name") for name in names}
        root = self.decode(document["root"])
        states = dict(enumerate(self._ordered_dicts))
        for entry in _expect(list, document.get("state_metadata", []), "the state dicts' metadata"):
            number, metadata = self._pair(entry, depth=0)
            if type(number) is not int or number not in states:
                raise CheckpointError("it has metadata for a state dict that it doesn't hold")
            vars(states[number])["_metadata"] = metadata
        return root

    def decode(self, node: Any, depth: int = 0) -> Any:
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_VALUES:
            raise CheckpointError(f"it is nested more than {MAX_DEPTH} deep, or has more than {MAX_VALUES:,} values")
        if type(node) is list:
            return [self.decode(item, depth + 1) for item in node]
        if type(node) is not dict:
            return node
        if len(node) != 1:
            raise CheckpointError(f"a tagged value has {len(node)} tags")
        ((tag, content),) = node.items()
        if tag == "tensor":
            return self._tensor(_expect(dict, content, "a tensor's entry"))
        if tag == "Module":
            return self._module(content, depth)
        if tag == "ModuleClass":
            return self._class(_expect(str, content, "a class's name"))
        if tag == "ndarray":
            return self._array(_expect(str, content, "an array's name"))
        if tag in TEXTS:
            return self._build(tag, TEXTS[tag], _expect(str, content, f"the text of a {tag}"))
        if tag not in SEQUENCES and tag not in MAPPINGS and tag != "Namespace":
            raise CheckpointError(f"it holds an unknown kind of value, {tag[:40]!r}")
        items = _expect(list, content, f"the contents of a {tag}")
        if tag in SEQUENCES:
            return self._build(tag, SEQUENCES[tag], [self.decode(item, depth + 1) for item in items])
        entries = self._build(tag, dict, [self._pair(item, depth + 1) for item in items])
        if tag == "OrderedDict":
            self._ordered_dicts.append(OrderedDict(entries))
            return self._ordered_dicts[-1]
        if tag in MAPPINGS:
            return MAPPINGS[tag](entries)
        namespace = Namespace()
        vars(namespace).update((_expect(str, key, "a Namespace's key"), item) for key, item in entries.items())
        return namespace

    def _class(self, name: str) -> Any:
        if name not in self._classes:
            raise CheckpointError(
                f"it holds a whole module of the class {name[:200]!r}; import or define that, and load inside "
                "`with minidl.serialization.safe_globals([the class])` or with weights_only=False"
            )
        return self._classes[name]

    def _module(self, content: Any, depth: int) -> Module:
        """Runs none of its class's code."""
        match content:
            case int(number) if 0 <= number < len(self._modules):
                return self._modules[number]
            case [str(name), {"dict": _} as entries]:
                module: Module = object.__new__(self._class(name))
                self._modules.append(module)
                Module.__init__(module)  # so that it has the attributes of this release too
                attributes = self.decode(entries, depth)
                for table, kind in (("_parameters", Tensor), ("_buffers", Tensor), ("_modules", Module)):
                    members = attributes.get(table)
                    if not isinstance(members, dict) or not all(isinstance(x, kind | None) for x in members.values()):
                        raise CheckpointError(f"it holds a {name} with malformed {table}")
                vars(module).update((_expect(str, key, "an attribute's name"), x) for key, x in attributes.items())
                return module
        raise CheckpointError("it holds a malformed module")

    def _pair(self, entry: Any, depth: int) -> tuple[Any, Any]:
        if len(_expect(list, entry, "an entry")) != 2:
            raise CheckpointError(f"an entry should be a key and a value, but has {len(entry)} items")
        return self.decode(entry[0], depth), self.decode(entry[1], depth)

    @staticmethod
    def _build(tag: str, make: Callable[[Any], Any], content: Any) -> Any:
        try:
            return make(content)
        except (TypeError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"it holds a malformed {tag}: {str(error)[:200]}") from None

    def _array(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            array = self.read_array(name)
            self._arrays[name] = array.astype(array.dtype.newbyteorder(">")) if name in self._big_endian else array
        return self._arrays[name]

    def _tensor(self, entry: dict[str, Any]) -> Tensor:
        name, kind, place = (_expect(str, entry.get(key), f"a tensor's {key}") for key in ("name", "kind", "device"))
        requires_grad = _expect(bool, entry.get("requires_grad"), "a tensor's requires_grad")
        if (name, kind, requires_grad) not in self._tensors:
            data = self.read_tensor(name, place)
            if kind not in ("tensor", "parameter"):
                raise CheckpointError(f"a tensor's kind should be 'tensor' or 'parameter', not {kind[:40]!r}")
            if requires_grad and not data.is_floating_point():
                raise CheckpointError(f"tensor {name[:80]!r} has requires_grad, but is {data.dtype.name}")
            tensor = (
                Parameter(data, requires_grad) if kind == "parameter" else Tensor(data).requires_grad_(requires_grad)
            )
            self._tensors[name, kind, requires_grad] = tensor
        return self._tensors[name, kind, requires_grad]
