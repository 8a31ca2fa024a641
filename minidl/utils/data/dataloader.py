"""DataLoader: a sampler's indices become batches, in this process or in workers."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from itertools import count, islice
from typing import Any, Generic

from minidl import ops
from minidl.utils.data.arguments import draw_seed, whole_number
from minidl.utils.data.collate import default_collate, default_convert
from minidl.utils.data.dataset import IterableDataset, Sample, holds_tensors, rows_at, samples_at
from minidl.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, state_of
from minidl.utils.data.workers import Worker, WorkerInfo, seed_everything, stop_workers

_FIXED = ("dataset", "batch_size", "drop_last", "sampler")  # the samplers are built from these


class _Stream(Enum):
    END = "end"


class _Fetcher:
    """Makes one batch for each request. Every worker has a copy."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last
        self.batched = loader.batch_size is not None or loader.batch_sampler is not None
        self.whole_batches = self.batched and self.collate is default_collate and holds_tensors(self.dataset)
        self.stream: Iterator[Any] | None = None

    def fetch(self, indices: Any) -> Any:
        if self.whole_batches:
            return rows_at(self.dataset, indices)
        if not isinstance(self.dataset, IterableDataset):
            return self.collate(samples_at(self.dataset, indices) if self.batched else self.dataset[indices])
        if self.stream is None:
            self.stream = iter(self.dataset)
        if self.batch_size is None:
            return next(map(self.collate, self.stream), _Stream.END)
        samples = list(islice(self.stream, self.batch_size))
        return self.collate(samples) if len(samples) >= (self.batch_size if self.drop_last else 1) else _Stream.END

    def fetch_in_worker(self, seed: int, starts_pass: bool, indices: Any) -> Any:
        if starts_pass:
            self.stream = None
        seed_everything(seed)
        return self.fetch(indices)


class DataLoader(Generic[Sample]):
    """Batches of a data set, with PyTorch's arguments, and with `state_dict` for resuming in mid-epoch.

    A TensorDataset is indexed a whole batch at a time on its own device, and needs no workers. A worker computes on
    the host, and its batches arrive on the current backend, in order whatever `in_order` says. `pin_memory` changes
    nothing, since a backend stages its own transfers.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: ops.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        self.num_workers = whole_number("DataLoader", "num_workers", num_workers, 0)
        prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
        self.prefetch_factor = whole_number("DataLoader", "prefetch_factor", prefetch_factor)
        if batch_size is not None:
            batch_size = whole_number("DataLoader", "batch_size", batch_size)
        streamed, ordered = isinstance(dataset, IterableDataset), bool(shuffle) or sampler is not None
        conflicts = {
            f"timeout must not be negative, got {timeout}": timeout < 0,
            "give shuffle=True or a sampler, not both": shuffle and sampler is not None,
            "drop_last needs a batch_size": drop_last and batch_size is None,
            "batch_sampler takes the place of batch_size, shuffle, sampler and drop_last": batch_sampler is not None
            and (batch_size != 1 or ordered or drop_last),
            "an IterableDataset has its own order, so it takes no shuffle or sampler": streamed
            and (ordered or batch_sampler is not None),
        }
        for message, applies in conflicts.items():
            if applies:
                raise ValueError(f"DataLoader: {message}")
        if sampler is None and not streamed:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None and sampler is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.dataset, self.batch_size, self.drop_last, self.generator = dataset, batch_size, drop_last, generator
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.collate_fn = collate_fn or (default_convert if batch_size is batch_sampler is None else default_collate)
        self.pin_memory, self.timeout, self.worker_init_fn = pin_memory, timeout, worker_init_fn
        self.multiprocessing_context, self.persistent_workers = multiprocessing_context, persistent_workers
        self._place: dict[str, Any] | None = None  # after the last batch handed out; None between passes
        self._resuming = False
        self._idle_workers: list[Worker] = []
        weakref.finalize(self, stop_workers, self._idle_workers, os.getpid())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and hasattr(self, "_idle_workers"):
            raise ValueError(f"DataLoader: {name} cannot be changed once the loader is made; make a new one")
        super().__setattr__(name, value)

    @property
    def _index_source(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        if isinstance(self.dataset, IterableDataset):
            return len(BatchSampler(self.dataset, self.batch_size or 1, self.drop_last))
        return len(self._index_source)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out, however far the workers have run ahead."""
        if isinstance(self.dataset, IterableDataset):
            raise TypeError("DataLoader.state_dict: an IterableDataset has no indices, so its place cannot be saved")
        return {"place": self._place}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next pass is the rest of the saved one. A sampler with no `state_dict` is run again up to there."""
        self._place, self._resuming = state_dict["place"], True

    def __iter__(self) -> Iterator[Any]:
        place = self._place if self._resuming else None
        if place is None:
            place = {"seed": draw_seed(self.generator), "batches": 0, "sampler": None}
        self._place, self._resuming = place, False
        return self._run_pass(place)

    def _requests(self, place: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Any]]:
        """The indices of each batch after `place`, with the place that follows it."""
        source, done = self._index_source, place["batches"]
        if place["sampler"] is not None:
            source.load_state_dict(place["sampler"])
        batches = count() if source is None else islice(source, done if place["sampler"] is None else 0, None)
        for number, indices in enumerate(batches, done + 1):
            yield {"seed": place["seed"], "batches": number, "sampler": state_of(source)}, indices

    def _run_pass(self, start: dict[str, Any]) -> Iterator[Any]:
        fetcher, requests = _Fetcher(self), self._requests(start)
        if self.num_workers and not fetcher.whole_batches:
            yield from self._from_workers(fetcher, requests, start["seed"])
        else:
            for place, indices in requests:
                batch = fetcher.fetch(indices)
                if batch is _Stream.END:
                    break
                self._place = place
                yield batch
        self._place = None

    def _from_workers(self, fetcher: _Fetcher, requests: Iterator[Any], seed: int) -> Iterator[Any]:
        workers, owner = self._idle_workers[:], os.getpid()
        self._idle_workers.clear()
        pending: deque[tuple[Worker, dict[str, Any]]] = deque()

        def ask(worker: Worker) -> None:
            for place, indices in islice(requests, 1):
                # A batch's random numbers follow from its place, whichever worker makes it and wherever a run resumed.
                worker.request(seed + place["batches"], place["batches"] <= len(workers), indices)
                pending.append((worker, place))

        try:
            for number in range(len(workers), self.num_workers):
                info = WorkerInfo(number, self.num_workers, seed + number, self.dataset)
                workers.append(Worker(self.multiprocessing_context, info, fetcher.fetch_in_worker, self.worker_init_fn))
            for worker in workers * self.prefetch_factor:
                ask(worker)
            while pending:
                worker, place = pending.popleft()
                batch = worker.receive(self.timeout or None)
                if batch is not _Stream.END:
                    ask(worker)
                    self._place = place
                    yield batch
            if self.persistent_workers and not self._idle_workers:
                self._idle_workers.extend(workers)
                workers.clear()
        finally:
            stop_workers(workers, owner)
