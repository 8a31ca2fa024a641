"""Each rank's share of a data set."""

from collections.abc import Sequence, Sized

import numpy as np

from minidl.distributed import get_rank, get_world_size
from minidl.utils.data.arguments import whole_number
from minidl.utils.data.sampler import ResumableSampler

_NAME = "DistributedSampler"


class DistributedSampler(ResumableSampler):
    """Deals one order, the same on all ranks, out to them in turn. Call `set_epoch` before each pass for a new one.

    All get the same number of samples: the order starts over to fill the last round, or with `drop_last` loses it.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        num_replicas = get_world_size() if num_replicas is None else num_replicas
        self.num_replicas = whole_number(_NAME, "num_replicas", num_replicas)
        self.rank = whole_number(_NAME, "rank", get_rank() if rank is None else rank, 0)
        if self.rank >= self.num_replicas:
            raise ValueError(f"{_NAME}: rank must be from 0 to {self.num_replicas - 1}, got {rank}")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = dataset, shuffle, seed, drop_last, 0
        self.num_samples = len(dataset) // self.num_replicas if drop_last else -(-len(dataset) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def _new_seed(self) -> int:
        return (self.seed + self.epoch) % 2**63

    def _order(self, seed: int) -> Sequence[int]:
        size = len(self.dataset)
        order = np.random.default_rng(seed).permutation(size) if self.shuffle else np.arange(size)
        return np.resize(order, self.total_size)[self.rank :: self.num_replicas].tolist()

    def __len__(self) -> int:
        return self.num_samples
