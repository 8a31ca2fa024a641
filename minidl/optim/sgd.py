"""Stochastic gradient descent."""

from minidl import ops
from minidl.core.dtypes import DType
from minidl.optim.fused import FusedOptimizer, Named, Switches, settings
from minidl.optim.optimizer import Group, Params
from minidl.tensor import Tensor


class SGD(FusedOptimizer):
    """velocity = momentum * velocity + (1 - dampening) * gradient; parameter -= lr * velocity."""

    coefficients = settings("momentum", "dampening")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(f"SGD: nesterov needs a momentum and zero dampening, got {momentum} and {dampening}")
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )

    def initial_state(self, group: Group, switches: Switches) -> dict[str, float]:
        if "momentum" not in switches:
            return {}
        # The first gradient is never damped, and only a count tells a compiled step which one that is.
        return {"step": 0, "momentum_buffer": 0} if "dampening" in switches else {"momentum_buffer": 0}

    def _new_state(self, parameter: Tensor, name: str, start: float, dtype: DType) -> Tensor:
        if name == "step" and self.state[parameter].get("momentum_buffer") is not None:
            start = 1  # state from PyTorch has no count, but is past its first step
        return super()._new_state(parameter, name, start, dtype)

    @staticmethod
    def rule(parameter: Tensor, gradient: Tensor, state: Named, given: Named, switches: Switches) -> Tensor:
        if "momentum" in switches:
            push = gradient
            if "dampening" in switches:
                push = gradient * ops.where(state["step"] > 1, 1 - given["dampening"], 1)
            velocity = state["momentum_buffer"] = state["momentum_buffer"] * given["momentum"] + push
            gradient = gradient + velocity * given["momentum"] if "nesterov" in switches else velocity
        return parameter - gradient * given["lr"]
