"""What is known of a card's speed. Planners hold no such figure: they take it from here."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

from minidl_cupy.device.interface import DeviceProperties

H200 = Path(__file__).with_name("profiles") / "h200.json"

Weights = dict[str, dict[str, float]]  # by cost model, then by feature


@dataclass(frozen=True, eq=False)
class Profile:
    cycles_per_us: float
    bytes_per_us_per_sm: float  # from or to memory, when all SMs stream
    weights: Weights
    keeps_terms: ClassVar[bool] = True  # whether a cost remembers what it is made of


class _Fitted(Profile):
    """Only the fitter needs terms, and so many small objects would double a first step's time in garbage collection."""

    keeps_terms = False


@dataclass(frozen=True)
class ProfiledCard(DeviceProperties):
    """A card that is planned for with a given profile, in place of the usual one."""

    profile: Profile


@cache
def read_profile(path: Path) -> Profile:
    return Profile(**json.loads(path.read_text()))


@cache
def _usual_profile() -> Profile:
    return _Fitted(**vars(read_profile(H200)))


def profile_of(gpu: DeviceProperties) -> Profile:
    """The H200's serves every card, scaled by the count of SMs. Only the order of estimates matters."""
    return gpu.profile if isinstance(gpu, ProfiledCard) else _usual_profile()
