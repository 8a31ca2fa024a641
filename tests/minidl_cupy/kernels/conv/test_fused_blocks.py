"""Convolutions with generated epilogues, compiled against eager, at sizes that fill the card.

The emulator runs a kernel's source. Only a card runs what the compiler made of it, with every block at once.
"""

import random
from typing import NamedTuple

import numpy as np
import pytest

import minidl
import minidl.nn.functional as F
from minidl.core.dtypes import DType, bfloat16, float16, float32
from minidl.core.registry import use_backend
from minidl.testing.tolerances import TF32_EPSILON, epsilon, sum_error
from minidl_cupy.compiler.lowering import products
from minidl_cupy.executor import engine
from minidl_cupy.executor.backend import CupyBackend
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from minidl_cupy.kernels.conv.hopper.fprop_dgrad import TILES, Tile
from minidl_cupy.kernels.kit.epilogue import store_epilogue
from tests.emulator import HOPPER, EmulatedDevice
from tests.minidl_cupy.kernels.conv.fused import choosing_fused_plans, fused_plans, on_host, replayed

ELEMENTS = 1 << 23  # in a result: several tiles for each persistent block

# For each kind of kernel, layers that it serves: (input channels, output channels, filter size, stride, groups).
LAYERS = {
    "wgmma": ((128, 128, 3, 1, 1), (256, 256, 1, 1, 1), (192, 384, 3, 2, 1), (64, 64, 5, 1, 1)),
    "narrow": ((32, 32, 3, 1, 1), (128, 128, 3, 1, 32), (48, 48, 3, 2, 2)),
    "stem": ((3, 64, 7, 2, 1), (3, 32, 3, 1, 1)),
    "depthwise:sliding": ((96, 96, 3, 1, 96), (144, 144, 5, 2, 144)),
    "depthwise:toeplitz": ((96, 96, 7, 1, 96),),
    "depthwise:direct": ((40, 80, 3, 1, 40),),
    "window": ((3, 64, 7, 2, 1), (24, 96, 3, 2, 1)),
    "mma": ((72, 72, 3, 1, 1), (60, 60, 3, 2, 3)),
    "fma": ((24, 24, 3, 1, 1),),
    "padded": ((19, 64, 3, 1, 1),),
    "thin": ((24, 144, 1, 1, 1), (96, 16, 1, 1, 1)),
    "rolling": ((32, 32, 3, 1, 1), (128, 128, 3, 1, 32), (72, 72, 3, 1, 3), (96, 96, 3, 1, 96)),
    "depthwise:banded": ((96, 96, 7, 1, 96), (36, 36, 5, 1, 36)),
}
# What follows the convolution, and whether a ReLU ends it.
TAILS = {
    "residual": (lambda y, other: y + other, True),
    "gate": (lambda y, other: y * other.sigmoid(), False),
    "norm": (lambda y, other: F.batch_norm(y, None, None, training=True) + other, True),
    "silu": (lambda y, other: F.silu(y) - other / 8, False),
    "scaled silu": (lambda y, other: F.silu(y) * other.mean((0, 2, 3), keepdim=True).exp(), False),
    "group norm": (lambda y, other: F.silu(F.group_norm(y + other, 8)), False),
    "excite": (lambda y, other: y * y.mean((2, 3), keepdim=True).sigmoid() + other, True),
}
ONLY_16_BIT = ("depthwise:toeplitz", "depthwise:banded", "thin", "rolling", "window")


class Block(NamedTuple):
    kind: str
    layer: tuple[int, ...]
    side: int
    dtype: DType
    tail: str
    has_bias: bool
    trains: bool

    def __str__(self):
        flags = "-bias" * self.has_bias + "-train" * self.trains
        return f"{self.kind}-{'x'.join(map(str, self.layer))}-{self.side}-{self.dtype.name}-{self.tail}{flags}"

    def shapes(self, elements):
        """Of the input, the weight, the bias and the output."""
        inputs, outputs, size, stride, groups = self.layer
        batch, side = max(2, elements // (outputs * self.side**2)), self.side
        weight = (outputs, inputs // groups, size, size)
        return (batch, inputs, side * stride, side * stride), weight, (outputs,), (batch, outputs, side, side)

    def before_relu(self, x, weight, bias, other):
        *_, size, stride, groups = self.layer
        y = F.conv2d(x, weight, bias if self.has_bias else None, stride, size // 2, groups=groups)
        return TAILS[self.tail][0](y, other)


def draw_blocks():
    """Each kind meets every tail, every dtype that it has, and both values of each flag."""
    generator = random.Random(0)

    def dealt(choices, count):
        hand = [choices[index % len(choices)] for index in range(count)]
        generator.shuffle(hand)
        return hand

    for kind, layers in LAYERS.items():
        narrow_types = (bfloat16, float16) * (kind != "fma")
        dtypes = narrow_types + (float32,) * (kind not in ONLY_16_BIT)
        # The window family takes no epilogue that loads a second tensor.
        tails = ["norm", "scaled silu"] if kind == "window" else ["residual", "gate", "norm", "silu"]
        columns = (layers, (14, 28, 32, 56), (*dtypes, dtypes[0]), tails, (True, True, False), (False, True))
        count = {"wgmma": 12, "narrow": 6, "rolling": 8}.get(kind, 4)
        yield from (Block(kind, *row) for row in zip(*(dealt(column, count) for column in columns), strict=True))


BLOCKS = list(draw_blocks())
BY_SAMPLE = [
    Block("wgmma", (128, 128, 3, 1, 1), 32, bfloat16, "group norm", True, True),
    Block("wgmma", (192, 384, 3, 2, 1), 14, float32, "group norm", False, False),
    Block("wgmma", (256, 256, 1, 1, 1), 28, float16, "excite", True, True),
    Block("depthwise:sliding", (96, 96, 3, 1, 96), 28, bfloat16, "excite", True, True),
    Block("depthwise:sliding", (144, 144, 5, 2, 144), 14, float16, "group norm", True, False),
]


@pytest.fixture
def card():
    with use_backend("cupy") as backend:
        yield backend


def precision_of(kind):
    return "highest" if kind == "fma" else "high"


@pytest.fixture
def block(request):
    before = minidl.get_float32_conv_precision()
    minidl.set_float32_conv_precision(precision_of(request.param.kind))
    yield request.param
    minidl.set_float32_conv_precision(before)


def assert_close(result, expected, unit, label):
    """The two sides differ in the order of their sums, and so at worst in each later rounding.

    One rounding errs by under 0.3 `unit` in the mean square, so twenty on each side stay under 2. The second bound is
    for a few wrong cells.
    """
    result, expected = on_host(result), on_host(expected)
    error = np.abs(result - expected)
    overall, worst = np.linalg.norm(error) / np.linalg.norm(expected), error.max() / np.abs(expected).max()
    assert overall <= 2 * unit and worst <= 4 * unit, f"{label} is off by {overall:.3g}, and at worst by {worst:.3g}"


def check_block(block, elements, replays=20):
    minidl.manual_seed(0)
    x, weight, bias, other = (minidl.randn(shape) for shape in block.shapes(elements))
    weight = weight / weight[0].numel() ** 0.5
    operands = [tensor.to(block.dtype).requires_grad_(block.trains) for tensor in (x, weight, bias, other)]
    # A norm cancels the bias, whose gradient is then all rounding error.
    wanted = ["x", "weight", "other"] + ["bias"] * (block.has_bias and block.tail != "norm")
    # No gradient arrives near a ReLU's kink, where one rounding would decide between all and nothing.
    with minidl.no_grad():
        slope = minidl.randn(other.shape) * (block.before_relu(*operands).float().abs() > 0.25) / 16

    def run(*operands):
        y = block.before_relu(*operands)
        y = y.relu() if TAILS[block.tail][1] else y
        named = dict(zip(("x", "weight", "bias", "other"), operands, strict=True))
        gradients = minidl.autograd.grad((y * slope).sum(), [named[name] for name in wanted]) if block.trains else ()
        return y, *gradients

    expected = run(*operands)
    with choosing_fused_plans(lambda plans: [plan for plan in plans if plan.algorithm.startswith(block.kind)] or plans):
        results = replayed(run, *operands, times=replays)
    # In full float32 the error is that of the longest sum, over all pixels, whose roundings add like a random walk.
    pixels = other.numel() // other.shape[1]
    float_unit = TF32_EPSILON if precision_of(block.kind) == "high" else sum_error(float32, pixels)
    unit = float_unit if block.dtype is float32 else epsilon(block.dtype)
    for name, result, value in zip(("y", *(f"{name}.grad" for name in wanted)), results, expected, strict=False):
        assert_close(result, value, unit, name)


@pytest.mark.gpu
@pytest.mark.parametrize("block", BLOCKS, ids=str, indirect=True)
def test_a_compiled_block_gives_the_eager_values_and_the_same_bits_twenty_times(card, block):
    check_block(block, ELEMENTS)


@pytest.mark.parametrize("block", BLOCKS, ids=str, indirect=True)
def test_each_drawn_block_is_served_by_its_kind_of_kernel(block):
    plans = fused_plans(block.before_relu, block.shapes(ELEMENTS), block.dtype)
    assert any(plan.algorithm.startswith(block.kind) for plan in plans)


def sum_by_sample_wherever_a_kernel_can(monkeypatch):
    def has_a_plan(gpu, group, _):
        problem = products.conv_problem(group.anchor)
        granted.append(bool(candidate_plans(problem, gpu, store_epilogue(problem)._replace(samples=group.shape[0]))))
        return granted[-1]

    granted = []
    monkeypatch.setattr(engine, "sums_by_sample", has_a_plan)
    return granted


@pytest.mark.gpu
@pytest.mark.parametrize("block", BY_SAMPLE, ids=str, indirect=True)
def test_sums_by_sample_in_an_epilogue_give_the_eager_values(card, device, monkeypatch, block):
    granted = sum_by_sample_wherever_a_kernel_can(monkeypatch)
    check_block(block, ELEMENTS)
    assert any(granted) or (block.kind == "wgmma" and not device.properties.has.wgmma)


@pytest.mark.parametrize("block", [BY_SAMPLE[0], BY_SAMPLE[3]], ids=str, indirect=True)
def test_sums_by_sample_on_the_emulator(monkeypatch, block):
    granted = sum_by_sample_wherever_a_kernel_can(monkeypatch)
    with use_backend(CupyBackend(EmulatedDevice(HOPPER))):
        check_block(block._replace(side=5), elements=1, replays=1)
    assert any(granted)


def check_tile(tile, dtype, transposed, batch):
    """Whole numbers make the sums exact in any order. Each tile has a width of its own, so no program is reused."""
    is_small = tile.splits > 1 or tile.n == 32  # these serve only problems that leave the card idle
    inputs, outputs, batch, height = (512, 128, 1, 3) if is_small else (192, 256, batch, 20)
    size = (height, 14 + TILES.index(tile))
    weight_shape = (inputs, outputs, 3, 3) if transposed else (outputs, inputs, 3, 3)
    shapes = (batch, inputs, *size), weight_shape, (outputs,), (batch, outputs, *size)
    minidl.manual_seed(0)
    operands, chosen = [minidl.randint(-2, 3, shape).to(dtype) for shape in shapes], []

    def run(x, weight, bias, other):
        return ((F.conv_transpose2d if transposed else F.conv2d)(x, weight, bias, padding=1) + other,)

    def choose(plans):
        chosen.extend(plan for plan in plans if plan.algorithm.partition("-halo")[0] == f"wgmma:{tile.name}")
        return chosen

    (expected,) = run(*operands)
    with choosing_fused_plans(choose):
        (result,) = replayed(run, *operands, times=3)
    assert chosen and minidl.equal(result, expected)


TILE_CASES = [
    *((tile, bfloat16, False) for tile in TILES),
    *((tile, bfloat16, True) for tile in TILES if tile.splits == 1),
    *(
        (tile, dtype, False)
        for tile in (Tile(64, 256), Tile(128, 128), Tile(128, 128, cooperative=True))
        for dtype in (float16, float32)
    ),
    (Tile(128, 128), float32, True),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "dtype", "transposed"), TILE_CASES, ids=lambda value: getattr(value, "name", None))
def test_every_wgmma_tile_is_exact_with_a_fused_bias(card, device, tile, dtype, transposed):
    if not device.properties.has.wgmma:
        pytest.skip("these kernels need wgmma")
    check_tile(tile, dtype, transposed, batch=128)
