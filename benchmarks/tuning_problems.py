"""The problems that cost models are fitted to: listed layers, and drawn ones of every family.

Each is a line of text, so that timings can be stored with it:

    conv PASS DTYPE PRECISION INPUT_SHAPE WEIGHT_SHAPE STRIDE PADDING DILATION GROUPS
    matmul MAJORS DTYPE PRECISION MxNxK BATCH

MAJORS has a letter for each operand: k if its rows run along K, and t if it is transposed.
"""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from minidl.core import dtypes
from minidl.core.dtypes import DType
from minidl.core.geometry import ConvGeometry, conv_geometry
from minidl_cupy.benchmark.table import Layer, table_layers
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Pointer
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from minidl_cupy.kernels.matmul.dispatch import matmul_plans
from minidl_cupy.kernels.matmul.problem import MatmulProblem, Matrix
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import PASSES, Problem

# float16 takes the time of bfloat16.
PRECISIONS = ("bfloat16 high",) * 3 + ("float32 high",)
MOST_FLOPS, MOST_ELEMENTS = 1.2e11, 1.2e8  # larger problems teach nothing new
WIDE = (64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 2048)


class Planned(NamedTuple):
    plans: tuple[Plan, ...]  # the fastest by estimate first
    sizes: dict[Pointer, int]  # of its buffers
    dtype: DType


def _text(*shapes: tuple[int, ...]) -> str:
    return " ".join("x".join(map(str, shape)) for shape in shapes)


def planned(text: str, gpu: DeviceProperties) -> Planned:
    kind, variant, dtype_name, precision, *words = text.split()
    dtype, shapes = dtypes.from_name(dtype_name), [tuple(map(int, word.split("x"))) for word in words]
    if kind == "matmul":
        (m, n, k), (batch,) = shapes
        a, b = (
            Matrix(Pointer(name), major == "t", rows if major == "t" else k, (rows * k,) * (batch > 1))
            for name, major, rows in zip("ab", variant, (m, n), strict=True)
        )
        product = MatmulProblem(m, n, k, a, b, dtype, precision, (batch,) * (batch > 1))
        sizes = {a.pointer: batch * m * k, b.pointer: batch * n * k, product.result: product.size}
        return Planned(matmul_plans(product, gpu, product.plain_epilogue), sizes, dtype)
    problem = Problem(variant, conv_geometry(text, *shapes[:-1], *shapes[-1]), dtype, precision)
    return Planned(candidate_plans(problem, gpu), problem.sizes, dtype)


def layer_of(text: str) -> str:
    """What a layer's problems have in common, whatever their pass and dtype."""
    kind, _, _, _, sizes = text.split(maxsplit=4)
    return " ".join(sorted(sizes.replace("x", " ").split())) if kind == "matmul" else sizes


def conv_problem(geometry: ConvGeometry, conv_pass: str, precision: str = PRECISIONS[0]) -> str:
    stride, padding, dilation, groups = Layer("", "", geometry).options.values()
    shapes = _text(geometry.input_shape, geometry.weight_shape, stride, padding, dilation, (groups,))
    return f"conv {conv_pass} {precision} {shapes}"


def _linear_passes(rows: int, inputs: int, outputs: int) -> list[tuple[str, tuple[int, int, int]]]:
    return [("kk", (rows, outputs, inputs)), ("kt", (rows, inputs, outputs)), ("tt", (outputs, inputs, rows))]


def listed() -> list[str]:
    """The layers and the products of the benchmarks."""
    from benchmarks.matmul import LAYERS, SQUARES  # which imports PyTorch

    products = [("kt", (size,) * 3) for size in SQUARES]
    products += [item for layer in LAYERS.values() for item in _linear_passes(*layer)]
    texts = [f"matmul {majors} {PRECISIONS[0]} {_text(sizes, (1,))}" for majors, sizes in products]
    return texts + [conv_problem(layer.geometry, conv_pass) for conv_pass in PASSES for layer in table_layers()]


def _drawn_convolutions(generator: random.Random) -> Iterator[str]:
    pick = generator.choice
    while True:
        width, depth = pick((4, 8, 16, 24, 32, 64)), pick((32, 72, 96, 144, 240, 384, 576, 960))
        dense = (1, pick(WIDE), pick(WIDE), pick((1, 1, 3, 3, 3)))
        groups, in_channels, out_channels, kernel = pick(
            (
                *[dense] * 4,
                (1, pick((16, 24, 32, 48, 64)), pick((16, 32, 64, 96, 128)), pick((1, 3, 3, 5))),
                (1, *generator.sample((pick((16, 24, 32, 64)), pick((72, 96, 144, 192))), 2), 1),
                (pick((2, 4, 8, 16, 32)), width, width, 3),
                (depth, 1, 1, pick((3, 3, 5, 7, 13))),
                (1, pick((1, 3, 3, 4)), pick((16, 32, 64, 96)), pick((3, 3, 5, 7))),
                (1, pick(WIDE), pick((21, 85, 255)), pick((1, 3))),
            )
        )
        rank, batch = pick((1, 3, *[2] * 18)), pick((1, 4, 16, 32, 32, 64, 128, 256))
        side = round({1: 1500, 2: 32, 3: 16}[rank] * 2 ** generator.uniform(-2.2, 2 + (in_channels < 8)))
        stride, dilation = pick(((1, 1),) * 7 + ((2, 1), (2, 1), (1, 2 if kernel == 3 else 1)))
        shapes = (batch, groups * in_channels, *[side] * rank), (groups * out_channels, in_channels, *[kernel] * rank)
        geometry = conv_geometry("drawn", *shapes, stride, kernel // 2 * dilation, dilation, groups)
        elements = math.prod(geometry.input_shape) + math.prod(geometry.output_shape)
        if geometry.flops <= MOST_FLOPS and elements <= MOST_ELEMENTS:
            yield conv_problem(geometry, pick(PASSES), pick(PRECISIONS))


def _drawn_products(generator: random.Random) -> Iterator[str]:
    """The three passes of linear layers and of attention."""
    pick = generator.choice
    while True:
        rows, batch = 8 * round(2 ** generator.uniform(2, 13)), 1
        inputs, outputs = (pick((*WIDE, 1000, 1536, 3072, 4096)) for _ in range(2))
        if generator.random() < 0.25:
            batch, rows = pick((8, 48, 192, 768)), pick((49, 64, 128, 197, 256, 512, 1024))
            inputs, outputs = generator.sample((rows, pick((32, 64, 64, 128))), 2)
        majors, (m, n, k) = pick(_linear_passes(rows, inputs, outputs))
        precision = pick((*PRECISIONS, "float32 highest"))
        flops = 2 * batch * m * n * k * (10 if precision.endswith("highest") else 1)
        if flops <= 2 * MOST_FLOPS and batch * (m * n + (m + n) * k) <= MOST_ELEMENTS:
            yield f"matmul {majors} {precision} {_text((m, n, k), (batch,))}"


def problems(count: int, seed: int = 0) -> list[str]:
    """The kinds take turns, so that any first part of the list has them all."""
    generator = random.Random(seed)
    known, layers = listed(), _drawn_convolutions(generator)
    table = iter(generator.sample(known, len(known)))
    turns = itertools.chain.from_iterable(
        itertools.zip_longest(table, table, layers, _drawn_products(generator), layers)
    )
    return list(dict.fromkeys(itertools.islice(filter(None, turns), count)))
