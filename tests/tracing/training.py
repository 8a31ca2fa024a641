"""One small training set-up, built twice from the same seed: to run eagerly, and compiled."""

import numpy as np

import minidl
from minidl import nn
from minidl.nn import functional as F


class Run:
    def __init__(self, compiled, optimizer=None, dropout=0.0, autocast=False):
        minidl.manual_seed(0)
        self.model = nn.Sequential(
            nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2),
            nn.Dropout(dropout), nn.Flatten(), nn.Linear(16, 3),
        )  # fmt: skip
        self.autocast = autocast
        if not autocast:
            self.model.double()
        self.optimizer = (optimizer or sgd)(self.model.parameters())
        self.step = minidl.compile(self.train_step, disable=not compiled)
        self.random, self.losses = np.random.default_rng(0), []

    def loss(self, images, labels):
        with minidl.autocast(images.device.type, minidl.bfloat16, enabled=self.autocast):
            return F.cross_entropy(self.model(images), labels)

    def train_step(self, images, labels):
        self.optimizer.zero_grad()
        loss = self.loss(images, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss

    def batch(self, size=8):
        images = minidl.tensor(self.random.normal(size=(size, 2, 6, 6)))
        return images.float() if self.autocast else images, minidl.tensor(self.random.integers(0, 3, size))

    def train(self, steps=2, size=8):
        self.losses += [self.step(*self.batch(size)) for _ in range(steps)]

    def numbers(self):
        grads = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        tensors = [*self.losses, *self.model.state_dict().values(), *grads]
        return np.concatenate([np.ravel(tensor.tolist()) for tensor in tensors])


def sgd(parameters):
    return minidl.optim.SGD(parameters, lr=0.1, momentum=0.9)


def agree(scenario, **options):
    """Plays the scenario both ways, and returns the compiled run once its numbers have matched."""
    runs = []
    for compiled in (False, True):
        runs.append(Run(compiled, **options))
        scenario(runs[-1])
    # Sums may differ in order. In bfloat16, fusion also skips roundings: a few of 2**-8 each, on numbers near 1.
    tolerance = 2**-5 if options.get("autocast") else 1e-9
    np.testing.assert_allclose(runs[1].numbers(), runs[0].numbers(), rtol=tolerance, atol=tolerance)
    return runs[1]
