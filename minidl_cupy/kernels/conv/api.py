"""Convolution on plain arrays, channels last: `x` is [N, *spatial, C] and `w` is [K, *kernel, C / groups].

Arrays are CuPy's, or any on the card that speak DLPack. Work is queued on CuPy's current stream, and may be captured.
`stride` and `dilation` are an integer, or one for each axis. `padding` is "same", "valid", an integer, or for each
axis an integer or a (before, after) pair. `algorithm` is one of `conv_algorithms`, or the family before its colon.
"""

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

from minidl.core.switches import switches
from minidl_cupy.device.availability import require_card
from minidl_cupy.device.interface import Device
from minidl_cupy.kernels.conv.arguments import check_array, make_problem
from minidl_cupy.kernels.conv.autotune import best_plan
from minidl_cupy.kernels.conv.dispatch import candidate_plans, plan_conv
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from minidl_cupy.tuning.problem import BIAS, WORKSPACE, PartialOrder, Pass, Problem

Array = Any
PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]


@cache
def _arrays() -> ModuleType:
    require_card()
    from minidl_cupy.device import arrays

    return arrays


def _device() -> Device:
    _arrays()
    from minidl_cupy.device.cupy_device import current_device

    return current_device()


def _run(name: str, problem: Problem, operands: dict[str, Array], out: Array, algorithm: str | None) -> Array:
    """`operands` are the problem's two and then any bias, by the names that the caller knows."""
    arrays, device, result_shape = _arrays(), _device(), problem.shape_of(problem.result)
    buffers = (*problem.operands, BIAS)[: len(operands)]
    for buffer, (label, array) in zip(buffers, operands.items(), strict=True):
        check_array(
            name, label, array, result_shape[-1:] if buffer == BIAS else problem.shape_of(buffer), problem.dtype
        )
    target = None if out is None else arrays.as_cupy(name, "out", out, written=True)
    if target is not None:
        check_array(name, "out", target, result_shape, problem.dtype)
        if not target.flags.c_contiguous:
            raise ValueError(f"{name}: out must be C-contiguous, got strides {target.strides} for shape {target.shape}")
        for label, array in operands.items():
            if arrays.overlap(target, array):
                raise ValueError(f"{name}: out overlaps {label}; it must be memory of its own")
    epilogue = store_epilogue(problem, bias=True) if BIAS in buffers else None
    plan = (
        best_plan(problem, device, epilogue)
        if algorithm is None
        else plan_conv(problem, device.properties, epilogue, algorithm)
    )

    if target is None:
        out = target = arrays.cupy.empty(result_shape, problem.dtype.numpy)
    result = target if arrays.is_plain(target) else arrays.scratch_like(target)
    memory = {buffer.buffer: arrays.plain(array) for buffer, array in zip(buffers, operands.values(), strict=True)}
    memory[problem.result.buffer] = result
    if plan.workspace_bytes:
        memory[WORKSPACE.buffer] = arrays.workspace(plan.workspace_bytes)
    addresses = {buffer: array.data.ptr for buffer, array in memory.items()}
    for launch in plan.launches:
        device.launch(launch, addresses)
    if result is not target:
        arrays.copy_into(target, result)
    return out


def _operands(name: str, **given: Array) -> dict[str, Array]:
    return {label: _arrays().as_cupy(name, label, array) for label, array in given.items()}


def conv_forward(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The convolution of `x` with `w`, plus `bias` [K], as [N, *output size, K]."""
    name = "conv_forward"
    given = _operands(name, x=x, w=w, **({} if bias is None else {"bias": bias}))
    problem = make_problem(
        name, "forward", given["x"].shape, given["w"].shape, given["x"].dtype, stride, padding, dilation, groups
    )
    return _run(name, problem, given, out, algorithm)


def conv_input_grad(
    dy: Array,
    w: Array,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of an input of `input_shape`, given the output's. It is also the transposed convolution of `dy`."""
    name = "conv_input_grad"
    given = _operands(name, dy=dy, w=w)
    problem = make_problem(
        name, "input_grad", input_shape, given["w"].shape, given["dy"].dtype, stride, padding, dilation, groups
    )
    return _run(name, problem, given, out, algorithm)


def conv_weight_grad(
    x: Array,
    dy: Array,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    algorithm: str | None = None,
    splits: int | None = None,
    partial_order: PartialOrder = "channels_last",
) -> Array:
    """The gradient of a weight of `weight_shape`, given the output's.

    The sum over batch and space is cut in `splits` parts. `partial_order` orders the columns of those partial sums,
    as (taps, channel) or, with "spatial_last", as (channel, taps); the result is channels-last either way.
    """
    name = "conv_weight_grad"
    given = _operands(name, x=x, dy=dy)
    options = (stride, padding, dilation, groups, splits, partial_order)
    problem = make_problem(name, "weight_grad", given["x"].shape, weight_shape, given["x"].dtype, *options)
    return _run(name, problem, given, out, algorithm)


def conv_algorithms(
    conv_pass: Pass, input_shape: Sequence[int], weight_shape: Sequence[int], dtype: Any, **options: Any
) -> list[str]:
    """The algorithms that can serve a pass on this card, the fastest by estimate first.

    `conv_pass` is "forward", "input_grad" or "weight_grad". `options` are that function's: `stride` and so on.
    """
    problem = make_problem("conv_algorithms", conv_pass, input_shape, weight_shape, dtype, **options)
    return [plan.algorithm for plan in candidate_plans(problem, _device().properties)]


def explain_conv(
    conv_pass: Pass, input_shape: Sequence[int], weight_shape: Sequence[int], dtype: Any, **options: Any
) -> str:
    """Which kernel a pass gets, and why, beside the runners-up. It takes the arguments of `conv_algorithms`."""
    problem, device = make_problem("explain_conv", conv_pass, input_shape, weight_shape, dtype, **options), _device()
    chosen, plans = best_plan(problem, device), candidate_plans(problem, device.properties)
    reason = "it measured fastest" if switches.autotune else "it has the lowest estimate"
    lines = [
        f"{conv_pass} in {problem.dtype.name} on {device.properties.name}: "
        f"{problem.geometry.flops / 1e9:.3g} GFLOP, {problem.nbytes / 1e6:.3g} MB",
        f"{chosen.algorithm} is chosen of {len(plans)}, since {reason}",
        *(
            f"  {launch.kernel.operation}: {launch.grid} blocks of {launch.threads} threads"
            for launch in chosen.launches
        ),
        f"{'algorithm':40}{'estimate, us':>14}{'workspace, MiB':>16}",
        *(f"{plan.algorithm:40}{plan.estimate_us:14.1f}{plan.workspace_bytes / 2**20:16.1f}" for plan in plans[:10]),
    ]
    return "\n".join(lines)
