"""One row of the race: a model's step under the backend and under Inductor, each checked and then timed."""

import copy
import gc
import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch._functorch.config
import torch._inductor.config
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

import minidl_torch
from benchmarks.layouts import in_channels_last, make_channels_last
from benchmarks.model_check import Results, compare, prepared
from benchmarks.model_zoo import Model, loss, prediction
from benchmarks.processes import Turn
from benchmarks.training_sides import captured, taking_turns

BACKENDS = {"backend": "minidl", "inductor": "inductor"}
LEARNING_RATE = 1e-4
WARMING_STEPS = 3
CALIBRATION_BATCH = 8
ROUNDS, MOST_ROUNDS, ROUND_SECONDS, LEAST_STEPS = 5, 40, 0.05, 3
# Other rows' processes may take the card or the cores for a while, which only ever adds time. So rounds go on until
# each side's quickest few agree this well.
STEADY_SPREAD = 0.03

Batch = list[torch.Tensor]  # the model's inputs, and then the target if it is trained


class Timing(NamedTuple):
    device: str
    backend_ms: float
    inductor_ms: float
    spread: float  # of the rounds that count, over their median, on the less steady side
    eager_error: float  # against float32, in the median tensor. The check allows a multiple of it.
    fallbacks: list[str]
    failures: list[str]


def _forward(net: torch.nn.Module, batch: Batch, is_training: bool, autocast: bool = True) -> torch.Tensor:
    with torch.autocast(batch[0].device.type, torch.bfloat16, autocast, cache_enabled=False):
        return loss(net(*batch[:-1]), batch[-1]) if is_training else prediction(net(*batch))


def _without_search() -> AbstractContextManager[None]:
    """For work that is not timed."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False)


class _Convolutions(TorchDispatchMode):
    """Notes each distinct convolution: the shapes of a sample and of the weight, and the arguments after the bias."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, tuple[Any, ...]] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.convolution.default:
            layer = args[0].shape[1:], args[1].shape, args[3:]
            self.found[repr(layer)] = layer
        return operator(*args, **kwargs or {})


class Runner:
    """A copy of the model. Its `step` reads the same tensors in every call, so that a graph can hold it."""

    def __init__(self, net: torch.nn.Module, batch: Batch, forward: Callable[..., torch.Tensor]) -> None:
        self.net, self.first_state, self.batch, self.forward = copy.deepcopy(net), net.state_dict(), batch, forward
        self.optimizer: Any = None
        self.step = self.plain_step

    def plain_step(self) -> torch.Tensor:
        self.net.zero_grad()
        with torch.set_grad_enabled(self.net.training):
            result = self.forward(self.net, self.batch, self.net.training)
        if self.net.training:
            result.backward()
        if self.optimizer:
            self.optimizer.step()
        return result.detach()

    def results(self) -> Results:
        """Of one step from the first weights."""
        if not self.net.training:
            return {"output 0": self.step().clone()}
        self.net.load_state_dict(self.first_state)
        found = {"output 0": self.step(), **dict(self.net.named_buffers())}
        found |= {f"{name}.grad": value.grad for name, value in self.net.named_parameters() if value.grad is not None}
        return {name: tensor.clone() for name, tensor in found.items()}


class Race:
    def __init__(self, model: Model, is_training: bool, size: int, device: str, turn: Turn) -> None:
        self.model, self.is_training, self.size, self.device, self.turn = model, is_training, size, device, turn
        torch.manual_seed(0)
        self.net = prepared(model, "train" if is_training else "inference").to(device)
        make_channels_last(self.net)
        if not is_training:
            self.calibrate()
        self.batch = self.drawn(0)
        self.references = cache(self._references)

    def calibrate(self) -> None:
        """With their first statistics, batch norms let activations grow until bfloat16's result is mostly error."""
        norms = [module for module in self.net.modules() if isinstance(module, _BatchNorm)]
        for norm in norms:
            norm.train().momentum = 1.0
        with torch.no_grad(), _without_search():
            self.net(*[tensor.to(self.device) for tensor in self.model.inputs(CALIBRATION_BATCH)])
        self.net.eval()

    def drawn(self, seed: int) -> Batch:
        torch.manual_seed(seed)
        inputs = [in_channels_last(tensor.to(self.device)) for tensor in self.model.inputs(self.size)]
        return [*inputs, self.model.target(self.size).to(self.device)] if self.is_training else inputs

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def vacate(self) -> None:
        """Leaves the card's idle memory to the other processes."""
        gc.collect()
        self.synchronize()
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def search(self) -> None:
        """cuDNN's search, a layer at a time. So it takes little memory, and rows can build their plans side by side."""
        with _without_search(), torch.no_grad(), _Convolutions() as layers:
            _forward(copy.deepcopy(self.net).eval(), [tensor[:1] for tensor in self.batch], self.is_training)
        with self.turn.shared():
            for sample, weight, options in layers.found.values():
                operands = [
                    in_channels_last(torch.randn(shape, dtype=torch.bfloat16, device=self.device))
                    for shape in ((self.size, *sample), weight)
                ]
                output = torch.convolution(*(x.requires_grad_(self.is_training) for x in operands), None, *options)
                if self.is_training:
                    output.backward(output.detach())
        self.vacate()

    def compiled(self, side: str) -> Runner:
        frozen = {"freezing": True} if side == "backend" and not self.is_training else None  # `run` sets Inductor's
        forward = torch.compile(_forward, backend=BACKENDS[side], dynamic=False, options=frozen)
        runner = Runner(self.net, self.batch, forward)
        if self.is_training:
            options = {"fused": True, "capturable": self.device == "cuda"}
            runner.optimizer = torch.optim.AdamW(runner.net.parameters(), LEARNING_RATE, **options)
        return runner

    def warm_up(self, side: str, runner: Runner) -> None:
        try:
            for _ in range(WARMING_STEPS):
                runner.step()
        except RuntimeError as error:
            raise RuntimeError(f"{side}: {error}") from error
        runner.net.zero_grad()
        self.vacate()

    def _references(self, seed: int) -> tuple[Results, Results]:
        """Eager PyTorch's, in float32 and in bfloat16."""
        with _without_search():
            exact = Runner(self.net, self.batch, lambda *given: _forward(*given, autocast=False)).results()
        eager = Runner(self.net, self.batch, _forward).results()
        self.vacate()
        return exact, eager

    def trial(self, runner: Runner, seed: int) -> tuple[Results, Results, Results]:
        for tensor, values in zip(self.batch, self.drawn(seed), strict=True):
            tensor.copy_(values)
        return *self.references(seed), runner.results()

    def seconds(self, runner: Runner, count: int) -> float:
        """Of one step."""
        self.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            runner.step()
        self.synchronize()
        return (time.perf_counter() - start) / count

    def timed(self, runners: list[Runner]) -> tuple[list[float], float]:
        """The milliseconds of each, and the spread. They take turns, so that a drifting clock or heat meets both."""
        counts = [max(LEAST_STEPS, round(ROUND_SECONDS / self.seconds(runner, LEAST_STEPS))) for runner in runners]
        rounds = []
        while True:
            rounds.append(list(map(self.seconds, runners, counts)))
            quickest = [sorted(times)[:ROUNDS] for times in zip(*rounds, strict=True)]
            spread = max((times[-1] - times[0]) / statistics.median(times) for times in quickest)
            if len(rounds) >= (ROUNDS if spread <= STEADY_SPREAD else MOST_ROUNDS):
                return [1e3 * statistics.median(times) for times in quickest], spread

    def checked_and_timed(self, runners: dict[str, Runner]) -> Timing:
        self.references(0)  # before the graphs hold their memory
        failures = []
        for side, runner in runners.items():
            if self.device == "cuda":
                runner.step = captured(runner.step)
            verdict = compare((self.trial(runner, seed) for seed in itertools.count()), torch.bfloat16)
            failures += [f"{side}: {failure}" for failure in verdict.failures]
        times, spread = self.timed(list(runners.values()))
        device = torch.cuda.get_device_name() if self.device == "cuda" else "the CPU"
        fallbacks = sorted({each.operator for each in minidl_torch.fallbacks()})
        return Timing(device, *times, spread, verdict.eager_error, fallbacks, failures)

    def run(self) -> Timing:
        self.search()
        runners = {side: self.compiled(side) for side in BACKENDS}
        self.warm_up("backend", runners["backend"])  # out of turn: its first call compiles kernels, and times none
        # Compiled with the forward pass, the backward one keeps no activations waiting on the card.
        settings = dict.fromkeys({"force_non_lazy_backward_lowering"}.intersection(dir(torch._functorch.config)), True)
        with (
            torch._functorch.config.patch(settings),
            torch._inductor.config.patch(freezing=not self.is_training),
            taking_turns(self.turn, self.vacate),  # Inductor and cuDNN choose their kernels by timing them
        ):
            self.warm_up("inductor", runners["inductor"])
        with self.turn, torch.compiler.set_stance("fail_on_recompile"):
            try:
                return self.checked_and_timed(runners)
            finally:
                for runner in runners.values():
                    runner.step = runner.plain_step
                    runner.net.zero_grad()
                self.vacate()
