"""What a forward program saves for its backward program, packed into a few tensors of bytes.

Each tensor costs the host some microseconds to allocate, save, unpack and free, and a network saves hundreds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minidl.core.dtypes import uint8
from minidl.core.spec import Spec
from minidl_cupy.compiler.layout import Layout
from minidl_cupy.device.kernel import round_up
from minidl_cupy.executor.arena import ALIGNMENT

# PyTorch keeps allocations of up to this size in a pool apart. Any tensor that a user keeps, such as each step's loss,
# moves all the later ones there, while the addresses in the pool of larger ones soon repeat.
SMALL_BYTES = 1 << 20

# A bundle is freed when its last member is done with. So it takes this share of the whole, or else these bytes.
BUNDLE_SHARE = 1 / 16
LEAST_BUNDLE_BYTES = 8 << 20
LEAST_REPLAYED_BUNDLE_BYTES = 32 << 20  # who asks for replay is short of host time


class Place(NamedTuple):
    holder: int  # the tensor that it lies in, by position
    offset: int
    layout: Layout


@dataclass(frozen=True, eq=False)
class Stash:
    bundles: tuple[Spec, ...]
    places: tuple[Place, ...]


def pack(layouts: Sequence[Layout], births: Sequence[int], replay: bool) -> Stash:
    """Arrays that are made one after the other share a bundle, since backward uses them one after the other.

    The small ones go together, so that none keeps a large one alive.
    """
    sizes = [round_up(layout.extent[1], ALIGNMENT) for layout in layouts]
    most = max(sum(sizes) * BUNDLE_SHARE, LEAST_REPLAYED_BUNDLE_BYTES if replay else LEAST_BUNDLE_BYTES)
    places: dict[int, Place] = {}
    bundles: list[int] = []
    for at in sorted(range(len(layouts)), key=lambda at: (sizes[at] > SMALL_BYTES, births[at])):
        if not bundles or bundles[-1] + sizes[at] > most:
            bundles.append(0)
        places[at] = Place(len(bundles) - 1, bundles[-1], layouts[at])
        bundles[-1] += sizes[at]
    specs = tuple(Spec((max(nbytes, SMALL_BYTES + 1 if replay else 1),), uint8) for nbytes in bundles)
    return Stash(specs, tuple(places[at] for at in range(len(layouts))))
