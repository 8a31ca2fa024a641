"""Optimizers that divide each step by the size of past gradients."""

from typing import ClassVar

from minidl.optim.fused import FusedOptimizer, Named, Switches, blend, settings
from minidl.optim.optimizer import Group, Params
from minidl.tensor import Tensor


class RMSprop(FusedOptimizer):
    """Divides the gradient by the root of the running mean of its square or, if `centered`, of its variance."""

    coefficients: ClassVar = {**settings("eps", "momentum"), "rate": lambda group: 1 - group["alpha"]}

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            alpha=alpha,
            eps=eps,
            centered=centered,
            weight_decay=weight_decay,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )

    def initial_state(self, group: Group, switches: Switches) -> dict[str, float]:
        optional = {"momentum": "momentum_buffer", "centered": "grad_avg"}
        return dict.fromkeys(["step", "square_avg", *(optional[name] for name in optional if name in switches)], 0)

    @staticmethod
    def rule(parameter: Tensor, gradient: Tensor, state: Named, given: Named, switches: Switches) -> Tensor:
        square = state["square_avg"] = blend(state["square_avg"], gradient * gradient, given["rate"])
        if "centered" in switches:
            mean = state["grad_avg"] = blend(state["grad_avg"], gradient, given["rate"])
            square = square - mean * mean
        change = gradient / (square.sqrt() + given["eps"])
        if "momentum" in switches:
            change = state["momentum_buffer"] = state["momentum_buffer"] * given["momentum"] + change
        return parameter - change * given["lr"]


class Adadelta(FusedOptimizer):
    """Scales the gradient by the root of the ratio of two running means: of squared steps and of squared gradients."""

    coefficients: ClassVar = {**settings("eps"), "rate": lambda group: 1 - group["rho"]}

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if rho > 1:
            raise ValueError(f"Adadelta: rho must be between 0 and 1, got {rho}")
        options = dict(maximize=maximize, capturable=capturable, foreach=foreach, differentiable=differentiable)
        super().__init__(params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, **options)

    def initial_state(self, group: Group, switches: Switches) -> dict[str, float]:
        return {"step": 0, "square_avg": 0, "acc_delta": 0}

    @staticmethod
    def rule(parameter: Tensor, gradient: Tensor, state: Named, given: Named, switches: Switches) -> Tensor:
        square = state["square_avg"] = blend(state["square_avg"], gradient * gradient, given["rate"])
        change = gradient * ((state["acc_delta"] + given["eps"]) / (square + given["eps"])).sqrt()
        state["acc_delta"] = blend(state["acc_delta"], change * change, given["rate"])
        return parameter - change * given["lr"]


class Adagrad(FusedOptimizer):
    """Divides the gradient by the root of the sum of all its past squares."""

    coefficients = settings("eps", "lr_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )

    def initial_state(self, group: Group, switches: Switches) -> dict[str, float]:
        return {"step": 0, "sum": group["initial_accumulator_value"]}

    @staticmethod
    def rule(parameter: Tensor, gradient: Tensor, state: Named, given: Named, switches: Switches) -> Tensor:
        total = state["sum"] = state["sum"] + gradient * gradient
        size = given["lr"] / (1 + (state["step"] - 1) * given["lr_decay"])
        return parameter - gradient * size / (total.sqrt() + given["eps"])
