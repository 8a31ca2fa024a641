"""Adam, and Adam with decoupled weight decay."""

from typing import Any, ClassVar

from minidl import ops
from minidl.optim.fused import FusedOptimizer, Named, Switches, blend, settings
from minidl.optim.optimizer import Group, Params
from minidl.tensor import Tensor


def _warmed_up(rate: Tensor, step: Tensor) -> Tensor:
    """1 - (1 - rate) ** step, in a form that doesn't cancel in float32."""
    return -((-rate).log1p() * step).expm1()


class Adam(FusedOptimizer):
    """Steps by the running mean of the gradient, over the root of the running mean of its square."""

    # A beta near 1 loses its digits in float32, and 1 - beta does not.
    coefficients: ClassVar = {
        **settings("eps"),
        "rate1": lambda group: 1 - group["betas"][0],
        "rate2": lambda group: 1 - group["betas"][1],
    }

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{type(self).__name__}: betas must be two numbers in [0, 1), got {betas}")
        super().__init__(
            params,
            lr=lr,
            betas=tuple(betas),
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def initial_state(self, group: Group, switches: Switches) -> dict[str, float]:
        return dict.fromkeys(["step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * ("amsgrad" in switches)], 0)

    @staticmethod
    def rule(parameter: Tensor, gradient: Tensor, state: Named, given: Named, switches: Switches) -> Tensor:
        mean = state["exp_avg"] = blend(state["exp_avg"], gradient, given["rate1"])
        square = state["exp_avg_sq"] = blend(state["exp_avg_sq"], gradient * gradient, given["rate2"])
        if "amsgrad" in switches:
            square = state["max_exp_avg_sq"] = ops.maximum(state["max_exp_avg_sq"], square)
        size = given["lr"] / _warmed_up(given["rate1"], state["step"])
        return parameter - mean * size / ((square / _warmed_up(given["rate2"], state["step"])).sqrt() + given["eps"])


class AdamW(Adam):
    """Adam that shrinks the parameter by lr * weight_decay, and leaves the gradient alone."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Adam's state says that the decay is coupled, which AdamW's never is."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
