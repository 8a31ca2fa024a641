"""The error for a name that minidl lacks."""

import re
from collections.abc import Callable, Iterable
from typing import Any

_INSTEAD = {
    **dict.fromkeys(["uint16", "uint32", "uint64"], "a wider signed type"),
    "script": "minidl.compile",
    "set_default_tensor_type": "minidl.set_default_dtype and minidl.set_backend",
}
# The namespaces of a model's computation. What they lack, PyTorch can run around minidl's kernels.
_OF_MODELS = r"'\w+' object|minidl(\.(autograd|distributions|jit|linalg|nn|optim)(\..*)?)?"
_BACKEND = "a program that needs it can stay in PyTorch and use our kernels, by torch.compile(model, backend='minidl')"


def _word(name: str) -> str:
    return name.lower().removesuffix("s") if len(name) > 4 else name.lower()


def missing(owner: str, name: str, known: Iterable[str] = ()) -> AttributeError:
    """Suggests only the same word, in another case or number. A lookalike, such as `fix` for `fx`, misleads."""
    message = f"{owner} has no attribute {name!r}"
    if name.startswith("_"):
        return AttributeError(message)
    instead = _INSTEAD.get(name) or next((other for other in known if _word(other) == _word(name)), None)
    advice = f"; try {instead}" if instead else f"; {_BACKEND}" if re.fullmatch(_OF_MODELS, owner) else ""
    # With a name and no object, Python's traceback adds no "Did you mean" of its own.
    return AttributeError(f"{message}. If PyTorch has it, minidl does not implement it{advice}", name=name)


def missing_names(namespace: dict[str, Any]) -> Callable[[str], Any]:
    """A `__getattr__` for the module with these globals."""

    def refuse(name: str) -> Any:
        raise missing(namespace["__name__"], name, namespace.get("__all__", ()))

    return refuse
