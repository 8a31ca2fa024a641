"""The sides of the training benchmark. Each holds one network with its optimizer, and named ways to take a step."""

import argparse
import copy
import gc
import importlib
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

import minidl
from benchmarks import networks
from benchmarks.processes import Turn

CHECKED_STEPS = 3
SETTLING_STEPS = 8  # until a step that cannot be replayed is no longer watched
RECORDING_STEPS = 3  # "reduce-overhead" warms up and records before it replays
DROPOUT_DRAWS = 8
CONVERTED_SHAPE = (128, 3, 224, 224)

Step = Callable[[], Any]  # returns the loss


class Side:
    """`prepare` makes a step by its label, and the other methods measure it."""

    def __init__(self, name: str, options: argparse.Namespace, lock: str) -> None:
        self.name, self.options, self.device, self.turn = name, options, options.device, Turn(lock)
        self.steps: dict[str, Any] = {}

    def open(self) -> str:
        """Imports what it needs and builds the network. Returns the name of the device."""
        raise NotImplementedError

    def make(self, label: str) -> Step:
        raise NotImplementedError

    def place(self, framework: Any, model: Any, shape: tuple[int, ...], layout: Any) -> str:
        generator, shape = np.random.default_rng(0), (self.options.batch or shape[0], *shape[1:])
        self.framework, self.model = framework, model.to(self.device).to(memory_format=layout)
        images = framework.from_numpy(generator.standard_normal(shape, np.float32)).to(self.device)
        self.images = images.to(memory_format=layout)
        self.labels = framework.from_numpy(generator.integers(10, size=shape[0])).to(self.device)
        self.optimizer = self.sgd(self.model)
        self.synchronize()
        return framework.cuda.get_device_name() if self.device == "cuda" else "the CPU"

    def place_network(self, framework: Any) -> str:
        minidl.manual_seed(0)
        state = networks.build(self.name, minidl.nn).state_dict()
        self.weights = {key: item.cpu().numpy() for key, item in state.items()}
        model = networks.build(self.name, framework.nn)
        return self.place(framework, model, networks.INPUT_SHAPES[self.name], framework.channels_last)

    def sgd(self, model: Any) -> Any:
        return self.framework.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)

    def loss(self, model: Any, images: Any, labels: Any) -> Any:
        with self.framework.autocast(self.device, self.framework.bfloat16, cache_enabled=False):
            return self.framework.nn.functional.cross_entropy(model(images), labels)

    def step(self, loss_of: Callable[..., Any], images: Any, labels: Any) -> Any:
        self.optimizer.zero_grad()
        loss = loss_of(self.model, images, labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def on_batch(self, step: Callable[..., Any], *first: Any) -> Step:
        return partial(step, *first, self.images, self.labels)

    def synchronize(self) -> None:
        if self.device == "cuda":
            self.framework.cuda.synchronize()

    def seconds(self, label: str, count: int = 1) -> float:
        step = self.steps[label]
        self.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            step()
        self.synchronize()
        return time.perf_counter() - start

    def prepare(self, label: str) -> float:
        """Returns the seconds of the step's first call."""
        self.steps[label] = self.make(label)
        seconds = self.seconds(label)
        self.release()
        return seconds

    def peak_mib(self, label: str) -> float:
        self.seconds(label)
        self.framework.cuda.reset_peak_memory_stats()
        self.seconds(label)
        return self.framework.cuda.max_memory_allocated() / 2**20

    def losses(self, label: str, seed: int = 0) -> list[float]:
        """Those of the first steps, from the weights that all sides share."""
        self.model.load_state_dict({key: self.framework.from_numpy(array) for key, array in self.weights.items()})
        for state in self.optimizer.state.values():
            state["momentum_buffer"].zero_()
        self.framework.manual_seed(seed)
        return [self.steps[label]().item() for _ in range(CHECKED_STEPS)]

    def expected_losses(self) -> tuple[list[float], float]:
        """The eager step's, and their standard deviation over dropout's masks, which each side draws in its own way."""
        self.steps["eager"] = self.make("eager")
        if not any(isinstance(module, self.framework.nn.Dropout) for module in self.model.modules()):
            return self.losses("eager"), 0.0
        draws = np.array([self.losses("eager", seed) for seed in range(DROPOUT_DRAWS)])
        return draws.mean(0).tolist(), float(np.sqrt(draws.var(0, ddof=1).mean()))

    def release(self, *labels: str) -> None:
        """Forgets these steps, and leaves the card's idle memory to the other processes."""
        for label in labels:
            self.steps.pop(label, None)
        self.optimizer.zero_grad()
        if self.device == "cuda":
            if labels:
                gc.collect()
            self.framework.cuda.empty_cache()


class Minidl(Side):
    """minidl alone. The steps "recorded" and "reading" must run their Python: one draws, and one reads its loss."""

    def open(self) -> str:
        return self.place_network(minidl)

    def whole(self, images: Any, labels: Any) -> Any:
        return self.step(self.loss, images, labels)

    def drawing(self, images: Any, labels: Any) -> Any:
        random.random()
        return self.whole(images, labels)

    def reading(self, images: Any, labels: Any) -> Any:
        loss = self.whole(images, labels)
        loss.item()
        return loss

    def make(self, label: str) -> Step:
        minidl.backends.cudnn.benchmark = label == "tuned"
        if label.startswith("eager"):
            return self.on_batch(self.whole if label == "eager" else self.reading)
        if label in ("recorded", "reading"):
            step = self.on_batch(minidl.compile(self.drawing if label == "recorded" else self.reading))
            for _ in range(SETTLING_STEPS):
                step()
            return step
        return self.on_batch(minidl.compile(self.whole))

    def require_replay(self) -> None:
        if "was replayed" not in (explanation := minidl.tracing.explain(self.steps["compiled"].func)):
            raise AssertionError(explanation)

    def kernel_table(self) -> str:
        return str(minidl.tracing.profile(self.steps["compiled"].func, self.images, self.labels))


def import_torch(device: str) -> Any:
    import torch

    torch.backends.cudnn.benchmark = True
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    return torch


@contextmanager
def taking_turns(turn: Turn, vacate: Callable[[], None]) -> Iterator[None]:
    """Holds the card, except while `torch.compile` is at work on a graph. `vacate` is called before each such pause."""
    from torch._dynamo import callback_handler as handler

    def leave(event: Any) -> None:
        if event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD"):
            vacate()
            turn.leave()

    take = handler.register_end_callback(lambda event: turn.take())
    handler.register_start_callback(leave)
    try:
        with turn:
            yield
    finally:
        handler.remove_start_callback(leave)
        handler.remove_end_callback(take)


def captured(step: Step) -> Step:
    """PyTorch's step as one CUDA graph."""
    from torch import cuda

    graph = cuda.CUDAGraph()
    with cuda.graph(graph, stream=cuda.current_stream()):
        result = step()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


class Inductor(Side):
    """`torch.compile` of the forward pass and the loss. "graph" captures the whole step of the default mode."""

    backend, compiler = "inductor", "torch._inductor.compile_fx"
    in_turns = ("default", "reduce-overhead")  # Inductor chooses among its kernels by timing them in their first call

    def open(self) -> str:
        importlib.import_module(self.compiler)  # no side's clock counts imports
        return self.place_network(import_torch(self.device))

    def prepare(self, label: str) -> float:
        with taking_turns(self.turn, self.synchronize) if label in self.in_turns else nullcontext():
            waited = self.turn.waited
            seconds = super().prepare(label) - (self.turn.waited - waited)
            if label == "reduce-overhead":
                self.seconds(label, RECORDING_STEPS)
        return seconds

    def make(self, label: str) -> Step:
        if label == "graph":
            self.optimizer.zero_grad()
            return captured(self.steps["default"])
        if label == "eager":
            return self.on_batch(self.step, self.loss)
        mode = None if label == "default" else label
        return self.on_batch(self.step, self.framework.compile(self.loss, backend=self.backend, mode=mode))


class Backend(Inductor):
    """The same program with `backend="minidl"`."""

    backend, compiler = "minidl", "minidl_torch.backend"
    in_turns = ("reduce-overhead",)  # we time no kernel, but Inductor is at work then


class Convert(Side):
    """One of torchvision's models in eager mode, as it comes and converted."""

    def open(self) -> str:
        import minidl_torch
        from benchmarks.vision import torchvision

        torch = import_torch(self.device)
        torch.manual_seed(0)
        model = torchvision.models.get_model(self.name)
        self.weights = {key: item.numpy().copy() for key, item in model.state_dict().items()}
        layout = torch.contiguous_format if self.options.contiguous else torch.channels_last
        device = self.place(torch, model, CONVERTED_SHAPE, layout)
        shared = {id(item): item for item in (*self.model.parameters(), *self.model.buffers())}
        self.converted = minidl_torch.convert(copy.deepcopy(self.model, shared))
        return device

    def make(self, label: str) -> Step:
        model = self.converted if label == "converted" else self.model
        return self.on_batch(self.step, lambda _, images, labels: self.loss(model, images, labels))

    def expected_losses(self) -> tuple[list[float], float]:
        """Both models draw the same masks."""
        self.steps["eager"] = self.make("eager")
        return self.losses("eager"), 0.0
