"""Runs the PyTorch backend on CPU tensors as it would run on an H200, but compiles no kernel and launches none.

Results are zeros that the system has not yet given any memory. Only operators that stay in PyTorch do real work.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from minidl_cupy.compiler.lowering.program import Lowered, lower
from minidl_cupy.compiler.lowering.tasks import Task
from minidl_cupy.device.interface import Device, DeviceProperties, Launcher, Prepare
from minidl_cupy.executor.engine import Engine
from minidl_cupy.tuning.plan import Plan
from minidl_torch.aten.table import aten, overloads
from minidl_torch.execution.card import Card

H200 = DeviceProperties("H200", 90, 132, 227 << 10)

# Where CUDA's autocast differs from the CPU's, among the operators of vision models.
_WIDENED_ON_CUDA = """
    layer_norm group_norm rms_norm softmax.int log_softmax.int sum sum.dim_IntList cumsum linalg_vector_norm
    pow.Tensor_Scalar pow.Tensor_Tensor exp log log1p rsqrt reciprocal softplus
"""
_WIDENED_ON_THE_CPU = """
    avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d replication_pad3d
"""


def _in_dtype(dtype: torch.dtype, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
        )
        return operator(*args, **kwargs)


def _fused_attention(
    query: Any, key: Any, value: Any, mask: Any = None, p: float = 0.0, causal: bool = False, **options: Any
) -> torch.Tensor:
    """The CPU's own fused kernel takes no dropout, and no mask that has a gradient."""
    if query.ndim != 4 or options.get("enable_gqa"):
        return aten.scaled_dot_product_attention(query, key, value, mask, p, causal, **options)
    if mask is not None:
        mask = torch.where(mask, 0, -math.inf).to(query.dtype) if mask.dtype is torch.bool else mask
        mask = mask.expand(*query.shape[:3], key.shape[2])
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, p, causal, **options)[0]


@contextmanager
def _cudas_autocast() -> Iterator[None]:
    """A PyTorch without CUDA cannot differentiate even fake CUDA tensors, so the CPU's autocast gets CUDA's rules."""
    kernels = {operator: partial(_in_dtype, torch.float32, operator) for operator in overloads(_WIDENED_ON_CUDA)}
    kernels |= dict.fromkeys(overloads(_WIDENED_ON_THE_CPU), torch.library.fallthrough_kernel)
    kernels[aten.scaled_dot_product_attention.default] = partial(_in_dtype, torch.bfloat16, _fused_attention)
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # of overriding
            for operator, kernel in kernels.items():
                library.impl(operator, kernel, "AutocastCPU")
        yield


class _NoDevice(Device):
    properties = H200

    def preparing(self) -> AbstractContextManager[Prepare]:
        return nullcontext(lambda kernels: None)

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError("a dry run has no card")

    allocate = upload = download = synchronize = compiler = load = encode = start = _refuse


class DryCard(Card):
    """It notes the tasks that it is given, with what was known of them when they were lowered."""

    def __init__(self) -> None:
        super().__init__(Engine(_NoDevice()), torch.device("cpu"))
        self.engine.launcher = self.launcher
        self.launched: list[Task] = []
        self.programs: list[Lowered] = []
        self.plans: dict[int, Plan] = {}  # by the id of a product's unit

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        storage = torch.from_numpy(np.zeros((last + 1) * dtype.itemsize, np.uint8)).untyped_storage()
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)

    def launcher(self, task: Task) -> Launcher:
        return lambda addresses: self.launched.append(task)

    def lower(self, program: Any, layouts: Any, gpu: DeviceProperties, planner: Any, *others: Any) -> Lowered:
        plans: list[Plan] = []

        def noting(*problem: Any) -> Plan:
            plans.append(planner(*problem))
            return plans[-1]

        self.programs.append(lowered := lower(program, layouts, gpu, noting, *others))
        tasks = iter(lowered.tasks)
        for plan in (plan for plan in plans if plan.launches):
            self.plans[id(next(task for task in tasks if task.note == plan.algorithm).units[0])] = plan
        return lowered


@contextmanager
def dry_run() -> Iterator[DryCard]:
    """For functions that are compiled and called inside the block. It forgets all that `torch.compile` has made."""
    card = DryCard()
    with ExitStack() as stack:
        stack.enter_context(_cudas_autocast())
        stack.enter_context(patch("minidl_torch.execution.card_of", lambda device: card))
        stack.enter_context(patch("minidl_torch.aten.attention.has_kernels", lambda device: True))
        stack.enter_context(patch("minidl_cupy.executor.engine.lower", card.lower))
        torch.compiler.reset()
        stack.callback(torch.compiler.reset)
        yield card
