"""The `matmul` family: passes that are a plain matrix product.

They are those of a 1x1 layer with no stride, padding or groups, and the input gradient where windows tile the image.
"""

from collections.abc import Iterator

from minidl.core.geometry import ConvGeometry
from minidl_cupy.device.headers import header
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields
from minidl_cupy.kernels.conv.fold import folded, has_patches
from minidl_cupy.kernels.matmul.block_mma import takes_wide_layers
from minidl_cupy.kernels.matmul.dispatch import matmul_plans
from minidl_cupy.kernels.matmul.problem import MatmulProblem, Matrix
from minidl_cupy.tuning.cost import CostModel
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import INPUT, OUTPUT, WEIGHT, Epilogue, Problem

_PATCHES = header("kernels/conv/patches.cuh")
_OFFERED = 3


def is_pointwise(geometry: ConvGeometry) -> bool:
    axes = geometry.window.axes
    return geometry.groups == 1 and all((a.kernel, a.stride, a.before, a.output) == (1, 1, 0, a.input) for a in axes)


def _pointwise(problem: Problem, epilogue: Epilogue) -> tuple[MatmulProblem, Epilogue]:
    inputs, outputs = problem.geometry.in_channels, problem.geometry.out_channels
    pixels = problem.size_of(INPUT) // inputs
    m, n, k, a, b = {
        "forward": (pixels, outputs, inputs, Matrix(INPUT, False, inputs), Matrix(WEIGHT, False, inputs)),
        "input_grad": (pixels, inputs, outputs, Matrix(OUTPUT, False, outputs), Matrix(WEIGHT, True, inputs)),
        "weight_grad": (outputs, inputs, pixels, Matrix(OUTPUT, True, outputs), Matrix(INPUT, True, inputs)),
    }[problem.conv_pass]
    product = MatmulProblem(m, n, k, a, b, problem.dtype, problem.precision, result=problem.result)
    return product, product.plain_epilogue if product.result == WEIGHT else epilogue


def _patches_gradient(problem: Problem, epilogue: Epilogue) -> tuple[MatmulProblem, Epilogue] | None:
    """None if a vector of the product's columns could span two pixels."""
    problem, epilogue = folded(problem, epilogue)
    geometry, (down, across) = problem.geometry, problem.geometry.window.axes
    channels, outputs = geometry.in_channels, geometry.out_channels
    if channels % 8:
        return None
    columns = geometry.window.taps * channels
    a, b = Matrix(OUTPUT, False, outputs), Matrix(WEIGHT, True, columns)
    sizes = problem.size_of(OUTPUT) // outputs, columns, outputs
    params = Fields(inner=epilogue.params, channels=channels, filter_width=across.kernel, windows_across=across.output)
    params.update(width=across.input, lower_pixels=(down.kernel - 1) * across.input)
    functor = _PATCHES.PatchesEpilogue(problem.dtype, epilogue.type)
    product = MatmulProblem(*sizes, a, b, problem.dtype, problem.precision, result=INPUT)
    return product, epilogue._replace(type=functor, params=params)


def _as_product(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> tuple[MatmulProblem, Epilogue] | None:
    if is_pointwise(problem.geometry):
        # Hopper's product publishes statistics a warp at a time, at far more cost.
        return None if epilogue.gathers_statistics and gpu.has.wgmma else _pointwise(problem, epilogue)
    serves = problem.conv_pass == "input_grad" and has_patches(problem.geometry) and not epilogue.gathers_statistics
    return _patches_gradient(problem, epilogue) if serves else None


def plans(problem: Problem, gpu: DeviceProperties, epilogue: Epilogue) -> Iterator[Plan]:
    if problem.splits or not (found := _as_product(problem, gpu, epilogue)):
        return
    for plan in matmul_plans(found[0], gpu, found[1], _OFFERED):
        named = plan._replace(algorithm=f"matmul:{plan.algorithm}")
        if plan.family in ("wgmma", "fma8"):
            yield named._replace(cost=CostModel("pointwise", gpu)(matmul=plan.cost))
        elif plan.family == "mma" and takes_wide_layers(gpu):  # the general convolution's loop, with simpler loads
            yield named
