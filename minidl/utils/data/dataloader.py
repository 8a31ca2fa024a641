"""DataLoader: a sampler's indices become batches, in this process or in workers."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from typing import Any, Generic, Self

from minidl import ops
from minidl.tensor.transfers import default_pool
from minidl.utils.data.arguments import draw_seed, whole_number
from minidl.utils.data.collate import default_collate, default_convert, pinned
from minidl.utils.data.dataset import IterableDataset, Sample
from minidl.utils.data.fetching import Fetcher, Stream
from minidl.utils.data.pinning import pinning_in
from minidl.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, state_of
from minidl.utils.data.seeding import RandomStates, get_states, outdated, set_states
from minidl.utils.data.workers import Request, Worker, WorkerInfo, stop_workers

_FIXED = ("dataset", "batch_size", "drop_last", "sampler")  # the samplers are built from these

Place = dict[str, Any]  # in a pass: its seed, the number of batches done, and the sampler's state


class DataLoader(Generic[Sample]):
    """Batches of a data set, with PyTorch's arguments, and with `state_dict` for resuming in mid-epoch.

    A TensorDataset is indexed a whole batch at a time on its own device, and needs no workers. A worker computes on
    the host, and its batches arrive on the current backend, in order whatever `in_order` says. With `pin_memory`, a
    batch on the host is pinned, and one that arrives on the card is copied beside the card's work.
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
        self._place: Place | None = None  # after the last batch handed out; None between passes
        self._random_states: list[RandomStates] = []  # by worker, at that place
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
        return {"place": self._place, **({"workers": self._random_states} if any(self._random_states) else {})}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next pass is the rest of the saved one. A sampler with no `state_dict` is run again up to there."""
        self._place, self._random_states, self._resuming = state_dict["place"], state_dict.get("workers", []), True
        if self.worker_init_fn is not None:  # the saved place may be before a worker's first batch
            stop_workers(self._idle_workers, os.getpid())

    def __iter__(self) -> Iterator[Any]:
        place = self._place if self._resuming else None
        if len(self._random_states) != self.num_workers or not (place or self.persistent_workers):
            self._random_states = [{} for _ in range(self.num_workers)]
        if place is None:
            place = {"seed": draw_seed(self.generator), "batches": 0, "sampler": None}
        self._place, self._resuming = place, False
        batched = self.batch_size is not None or self.batch_sampler is not None
        fetcher = Fetcher(self.dataset, self.collate_fn, batched, self.batch_size, self.drop_last)
        return (_WorkerPass if self.num_workers and not fetcher.whole_batches else _Pass)(self, fetcher, place)


def _rerun(source: Any, place: Place) -> tuple[Iterator[Any], RandomStates]:
    """The rest of a pass of a sampler that keeps no place, and the random states from which it drew its order."""
    now = get_states()
    if not place["batches"]:
        batches = iter(source)
        first = list(islice(batches, 1))
        return chain(first, batches), outdated(now)
    drawn_from = place.get("drawn_from", {})
    try:
        set_states(drawn_from)
        batches = iter(source)
        deque(islice(batches, place["batches"]), maxlen=0)
    finally:
        set_states(outdated(now))
    return batches, drawn_from


def _indices_after(place: Place, source: Any) -> Iterator[tuple[Any, Place]]:
    """The indices of each batch that is left, with the place that follows it."""
    batches, lasting = count() if source is None else source, {"seed": place["seed"]}
    if place["sampler"] is not None:
        source.load_state_dict(place["sampler"])
    elif source is not None and (place["batches"] or state_of(source) is None):
        batches, lasting["drawn_from"] = _rerun(source, place)
    for number, indices in enumerate(batches, place["batches"] + 1):
        yield indices, lasting | {"batches": number, "sampler": state_of(source)}


class _Pass:
    """A loader's iterator. After a batch that raises, it goes on with the next one."""

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher, start: Place) -> None:
        self._loader, self._fetcher, self._start = loader, fetcher, start
        self._indices = _indices_after(start, loader._index_source)
        self._ended = False
        self._pool = default_pool() if loader.pin_memory else None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if not self._ended:
            with pinning_in(self._pool):
                batch, self._loader._place = self._advance()
            if batch is not Stream.END:
                return batch if self._pool is None else pinned(batch)
        self._ended = True
        raise StopIteration

    def _advance(self) -> tuple[Any, Place | None]:
        indices, place = next(self._indices, (None, None))
        batch = Stream.END if place is None else self._fetcher.fetch(indices)
        return batch, None if batch is Stream.END else place


class _WorkerPass(_Pass):
    """Workers take batches in turn. They start with the first batch, and stop with the last or with the iterator."""

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher, start: Place) -> None:
        super().__init__(loader, fetcher, start)
        self._workers: list[Worker] = []
        self._pending: deque[tuple[Worker, Place]] = deque()
        self._random_states, self._started = loader._random_states, False
        self._stop = weakref.finalize(self, stop_workers, self._workers, os.getpid())

    def _start_workers(self) -> None:
        loader, workers, seed = self._loader, self._workers, self._start["seed"]
        workers.extend(loader._idle_workers)
        loader._idle_workers.clear()
        if len(workers) != loader.num_workers:
            stop_workers(workers, os.getpid())
        for number in range(len(workers), loader.num_workers):
            info = WorkerInfo(number, loader.num_workers, seed + number, loader.dataset)
            workers.append(Worker(loader.multiprocessing_context, info, self._fetcher, loader.worker_init_fn))
        for worker, states in zip(workers, self._random_states, strict=True):
            worker.random_states = states
        first = self._start["batches"] % len(workers)  # a resumed pass gives each batch to the same worker
        for turn, worker in enumerate((workers[first:] + workers[:first]) * loader.prefetch_factor):
            self._ask(worker, worker.random_states if turn < len(workers) else None)

    def _ask(self, worker: Worker, resume_from: RandomStates | None = None) -> None:
        for indices, place in islice(self._indices, 1):
            # A batch's seed follows from its place, whichever worker makes it and wherever a run resumed.
            worker.request(Request(indices, place["seed"] + place["batches"], resume_from))
            self._pending.append((worker, place))

    def _advance(self) -> tuple[Any, Place | None]:
        if not self._stop.alive:
            raise RuntimeError("DataLoader: this iterator was interrupted or failed to start; call iter(loader) again")
        loader, workers = self._loader, self._workers
        try:
            if not self._started:
                self._start_workers()
                self._started = True
            batch, place = self._receive()
        except BaseException as error:
            if not self._started or not isinstance(error, Exception):  # Ctrl-C may leave half a message in a pipe
                self._stop()
            raise
        loader._random_states = [worker.random_states for worker in workers]
        if place is None:
            if loader.persistent_workers and not loader._idle_workers and not any(worker.died for worker in workers):
                loader._idle_workers.extend(workers)
                workers.clear()
            self._stop()
        return batch, place

    def _receive(self) -> tuple[Any, Place | None]:
        while self._pending:
            self._pending[0][0].wait(self._loader.timeout or None)  # a late batch is not lost
            worker, place = self._pending.popleft()
            try:
                batch = worker.receive()
            except Exception:
                if not (worker.died and self._fetcher.streamed):  # its share of a stream has no end
                    self._ask(worker)
                raise
            if batch is not Stream.END:
                self._ask(worker)
                return batch, place
        return Stream.END, None
