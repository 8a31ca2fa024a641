"""The `matmul` family: a 1x1 convolution with no stride, padding or groups is a plain matrix product."""

from collections.abc import Iterator

from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.kernels.matmul.block_mma import takes_wide_layers
from minidl_cupy.kernels.matmul.dispatch import matmul_plans
from minidl_cupy.kernels.matmul.problem import MatmulProblem, Matrix
from minidl_cupy.tuning.cost import CostModel
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, Epilogue, Problem

_OFFERED = 3


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    geometry = problem.geometry
    is_pointwise = all((a.kernel, a.stride, a.before, a.output) == (1, 1, 0, a.input) for a in geometry.window.axes)
    if not is_pointwise or geometry.groups > 1 or problem.splits:
        return
    if epilogue.gathers_statistics and gpu.has.wgmma:  # whose product's warps publish them one by one, at far more cost
        return
    inputs, outputs = geometry.in_channels, geometry.out_channels
    pixels = problem.size_of(INPUT) // inputs
    m, n, k, a, b = {
        "forward": (pixels, outputs, inputs, Matrix(INPUT, False, inputs), Matrix(WEIGHT, False, inputs)),
        "input_grad": (pixels, inputs, outputs, Matrix(OUTPUT, False, outputs), Matrix(WEIGHT, True, inputs)),
        "weight_grad": (outputs, inputs, pixels, Matrix(OUTPUT, True, outputs), Matrix(INPUT, True, inputs)),
    }[problem.conv_pass]
    product = MatmulProblem(m, n, k, a, b, problem.dtype, problem.precision, result=problem.result)
    for plan in matmul_plans(product, gpu, product.plain_epilogue if product.result == WEIGHT else epilogue, _OFFERED):
        named = plan._replace(algorithm=f"matmul:{plan.algorithm}")
        if plan.family in ("wgmma", "fma8"):
            yield named._replace(cost=CostModel("pointwise", gpu)(matmul=plan.cost))
        elif plan.family == "mma" and takes_wide_layers(gpu):  # the general convolution's loop, with simpler loads
            yield named
