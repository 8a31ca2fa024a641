"""A module's state dict: reading it out, and loading one after checking all of it."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from minidl.autograd import no_grad
from minidl.core.errors import type_name
from minidl.nn.modules.tree import ModuleTree, join
from minidl.nn.parameter import Parameter
from minidl.tensor import Tensor

EXTRA_STATE = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


def _entries(root: ModuleTree) -> Iterator[tuple[str, Any, str]]:
    """The key, owner and attribute name of everything that is saved."""
    for path, module in root.named_modules(remove_duplicate=False):
        members = {**module._parameters, **module._buffers}
        names = [name for name in members if members[name] is not None]
        if hasattr(type(module), "get_extra_state"):
            names.append(EXTRA_STATE)
        for name in names:
            if name not in module._non_persistent_buffers_set:
                yield join(path, name), module, name


def read_state(root: ModuleTree, prefix: str, keep_vars: bool) -> "OrderedDict[str, Any]":
    state = OrderedDict()
    for key, module, name in _entries(root):
        if name == EXTRA_STATE:
            state[prefix + key] = module.get_extra_state()
        else:
            state[prefix + key] = getattr(module, name) if keep_vars else getattr(module, name).detach()
    return state


def _mismatch(key: str, own: Tensor, given: Any) -> str | None:
    if not isinstance(given, Tensor):
        return f"{key} must be a Tensor, got {type_name(given)}."
    if given.shape != own.shape and (own.ndim, given.shape) != (0, (1,)):
        return f"size mismatch for {key}: the checkpoint has shape {tuple(given.shape)}, the model {tuple(own.shape)}."
    return None


def load_state(root: ModuleTree, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict: state_dict must be a mapping, got {type(state).__name__}")
    entries = {key: (module, name) for key, module, name in _entries(root)}
    # Many published checkpoints predate batch norm's counter, and PyTorch takes them without it.
    missing = [key for key, (_, name) in entries.items() if key not in state and name != "num_batches_tracked"]
    unexpected = [key for key in state if key not in entries]
    present = [(key, module, name) for key, (module, name) in entries.items() if key in state]

    problems = [
        f"{label} key(s) in state_dict: {', '.join(map(repr, keys))}."
        for label, keys in (("Missing", missing), ("Unexpected", unexpected))
        if strict and keys
    ]
    for key, module, name in present:
        if name != EXTRA_STATE and (problem := _mismatch(key, getattr(module, name), state[key])):
            problems.append(problem)
    if problems:
        raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(root).__name__}:", *problems]))

    with no_grad():
        for key, module, name in present:
            if name == EXTRA_STATE:
                module.set_extra_state(state[key])
                continue
            own = getattr(module, name)
            if not assign:
                own.copy_(state[key].reshape(own.shape))
            elif isinstance(own, Parameter):
                setattr(module, name, Parameter(state[key], own.requires_grad))
            else:
                setattr(module, name, state[key])
    return IncompatibleKeys(missing, unexpected)
