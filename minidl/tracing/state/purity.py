"""The lists of what is known to have no hidden state. Whatever is on none of them keeps a call from being replayed."""

import abc
import builtins
import collections
import functools
import itertools
import math
import operator
import re
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

import numpy as np

from minidl.core.backend import Backend
from minidl.tracing.values import VALUES

# Those whose items can be listed, and put back. A class comes before its base.
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
# They reach an attribute whose name need not be in the code.
REFLECTIVE = (getattr, hasattr, setattr, delattr, vars, dir)
REFLECTIVE_NAMES = frozenset({"__dict__", "__getattr__", "__getattribute__", "__setattr__", "__delattr__"})
FORMAT_ATTRIBUTE = re.compile(r"\.([A-Za-z_]\w*)(?=[^{}]*\})")

_BUILTINS = (
    "abs all any bin callable chr classmethod divmod enumerate filter format frozenset hex isinstance issubclass iter "
    "len map max min next object ord pow property repr reversed round slice sorted staticmethod str sum super tuple "
    "type zip NotImplemented"
)
_NUMPY = "arange argsort around array asarray clip cumsum dtype full linspace mean ndarray ones prod round sum zeros"
_HIDING_OPERATORS = (operator.attrgetter, operator.methodcaller)
_SPECIAL_NAMES = frozenset(
    [name for name in vars(operator) if name[2:-2] in vars(operator) or name[2:-1] in vars(operator)]
    + [f"__{name}__" for name in "init new post_init call class name doc enter exit len iter next".split()]  # noqa: SIM905
)
# These lead to frames and files, or tell two tensors apart that a replay takes to be alike.
_HIDING_NAMES = re.compile(r"(gi|cr|ag|tb)_(frame|code)|tofile|dump|ctypes|_version|_base|storage_offset|data_ptr")

# minidl's modules that compute with tensors and read no other state, but for what they declare.
_DECLARING = re.compile(
    r"minidl(\.(amp|autograd|backends|compiler|core|cuda\.amp|distributed|distributions|jit|linalg|namespaces|nn|ops"
    r"|optim(?!\.lr_scheduler)|tensor(?!\.printing)|tracing|utils\.checkpoint|utils\.data\.(augment|arguments)"
    r"|profiler\.(hooks|labels)|vision\.(ops|models(?!\.weights)))(\..*)?)?"
)
_ALSO_DECLARING = {
    ("minidl.cuda", "is_available"),
    ("minidl.cuda", "__getattr__"),
    ("minidl.utils", "__getattr__"),
    ("minidl.optim.lr_scheduler.base", "get_last_lr"),
}


class Opaque:
    """The base of minidl's own objects whose state no result depends on, such as caches."""


def _pure_objects() -> Iterator[object]:
    yield from (*VALUES, *CONTAINERS, *operator.attrgetter(*_BUILTINS.split())(builtins))
    yield from (item for item in vars(builtins).values() if isinstance(item, type) and issubclass(item, BaseException))
    yield from operator.attrgetter(*_NUMPY.split())(np)
    yield from np.sctypeDict.values()
    for module in (math, operator, itertools):
        named = (item for name, item in vars(module).items() if callable(item) and not name.startswith("_"))
        yield from (item for item in named if item not in _HIDING_OPERATORS)
    yield from (functools.partial, functools.reduce, collections.defaultdict, types.SimpleNamespace, typing.Generic)
    yield from (types.GenericAlias, np.integer, np.floating)
    yield from operator.attrgetter("_abc_instancecheck", "_abc_subclasscheck")(abc)


_PURE = {id(item): item for item in _pure_objects()}
_LISTABLE = {
    object,
    tuple,
    frozenset,
    collections.defaultdict,
    types.SimpleNamespace,
    typing.Generic,
    *CONTAINERS,
    *VALUES,
}
_TUPLE_FIELD = type(collections.namedtuple("_", "field").field)  # type: ignore[attr-defined]
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType)


def is_inert(obj: object) -> bool:
    """Whether it cannot change, and whatever is done with it depends on the arguments alone."""
    kind = type(obj)
    if kind in VALUES or id(obj) in _PURE or kind is _TUPLE_FIELD:
        return True
    if kind in _C_METHODS:
        return id(obj.__objclass__) in _PURE and obj.__name__ not in REFLECTIVE_NAMES  # type: ignore[attr-defined]
    return issubclass(kind, (np.number, np.bool_, np.dtype, np.ufunc, Backend, Opaque))


def is_python_class(kind: type) -> bool:
    """Whether it adds nothing to its instances that only C can see."""
    new: Any = vars(kind).get("__new__")
    return bool(kind.__flags__ & 1 << 9) and not (  # Py_TPFLAGS_HEAPTYPE
        getattr(new, "__self__", None) is kind
        or any(type(item) in _C_METHODS and item.__objclass__ is kind for item in vars(kind).values())
    )


def foreign_base(kind: type) -> type | None:
    """The class among its bases, if any, whose instances hold state that cannot be listed."""
    return next((base for base in kind.__mro__ if base not in _LISTABLE and not is_python_class(base)), None)


def is_pure_method(method: Any) -> bool:
    """Whether a bound method that is written in C touches its own object and its arguments alone."""
    owner = method.__self__
    known = is_inert(owner) or not foreign_base(owner if isinstance(owner, type) else type(owner))
    return owner is not None and known and method.__name__ not in REFLECTIVE_NAMES and not hides_state(method.__name__)


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def hides_state(attribute: str) -> bool:
    return attribute not in _SPECIAL_NAMES if is_special(attribute) else bool(_HIDING_NAMES.fullmatch(attribute))


def is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in ("minidl", "minidl_cupy")


def is_our_code(obj: object) -> bool:
    """Whether it is one of minidl's classes, or a function that one of its modules names."""
    if not isinstance(obj, type | types.FunctionType) or not is_ours(obj.__module__):
        return False
    return getattr(sys.modules[obj.__module__], obj.__name__, None) is obj


def plain_base(kind: type) -> type | None:
    """`object` or a container, if that and a `__dict__` are all there is to an instance."""
    special = {tuple, frozenset, collections.defaultdict, *VALUES}
    if foreign_base(kind) or not special.isdisjoint(kind.__mro__) or hasattr(kind, "__del__"):
        return None
    if any(vars(base).get("__slots__") for base in kind.__mro__) or (
        kind is not collections.deque and issubclass(kind, collections.deque)
    ):
        return None
    return next(base for base in (*CONTAINERS, object) if issubclass(kind, base))


def declares_its_state(module: str, function: str) -> bool:
    return bool(_DECLARING.fullmatch(module)) or (module, function) in _ALSO_DECLARING


def serves_us(module: str) -> bool:
    """Whether minidl itself may be what calls into this module."""
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("numpy", "ml_dtypes") or package.startswith("namedtuple_")
