"""Estimates a model's step under the PyTorch backend on an H200, in bfloat16 autocast and channels-last, with no GPU.

    python -m benchmarks.estimate [MODEL ...] [--inference] [--batch N] [--kernels 15] [--describe]

Launches and bytes are counted from the lowered programs. Times are a model's: a product costs what its plan is
estimated to, and any other kernel a launch and its bytes. They leave out the optimizer, the L2 cache, kernels that run
side by side, and whatever stays in PyTorch. From Python, `print(estimate(module, inputs))` takes any module.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import minidl_torch
from benchmarks.dry_run import H200, DryCard, dry_run
from benchmarks.layouts import in_channels_last, make_channels_last
from minidl.core.primitives import Attention, AttentionGrad
from minidl.fusion import Group
from minidl.fusion.printing import title
from minidl_cupy.compiler.lowering.printing import describe
from minidl_cupy.compiler.lowering.tasks import FOLLOW_UP, Task
from minidl_cupy.tuning.cost import CostModel

ATTENTION_FLOPS_PER_US = 400e6  # half of the tensor cores' peak
# Products of the size of the scores in each launch. The gradient's two launches have seven between them.
ATTENTION_PRODUCTS = {Attention: 2, AttentionGrad: 3.5}
SETTLING_CALLS = 3  # what is done only once is over by then


class Kernel(NamedTuple):
    kind: str
    title: str
    nbytes: float
    us: float


def _totals(kernels: Sequence[Kernel]) -> str:
    gigabytes, ms = sum(kernel.nbytes for kernel in kernels) / 1e9, sum(kernel.us for kernel in kernels) / 1e3
    return f"{len(kernels):8} {gigabytes:8.3f} {ms:8.3f}"


def _table(heading: str, kernels: Iterable[Kernel], key: Callable[[Kernel], str], most: int | None = None) -> list[str]:
    groups = defaultdict(list)
    for kernel in kernels:
        groups[key(kernel)].append(kernel)
    ranked = sorted(groups.items(), key=lambda group: -sum(kernel.us for kernel in group[1]))
    return [f"launches       GB  est. ms  {heading}", *(f"{_totals(group)}  {name}" for name, group in ranked[:most])]


class Estimate(NamedTuple):
    kernels: list[Kernel]  # of one step, in order
    fallbacks: list[str]
    listing: str  # what each kernel computes

    def report(self, costliest: int = 15) -> str:
        lines = [*_table("kind", self.kernels, lambda kernel: kernel.kind), f"{_totals(self.kernels)}  all", ""]
        lines += _table("costliest kernels", self.kernels, lambda kernel: kernel.title, costliest) * bool(costliest)
        lines += [f"in PyTorch, and not counted: {fallback}" for fallback in self.fallbacks]
        return "\n".join(["Estimated for an H200; nothing was timed.", *lines])

    __str__ = report


def _kind(task: Task) -> str:
    unit = task.units[0]
    if len(task.units) > 1:
        return "rows on chip" if isinstance(unit, Group) and unit.link else "batched"
    if step := unit.anchor if isinstance(unit, Group) else unit:
        return step.primitive.name
    names = {node.primitive.name for node in unit.body.nodes}
    if indexed := sorted(names & {"Gather", "Scatter", "MaxPoolGrad"}):
        return indexed[0]
    return "reduction" if unit.reductions else "copy or cast" if names <= {"cast"} else "pointwise"


def _attention_us(task: Task) -> float:
    step = task.units[0]
    if not task.note or isinstance(step, Group) or type(step.primitive) not in ATTENTION_PRODUCTS:
        return 0.0
    query, key = (operand.shape for operand in step.operands[3 * isinstance(step.primitive, AttentionGrad) :][:2])
    return 2 * ATTENTION_PRODUCTS[type(step.primitive)] * math.prod(query) * key[2] / ATTENTION_FLOPS_PER_US


def _priced(card: DryCard) -> Iterator[Kernel]:
    arrays = {value: array for lowered in card.programs for value, array in lowered.arrays.items()}
    cost, paid = CostModel("matmul_pass", H200), 0

    def size(value: Any) -> float:
        if value not in arrays:
            return value.spec.nbytes
        return min(value.spec.nbytes, arrays[value].layout.extent[1]) / (8 if arrays[value].is_packed else 1)

    for task in card.launched:
        unit, is_second = task.units[0], task.note == FOLLOW_UP
        values = {value for unit in task.units for value in (*unit.reads, *unit.stores)}
        nbytes = 0 if is_second else sum(map(size, values))
        us = max(float(cost(launch=1, memory=cost.streaming(nbytes)).us), _attention_us(task))
        if paid:
            us, paid = 0.0, paid - 1
        elif not is_second and (plan := card.plans.get(id(unit))):
            us, paid = max(us, plan.estimate_us), len(plan.launches) - 1  # its estimate covers them all
        name = title(unit) if len(task.units) == 1 else f"{len(task.units)} groups, from {title(unit)}"
        yield Kernel(
            "second pass" if is_second else _kind(task), ", ".join(filter(None, [name, task.note])), nbytes, us
        )


def _mean_square(output: Any) -> torch.Tensor:
    return sum(leaf.float().square().mean() for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))


def estimate(
    module: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
    training: bool = True,
    loss: Callable[[Any], torch.Tensor] = _mean_square,
) -> Estimate:
    """Of the forward and backward pass, or of inference with freezing. The CPU module is left in channels-last."""
    make_channels_last(module.train(training))
    inputs = list(map(in_channels_last, inputs))

    def forward(*inputs: torch.Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return loss(module(*inputs)) if training else module(*inputs)

    with dry_run() as card, torch.set_grad_enabled(training):
        compiled = torch.compile(forward, backend="minidl", dynamic=False, options={"freezing": not training})
        for _ in range(SETTLING_CALLS):
            card.launched.clear()
            result = compiled(*inputs)
            if training:
                torch.autograd.grad(result, [x for x in module.parameters() if x.requires_grad], allow_unused=True)
        fallbacks = list(map(str, minidl_torch.fallbacks()))
    return Estimate(list(_priced(card)), fallbacks, "\n\n".join(map(describe, card.programs)))


def main(arguments: list[str] | None = None) -> None:
    from benchmarks import model_zoo  # timm takes seconds to import, which `estimate` does not need

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = f"any of timm's or torchvision's; by default {', '.join(model_zoo.RACED)}"
    parser.add_argument("models", nargs="*", metavar="MODEL", help=known)
    parser.add_argument("--inference", action="store_true", help="with freezing, in place of training")
    parser.add_argument("--batch", type=int, help="by default the model's own in training, and 64 in inference")
    parser.add_argument("--kernels", type=int, default=15, help="how many of the costliest to list")
    parser.add_argument("--describe", action="store_true", help="also print what each kernel computes")
    options = parser.parse_args(arguments)
    if options.batch is not None and options.batch < 1:
        parser.error(f"--batch must be 1 or more, got {options.batch}")
    try:
        models = {name: model_zoo.full_size(name) for name in options.models or model_zoo.RACED}
    except ValueError as error:
        parser.error(str(error))
    summary = []
    for name, model in models.items():
        batch = options.batch or (64 if options.inference else model.batch)
        inputs = [x.repeat_interleave(batch, 0) for x in model.inputs(1)]
        target = model.target(1 if options.inference else batch)
        found = estimate(model.build(), inputs, not options.inference, partial(model_zoo.loss, target=target))
        label = f"{name}, {'inference' if options.inference else 'training'} at batch {batch}"
        print(
            f"## {label}", *[found.listing] * options.describe, found.report(options.kernels), "", sep="\n", flush=True
        )
        summary.append(f"{_totals(found.kernels)}  {label}")
    if len(summary) > 1:
        print("launches       GB  est. ms  model", *summary, sep="\n")


if __name__ == "__main__":
    main()
