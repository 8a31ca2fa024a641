"""Trains one model on one backend after another. Moving the model is enough: the optimizer's state follows it."""

import argparse
import time
from itertools import cycle, islice

from fashion_data import load_images

import minidl
import minidl.nn.functional as F
from minidl import nn


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", help="the default is all that work here")
    parser.add_argument("--data", help="a folder with Fashion-MNIST's files")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=200, help="in each round")
    options = parser.parse_args(arguments)
    backends = options.backends or minidl.available_backends()
    if len(backends) == 1:
        print(f"There is only {backends[0]}, so every round runs on it.")
    minidl.manual_seed(0)

    data = load_images(options.data)
    print(f"Data: {data.name}")
    images, labels = minidl.tensor(data.train_images[:, None]), minidl.tensor(data.train_labels)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 10),
    )
    optimizer = minidl.optim.Adam(model.parameters())

    for backend in islice(cycle(backends), options.rounds):
        model.to(backend)
        total, start = 0, time.perf_counter()
        for batch in minidl.randint(len(images), (options.steps, 64)):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[batch].to(backend) / 255), labels[batch].to(backend))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"{backend}: mean loss {total / options.steps:.4f} in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
