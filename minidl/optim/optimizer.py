"""The base of all optimizers: parameter groups, per-parameter state, and saving both."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from minidl.core.errors import type_name
from minidl.tensor import Tensor
from minidl.tensor.gradients import clear_gradients
from minidl.tracing.declarations import expose

__all__ = ["Optimizer", "required"]

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]

required: Any = object()  # as a default: every group must have a value of its own


def _placed(name: str, value: Any, parameter: Tensor) -> Any:
    """A copy of one item of saved state, on its parameter's backend and, but for counters, in its dtype."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    dtype = parameter.dtype if value.is_floating_point() and name != "step" else value.dtype
    return value.detach().to(parameter.device, dtype).clone()


class Optimizer:
    """Subclasses define `step`, which reads `param_groups` and keeps what it needs in `state[parameter]`."""

    _unguarded: tuple[str, ...] = ()  # the settings whose change a compiled step follows without a new trace

    def __init__(self, params: Params, defaults: Group) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError(
                "params must be an iterable of Tensors or of dicts, such as model.parameters(), "
                f"got one {type_name(params)}"
            )
        self.defaults = defaults
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        groups: list[Any] = list(params)
        if not groups:
            raise ValueError("optimizer got an empty parameter list")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        expose(self)
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, got {type(param_group).__name__}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("parameters need an order that is the same in every run; use a list, not a set")
        parameters = [given] if isinstance(given, Tensor) else list(given)
        if parameters and all(isinstance(item, tuple) for item in parameters):
            param_group["param_names"] = [name for name, _ in parameters]
            parameters = [parameter for _, parameter in parameters]
        taken = {id(parameter) for group in self.param_groups for parameter in group["params"]}
        for parameter in parameters:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"optimizer can only optimize Tensors, but one of the params is {type(parameter)}")
            if not parameter.is_leaf:
                raise ValueError("can't optimize a non-leaf Tensor")
            if id(parameter) in taken:
                raise ValueError("some parameters appear in more than one parameter group, or twice in one")
            taken.add(id(parameter))
        param_group["params"] = parameters
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"a parameter group has no value for {name!r}, which has no default")
        self.param_groups.append(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with each parameter replaced by its number. Tensors are shared, not copied."""
        expose(self)
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        return {
            "state": {numbers.get(id(key), key): dict(state) for key, state in self.state.items()},
            "param_groups": [
                {**group, "params": [numbers[id(parameter)] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        expose(self)
        saved = state_dict["param_groups"]
        own_sizes, saved_sizes = ([len(group["params"]) for group in groups] for groups in (self.param_groups, saved))
        if own_sizes != saved_sizes:
            raise ValueError(f"the state dict has parameter groups of sizes {saved_sizes}, the optimizer {own_sizes}")
        pairs = list(zip(self.param_groups, saved, strict=True))
        by_number = {
            number: own for group, old in pairs for number, own in zip(old["params"], group["params"], strict=True)
        }
        state: defaultdict[Any, dict[str, Any]] = defaultdict(dict)
        for number, items in state_dict["state"].items():
            if number in by_number:
                parameter = by_number[number]
                state[parameter] = {name: _placed(name, value, parameter) for name, value in items.items()}
            else:
                state[number] = items
        self.state = state
        for group, old in pairs:
            group.update(copy.deepcopy(old), params=group["params"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Here because optimizers written for PyTorch extend it."""
        self.__dict__.update(state)

    def __repr__(self) -> str:
        expose(self)
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines += [
                f"Parameter Group {number}",
                *(f"    {key}: {group[key]}" for key in sorted(group) if key != "params"),
            ]
        return "\n".join([*lines, ")"])
