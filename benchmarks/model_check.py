"""Compares a model under `torch.compile(backend="minidl")` with eager PyTorch, each against float64."""

import copy
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import minidl_torch
from benchmarks.model_zoo import Model
from benchmarks.vision import timm, torchvision

MODES = ("train", "frozen", "inference")  # "frozen" is `eval()` with gradients

# How much further from float64 than eager PyTorch a tensor may be. Equally good roundings differ by chance.
LEEWAY = 3
# Eager's error may be next to none, since on the CPU it sums float32 in float64. A pairwise sum of up to 2^16 terms, as
# the longest here are, rounds each of them 16 times.
SUM_ERROR = 16 * torch.finfo(torch.float32).eps
# A ReLU or a maximum that is within rounding of a tie falls either way, and so moves all the gradients before it by far
# more than rounding does. That meets either side in some batches, whereas a fault shows in all. So a tensor that is out
# of bounds is tried on further batches.
MOST_BATCHES = 6
# In square roots of the dtype's epsilon, which is how such ties add up. Past it, something is random.
MOST_EAGER_ERROR = 100

# With half of its ReLUs off, a deep random network turns bfloat16's rounding into errors as large as its gradients, and
# any result would pass. This bias on the batch norms leaves about 7% off.
NORM_BIAS = 1.5

# No classifier may leave these to PyTorch. Fused attention is not among them.
_FORBIDDEN = re.compile(
    r"conv|mm\.|matmul|linear|norm|pool|mean|softmax|relu|elu|silu|mish|sigmoid|tanh|hardswish|threshold|softplus|glu"
)
_RANDOM_LAYERS = (torch.nn.modules.dropout._DropoutNd, torchvision.ops.StochasticDepth, timm.layers.DropPath)

Results = dict[str, torch.Tensor]


class Verdict(NamedTuple):
    tensors: int
    batches: int
    eager_error: float  # relative to float64, for the median tensor
    worst: float  # the largest error, as a share of its bound
    fallbacks: list[str]
    failures: list[str]


def prepared(model: Model, mode: str) -> torch.nn.Module:
    """Dropout is off, since the two draw different masks."""
    net = model.build().train(mode == "train")
    for module in net.modules():
        if isinstance(module, _RANDOM_LAYERS):
            module.eval()
        elif isinstance(getattr(module, "drop_rate", None), float):  # some of timm's models call the function
            module.drop_rate = 0.0
    with torch.no_grad():
        for parameter in net.parameters():  # a scale that starts at 0 would hide all the gradients behind it
            if parameter.min() == parameter.max():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        for module in net.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.bias is not None:
                module.bias += NORM_BIAS
    return net


class _Side:
    """One copy of the model. With `autocast`, its weights are float32."""

    def __init__(self, net: torch.nn.Module, device: str, dtype: torch.dtype, channels_last: bool) -> None:
        self.device, self.autocast = device, dtype if dtype.itemsize == 2 else None
        self.dtype = torch.float32 if self.autocast else dtype
        self.net = copy.deepcopy(net).to(device, self.dtype)
        self.format = torch.channels_last if channels_last else torch.preserve_format
        self.net.to(memory_format=self.format)
        self.call: Callable[..., Any] = self.net

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        format = self.format if tensor.ndim == 4 else torch.preserve_format
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None, memory_format=format)

    def results(self, inputs: tuple[Any, ...], gradients: bool) -> Results:
        self.net.zero_grad()
        with torch.set_grad_enabled(gradients), torch.autocast(self.device, self.autocast, bool(self.autocast)):
            returned = self.call(*tree_map_only(torch.Tensor, self._placed, inputs))
        outputs = [leaf for leaf in tree_leaves(returned) if isinstance(leaf, torch.Tensor)]
        if gradients:
            generator = torch.Generator().manual_seed(0)
            slopes = [torch.randn(output.shape, generator=generator).bfloat16().to(output) for output in outputs]
            torch.autograd.backward(outputs, slopes)
        found = {f"output {at}": output for at, output in enumerate(outputs)}
        found |= {f"{name}.grad": value.grad for name, value in self.net.named_parameters() if value.grad is not None}
        return {name: tensor.detach() for name, tensor in (found | dict(self.net.named_buffers())).items()}


def _distances(found: Results, exact: Results) -> dict[str, float]:
    """Root mean squares. Equal infinities, as in an attention mask, are no distance apart."""
    gaps = [
        torch.where(found[name] == value, 0, found[name].double() - value.double()) for name, value in exact.items()
    ]
    norms = torch.stack([gap.norm() / max(gap.numel(), 1) ** 0.5 for gap in gaps])
    return dict(zip(exact, norms.tolist(), strict=True))


def _described(found: Results, dtype: torch.dtype) -> set[str]:
    """An output may be float32 or `dtype`: CUDA's autocast widens an interpolation, but not in any backend's trace."""
    described = set()
    for name, tensor in found.items():
        kind = dtype if name.startswith("output ") and tensor.dtype is torch.float32 else tensor.dtype
        described.add(f"{name} as {kind} {tuple(tensor.shape)}")
    return described


def compare(trials: Iterable[tuple[Results, Results, Results]], dtype: torch.dtype) -> Verdict:
    """Each trial has the exact, eager and compiled results of a batch. The next is asked for only if it is needed."""
    shares: dict[str, float] = {}
    eager_errors: dict[str, float] = {}
    batches, failures = 0, []
    for exact, eager, ours in itertools.islice(trials, MOST_BATCHES):
        batches += 1
        failures = [f"only one side has {each}" for each in sorted(_described(ours, dtype) ^ _described(eager, dtype))]
        if failures:
            break
        sizes = _distances({name: value.masked_fill(value.isfinite(), 0) for name, value in exact.items()}, exact)
        eager_gaps, our_gaps = _distances(eager, exact), _distances(ours, exact)
        for name, size in sizes.items():
            if not math.isfinite(eager_gaps[name]):
                failures.append(f"eager PyTorch's {name} is not finite, so it gives no bound")
            eager_errors[name] = max(eager_errors.get(name, 0.0), eager_gaps[name])
            rounding = max(torch.finfo(dtype).eps, SUM_ERROR) * size if exact[name].is_floating_point() else 0.0
            bound = LEEWAY * eager_errors[name] + rounding
            share = our_gaps[name] / bound if bound else math.inf if our_gaps[name] else 0.0
            shares[name] = min(shares.get(name, math.inf), math.inf if math.isnan(share) else share)
        if failures or max(shares.values()) <= 1:
            break
    failures += [f"{name} is at {share:.3g} times its bound" for name, share in shares.items() if share > 1]
    errors = sorted(error / sizes[name] for name, error in eager_errors.items() if error and sizes[name]) or [0.0]
    if (median := errors[len(errors) // 2]) > MOST_EAGER_ERROR * torch.finfo(dtype).eps ** 0.5:
        failures.append(f"eager PyTorch's own error is {median:.2g}, which is more than rounding explains")
    return Verdict(len(shares), batches, median, max(shares.values(), default=0.0), [], failures)


def check(model: Model, device: str, dtype: torch.dtype, mode: str, batch: int, channels_last: bool = False) -> Verdict:
    """Outputs, gradients and buffers must be within LEEWAY times eager's error, plus their own rounding."""
    torch.compiler.reset()
    torch.manual_seed(0)
    net = prepared(model, mode)
    channels_last = channels_last and model.task != "video"
    sides = [_Side(net, device, each, channels_last) for each in (torch.float64, dtype, dtype)]
    sides[-1].call = torch.compile(sides[-1].net, backend="minidl")

    def trial(inputs: tuple[Any, ...]) -> Any:
        for side in sides:
            side.net.load_state_dict(net.state_dict())
        return tuple(side.results(inputs, mode != "inference") for side in sides)

    verdict = compare((trial(model.inputs(batch)) for _ in itertools.count()), dtype)
    fallbacks = minidl_torch.fallbacks()
    if model.task == "classifier":
        verdict.failures.extend(f"must not fall back: {each}" for each in fallbacks if _FORBIDDEN.search(each.operator))
    return verdict._replace(fallbacks=sorted({f"{each.operator}: {each.reason}" for each in fallbacks}))
