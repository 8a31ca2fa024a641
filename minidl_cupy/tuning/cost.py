"""A cost is named features times weights. A planner counts the features, and the card's profile has the weights."""

import math
from functools import reduce
from typing import Any

import numpy as np

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.tuning.profile import Profile, profile_of

Feature = tuple[str, str]  # a model's name, and the feature's
# A factor and an amount. The factor is a feature's weight or a number, and the amount is a number or a Cost.
Term = tuple[Any, Any]


class Cost:
    """Cycles of one SM, and the terms that they came from, which the fitter weighs anew.

    Costs can be added, and multiplied or divided by numbers. With arrays for numbers, one cost judges many candidates.
    """

    __slots__ = ("cycles", "profile", "sharpness", "terms")
    __array_ufunc__ = None  # so that `array * cost` is a cost

    def __init__(self, profile: Profile, cycles: Any, terms: tuple[Term, ...], sharpness: float = 1) -> None:
        self.profile, self.cycles, self.sharpness = profile, cycles, sharpness
        self.terms = terms if profile.keeps_terms else ()

    @property
    def us(self) -> Any:
        return self.cycles / self.profile.cycles_per_us

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.profile, self.cycles + other.cycles, ((1, self), (1, other)))

    def __mul__(self, factor: Any) -> "Cost":
        return Cost(self.profile, self.cycles * factor, ((factor, self),))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Cost":
        return self * (1 / divisor)


def norm(values: list[Any], sharpness: float) -> Any:
    """From the sum at a sharpness of 1, to the maximum at infinity."""
    if sharpness == 1:
        return sum(values)
    if sharpness == math.inf:
        return max(values) if all(type(value) is float for value in values) else reduce(np.maximum, values)
    return sum(value**sharpness for value in values) ** (1 / sharpness)


def longest(*parts: Cost, sharpness: float = 6) -> Cost:
    """The cost of work that overlaps. It is a little over the longest part's, since no overlap is perfect."""
    cycles = norm([part.cycles for part in parts], sharpness)
    return Cost(parts[0].profile, cycles, tuple((1, part) for part in parts), sharpness)


class CostModel:
    """One section of the profile. `model(launch=1, mma=count)` is the cost of so many of each feature.

    An amount may be a Cost, and then its feature's weight is a factor on that.
    """

    def __init__(self, name: str, gpu: DeviceProperties) -> None:
        self._name, self._profile, self._sm_count = name, profile_of(gpu), gpu.sm_count
        self._weights = self._profile.weights[name]

    def __call__(self, **amounts: Any) -> Cost:
        cycles, terms = 0.0, []
        for name, amount in amounts.items():
            cycles = cycles + self._weights[name] * (amount.cycles if type(amount) is Cost else amount)
            terms.append(((self._name, name), amount))
        return Cost(self._profile, cycles, tuple(terms))

    def streaming(self, nbytes: Any) -> Any:
        """The least cycles in which the whole card moves `nbytes` from or to memory: an amount for a feature."""
        return nbytes * self._profile.cycles_per_us / (self._profile.bytes_per_us_per_sm * self._sm_count)
