"""Parses a pickle into a description of the objects that it would make.

A restricted `pickle.Unpickler` is not enough: a few bytes can still make it allocate gigabytes for its memo, set
attributes of the allowed functions, or overflow the C stack by hashing a nested tuple. This calls and hashes nothing.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any

from minidl.serialization.structure import CheckpointError

MAX_INSTRUCTIONS = 15_000_000

_OLD_MODULES = {"__builtin__": "builtins", "pathlib._local": "pathlib"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset(
    ["INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE",
     "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"]
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Global:
    name: str


@dataclass(eq=False, slots=True)
class Reference:
    """A persistent id, which stands for something outside the pickle."""

    id: Any


@dataclass(eq=False, slots=True)
class Call:
    function: Any
    arguments: Any
    items: list[Any] = field(default_factory=list)  # added afterwards; for a mapping, keys and values in turn
    state: Any = None


DICT, SET, FROZENSET = (Global(f"builtins.{name}") for name in ("dict", "set", "frozenset"))


class Pickle:
    """The next pickle of a stream, whose `read` must not allocate more than it has left.

    `root` is made of plain values, lists, tuples and the three classes above.
    """

    def __init__(self, stream: Any) -> None:
        self.names: dict[str, None] = {}  # of all its globals, in order
        self.references: list[Reference] = []
        self.with_state: list[Call] = []
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        start = stream.tell()
        try:
            for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
                if count == MAX_INSTRUCTIONS:
                    raise CheckpointError(f"its pickle has more than {MAX_INSTRUCTIONS:,} instructions")
                self._step(opcode.name, argument)
            (self.root,) = self._stack
        except CheckpointError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, DeprecationWarning) as error:
            cause = "damaged" if stream.read(1) else "damaged or cut short"
            raise CheckpointError(f"it is {cause}: its pickle cannot be parsed ({str(error)[:100]})") from None
        self.size = stream.tell() - start

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._marked.pop()
        return items

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _global(self, module: str, name: str) -> Global:
        if type(module) is not str or type(name) is not str or len(module) + len(name) > 500:
            raise ValueError("a global has no proper name")
        full = f"{_OLD_MODULES.get(module, module)}.{name}".replace("numpy.core.", "numpy._core.")
        self.names[full] = None
        return Global(full)

    def _step(self, code: str, argument: Any) -> None:
        match code:
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = self._stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self._stack[-1]
            case "MARK":
                self._marked.append(self._stack)
                self._stack = []
            case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS":
                items = self._since_mark() if code.endswith("S") else self._pop(1 if code == "APPEND" else 2)
                target = self._stack[-1]
                (target if type(target) is list else target.items).extend(items)
            case "BUILD":
                state, target = self._stack.pop(), self._stack[-1]
                if type(target) is not Call or target.state is not None:
                    raise ValueError("a state has no new object to go to")
                target.state = state
                self.with_state.append(target)
            case "POP":
                self._stack.pop() if self._stack else self._since_mark()
            case "POP_MARK":
                self._since_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._value(code, argument)  # first, since it may change which stack is current
                self._stack.append(value)

    def _value(self, code: str, argument: Any) -> Any:
        if code in _LITERALS:
            return argument
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        match code:
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "BINSTRING" | "SHORT_BINSTRING":  # Python 2's str, which is text or bytes
                return argument.encode("latin-1").decode(errors="surrogateescape")
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT" | "EMPTY_SET":
                return Call(DICT if code == "EMPTY_DICT" else SET, ())
            case "FROZENSET":
                return Call(FROZENSET, (self._since_mark(),))
            case "TUPLE":
                return tuple(self._since_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(code[-1])))
            case "GLOBAL":
                return self._global(*argument.split(" "))
            case "STACK_GLOBAL":
                return self._global(*self._pop(2))
            case "REDUCE" | "NEWOBJ":
                return Call(*self._pop(2))
            case "BINPERSID":
                self.references.append(Reference(self._stack.pop()))
                return self.references[-1]
        raise ValueError(f"no checkpoint needs the instruction {code}")
