"""What is known of a card's speed. Planners hold no such figure: they take it from here."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.rates import Rates

H200 = Path(__file__).with_name("profiles") / "h200.json"

Weights = dict[str, dict[str, float]]  # by cost model, then by feature

_SPEEDS = ("cycles_per_us", "bytes_per_us_per_sm", "mma", "fma", "fma64")
_ALIKE = 1.25  # no fit is so sure that a smaller difference is worth other plans, and makes of one card differ so
_BOUND_BY = re.compile(r"(?:^|_)(mma|fma64|fma)")  # a feature that counts multiply-adds is named after their rate


@dataclass(frozen=True, eq=False)
class Profile:
    cycles_per_us: float
    bytes_per_us_per_sm: float  # from or to memory, when all SMs stream
    weights: Weights
    rates: Rates = field(default_factory=Rates)  # of the card that it is for
    keeps_terms: ClassVar[bool] = True  # whether a cost remembers what it is made of


class _Fitted(Profile):
    """Only the fitter needs terms, and so many small objects would double a first step's time in garbage collection."""

    keeps_terms = False


@dataclass(frozen=True)
class ProfiledCard(DeviceProperties):
    """A card that is planned for with a given profile, in place of the usual one."""

    profile: Profile


def parse_profile(stored: dict[str, Any]) -> Profile:
    return replace(Profile(**stored), rates=Rates(**stored.get("rates", {})))


@cache
def read_profile(path: Path) -> Profile:
    return parse_profile(json.loads(path.read_text()))


@cache
def _scaled_profile(rates: Rates) -> Profile:
    def gains(profile: Profile) -> dict[str, float]:
        return {speed: getattr(rates, speed) / getattr(profile.rates, speed) for speed in _SPEEDS}

    def distances(profile: Profile) -> list[float]:
        return [abs(math.log(gain)) for gain in gains(profile).values()]

    nearest = min(map(read_profile, sorted(H200.parent.glob("*.json"))), key=lambda profile: sum(distances(profile)))
    if max(distances(nearest)) <= math.log(_ALIKE):
        return _Fitted(**vars(nearest))
    gain = gains(nearest)
    weights = {
        model: {name: weight / (gain[by[1]] if (by := _BOUND_BY.search(name)) else 1) for name, weight in own.items()}
        for model, own in nearest.weights.items()
    }
    clock, bandwidth = (getattr(nearest, speed) * gain[speed] for speed in _SPEEDS[:2])
    return _Fitted(clock, bandwidth, weights, rates)


def profile_of(gpu: DeviceProperties) -> Profile:
    """The fitted profile whose card is nearest to this one, scaled by their rates unless the two are alike."""
    return gpu.profile if isinstance(gpu, ProfiledCard) else _scaled_profile(gpu.rates)
