"""Pointwise, Iota and RandomBits."""

import math

import numpy as np

from minidl.core import dtypes
from minidl.core.backend import Backend
from minidl.core.dtypes import DType, bfloat16, bool_, float16, float32, float64, int8, int32, int64, uint8
from minidl.core.primitives import POINTWISE_OPS, Iota, Pointwise, RandomBits
from minidl.testing.checks import ProgramBuilder, check_primitive, read
from minidl.testing.operands import LAYOUTS, random_array
from minidl.testing.references import reference
from minidl.testing.suite.cases import each
from minidl.testing.tolerances import assert_matches

SPECIAL_FLOATS = (0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, -3, 7, 1e-3, 30, -30, 100, -100, math.inf, -math.inf)


def _ops(dtype: DType) -> list[str]:
    return [op for op, signature in POINTWISE_OPS.items() if dtype.kind in signature.kinds]


def _every_pair(dtype: DType) -> dict[str, np.ndarray]:
    """Operands that set each notable value of `dtype` against each other one."""
    values = random_array((12,), dtype)
    if dtype.is_floating_point:
        values = np.concatenate([values, np.array([*SPECIAL_FLOATS, math.nan]).astype(dtype.numpy)])
    elif dtype is not bool_:
        limits = np.iinfo(dtype.numpy)
        values = np.concatenate(
            [values, np.array([0, 1, -1, 2, -2, 7, limits.max, limits.min + 1]).astype(dtype.numpy)]
        )
    left, right = np.repeat(values, len(values)), np.tile(values, len(values))
    shift = (np.arange(left.size) % (8 * dtype.itemsize)).astype(dtype.numpy)
    return {"left": left, "right": right, "shift": shift, "mask": random_array(left.shape, bool_)}


def _operand_names(op: str) -> tuple[str, ...]:
    if op == "where":
        return "mask", "left", "right"
    return ("left", "shift" if op.startswith("shift") else "right")[: POINTWISE_OPS[op].arity]


@each("op, dtype", [(op, dtype) for dtype in (float32, int32) for op in _ops(dtype)])
def test_pointwise_op_is_right_on_ordinary_and_special_values(backend: Backend, op: str, dtype: DType) -> None:
    operands = _every_pair(dtype)
    check_primitive(backend, Pointwise(op, dtype), *[operands[name] for name in _operand_names(op)])


@each("dtype", dtypes.ALL)
def test_every_pointwise_op_is_right_in_one_program(backend: Backend, dtype: DType) -> None:
    operands, ops = _every_pair(dtype), _ops(dtype)
    builder = ProgramBuilder(*operands.values())
    inputs = dict(zip(operands, builder.inputs, strict=True))
    program = builder.build(
        *[builder(Pointwise(op, dtype), *map(inputs.__getitem__, _operand_names(op))) for op in ops]
    )
    outputs = backend.compile(program)(*map(backend.from_host, operands.values()))
    for op, output in zip(ops, outputs, strict=True):
        (expected,) = reference(Pointwise(op, dtype), *map(operands.__getitem__, _operand_names(op)))
        assert_matches(read(backend, output), expected, op)


@each("source, target", [(float32, dtype) for dtype in dtypes.ALL] + [(dtype, float32) for dtype in dtypes.ALL[2:]])
def test_cast_converts_to_and_from_float32(backend: Backend, source: DType, target: DType) -> None:
    values = np.array([0, 0.4, 0.5, 0.99, 1, 1.5, 2.7, 100.9, -0.9, -2.7 if target is not uint8 else 3])
    check_primitive(
        backend,
        Pointwise("cast", target),
        values.astype(int64.numpy if source is uint8 else float).astype(source.numpy),
    )


@each("source, target", [(float64, bfloat16), (bfloat16, float16), (int64, int8), (int64, bool_), (float16, int64)])
def test_cast_converts_between_other_types(backend: Backend, source: DType, target: DType) -> None:
    check_primitive(backend, Pointwise("cast", target), (random_array((70,), float64) * 300).astype(source.numpy))


@each("dtype", (float16, bfloat16))
def test_rounding_to_16_bits_goes_half_to_even(backend: Backend, dtype: DType) -> None:
    values = np.concatenate([np.arange(256, 272), np.arange(2048, 2064), [7e4, -7e4, 1e-7, math.nan]])
    check_primitive(backend, Pointwise("cast", dtype), values.astype(np.float32))


@each("layout", LAYOUTS)
def test_pointwise_reads_any_layout(backend: Backend, layout: str) -> None:
    left, right = (random_array((3, 16, 9, 11), float32, seed) for seed in range(2))
    check_primitive(backend, Pointwise("sub", float32), left, right, layout=(layout, "channels_last"))


@each("shape", [(), (1, 8, 1, 1), (5, 8, 1, 1), (13,), (5, 1, 12, 13)])
def test_pointwise_operands_broadcast(backend: Backend, shape: tuple[int, ...]) -> None:
    left, right = random_array((5, 8, 12, 13), bfloat16), random_array(shape, float32, 1)
    check_primitive(backend, Pointwise("mul", float32), left, right, layout="channels_last")


@each("left, right", [((70, 1), (1, 90)), ((), ()), ((0, 3), (3,)), ((2,) * 10, (2, 1) * 4), ((70_001,), (70_001,))])
def test_pointwise_takes_any_shape(backend: Backend, left: tuple[int, ...], right: tuple[int, ...]) -> None:
    check_primitive(backend, Pointwise("add", float32), random_array(left, float32), random_array(right, float32, 1))


@each(
    "op, dtype, number",
    [
        ("mul", float64, 0.1),
        ("mul", float16, 1e5),
        ("sub", bfloat16, 1.001),
        ("maximum", float32, -math.inf),
        ("add", int64, 2**62 + 1),
        ("lt", float32, 1),
        ("xor", bool_, True),
    ],
)
def test_numbers_have_the_precision_of_the_arithmetic(backend: Backend, op: str, dtype: DType, number: float) -> None:
    check_primitive(backend, Pointwise(op, dtype), number, random_array((33,), dtype))


def test_pointwise_on_numbers_alone_gives_a_scalar(backend: Backend) -> None:
    check_primitive(backend, Pointwise("cast", float32), 2.5)
    check_primitive(backend, Pointwise("cast", int64), -(2**63))


@each("chosen, other", [(None, 0.0), (0.0, None), (None, -1.5), (None, None)])
def test_where_lets_no_nan_through_from_the_other_side(
    backend: Backend, chosen: float | None, other: float | None
) -> None:
    mask, values = random_array((50, 100), bool_), random_array((50, 100), float32)
    sides = [np.where(mask, values, np.nan), np.where(mask, np.inf, values)]
    operands = [side if number is None else number for side, number in zip(sides, (chosen, other), strict=True)]
    check_primitive(backend, Pointwise("where", float32), mask, *operands)


@each("size", (0, 1, 1000))
def test_iota_counts_from_zero(backend: Backend, size: int) -> None:
    check_primitive(backend, Iota(size))


@each("shape, seed, counter", [((), 0, 0), ((0,), 1, 0), ((7, 33), -5, 2**40), ((600,), 2**63 - 1, 2**32 - 300)])
def test_random_bits_are_splitmix64(backend: Backend, shape: tuple[int, ...], seed: int, counter: int) -> None:
    check_primitive(backend, RandomBits(shape), np.array([seed, counter], np.int64))
