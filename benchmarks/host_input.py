"""Trains ResNet-18 from uint8 batches in host memory, against the same compiled step on batches already on the card.

python benchmarks/host_input.py
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from typing import Any

import numpy as np

import minidl
from minidl import Tensor
from minidl.nn import functional as F
from minidl.utils.data import DataLoader, RandomSampler, TensorDataset
from minidl.vision.models import resnet18

BATCHES = 8  # of distinct images; together they are larger than a processor's caches
WARM_STEPS = 24


class Samples:
    """One image at a time, as a data set of files gives them."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        return self.images[index], self.labels[index]


def make_step(device: str) -> Callable[[Tensor, Tensor], Tensor]:
    model = resnet18().to(device)
    optimizer = minidl.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    @minidl.compile
    def step(images: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        with minidl.autocast(device, minidl.bfloat16):
            loss = F.cross_entropy(model((images - 127.5) / 64), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def sources(options: argparse.Namespace) -> Iterator[tuple[str, Iterable[Any]]]:
    generator, count = np.random.default_rng(0), BATCHES * options.batch
    arrays = generator.integers(256, size=(count, 3, options.size, options.size), dtype=np.uint8)
    classes = generator.integers(1000, size=count)
    images, labels = minidl.tensor(arrays), minidl.tensor(classes)
    batches = list(zip(images.split(options.batch), labels.split(options.batch), strict=True))

    def loader(dataset: Any, workers: int = 0) -> Iterator[Any]:
        steps = 2 * (WARM_STEPS + options.rounds * options.steps)  # so that workers are busy to the end
        sampler = RandomSampler(dataset, num_samples=steps * options.batch)
        return iter(DataLoader(dataset, options.batch, sampler=sampler, num_workers=workers, pin_memory=True))

    yield "already on the card", cycle([(x.to(options.device), y.to(options.device)) for x, y in batches])
    yield "pinned beforehand", cycle([(x.pin_memory(), y.pin_memory()) for x, y in batches])
    yield "DataLoader, TensorDataset", loader(TensorDataset(images, labels))
    yield f"DataLoader, {options.workers} workers", loader(Samples(arrays, classes), options.workers)
    yield "not pinned", cycle(batches)


def seconds_per_step(step: Callable[..., Tensor], batches: Iterable[Any], count: int, device: str) -> float:
    start = time.perf_counter()
    for images, labels in islice(batches, count):
        loss = step(images.to(device, non_blocking=True), labels.to(device, non_blocking=True))
    assert np.isfinite(loss.item())
    return (time.perf_counter() - start) / count


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    for name, default in {"batch": 128, "size": 224, "workers": 10, "steps": 100, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    minidl.set_backend("cpu")
    step, baseline = make_step(options.device), None
    print(minidl.cuda.get_device_name() if options.device == "cuda" else options.device)
    print("| Batches | Step, ms | Speed |\n|---|---|---|")
    for name, batches in sources(options):
        seconds_per_step(step, batches, WARM_STEPS, options.device)
        rounds = [seconds_per_step(step, batches, options.steps, options.device) for _ in range(options.rounds)]
        seconds = statistics.median(rounds)
        baseline = baseline or seconds
        print(f"| {name} | {seconds * 1e3:.2f} | {baseline / seconds:.1%} |", flush=True)


if __name__ == "__main__":
    main()
