"""Draws small programs whose every value is exact, so that fused and unfused must agree to the bit."""

import numpy as np
from hypothesis import strategies as st

from minidl.core import dtypes
from minidl.core.geometry import Window, conv_geometry
from minidl.core.primitives import (
    Broadcast,
    Concat,
    Conv,
    Gather,
    Iota,
    MaxPool,
    MaxPoolGrad,
    Pad,
    Permute,
    Pointwise,
    Reduce,
    Reshape,
    Slice,
)
from minidl.core.program import Program, Value, Write, make_node
from minidl.core.spec import Spec

SHAPES = [(2, 8, 4, 4), (3, 4, 6, 6), (3, 8, 5, 2), (40, 8), (6, 5), (2, 3, 4)]
ROW_SHAPES = [(70, 24), (3, 5, 197), (11, 776), (2, 16, 3, 4), (3, 2056), (9, 9), (1, 40)]
FLOATS = [dtypes.float32, dtypes.bfloat16]
LARGEST = 16  # products and sums are clamped to this, which keeps all whole numbers exact in bfloat16


class Drawing:
    def __init__(self, draw, shape, convolves):
        self.draw, self.nodes, self.wanted = draw, [], []
        per_channel = (1, shape[1], *[1] * (len(shape) - 2))
        self.inputs = [Value(Spec(size, self.pick(FLOATS))) for size in (shape, shape, per_channel)]
        self.values = list(self.inputs)
        self.moves = [self.binary] * 5 + [self.select, self.cast, self.reduce, self.reduce, self.centre, self.permute]
        self.moves += [self.reshape, self.slice_and_pad, self.concat, self.gather, self.pool, self.pool]
        self.moves += [
            self.between_reshapes,
            self.late_mask,
            self.late_mask,
            self.normalize,
            self.normalize,
            self.nested_sums,
        ]
        self.moves += [self.convolve] * 3 * convolves

    def pick(self, choices):
        return self.draw(st.sampled_from(list(choices)))

    def add(self, primitive, *operands):
        self.nodes.append(make_node(primitive, *operands))
        return self.nodes[-1].results[0]

    def clamped(self, x):
        dtype = x.spec.dtype
        return self.add(Pointwise("minimum", dtype), self.add(Pointwise("maximum", dtype), x, -LARGEST), LARGEST)

    def partner(self, x):
        """A number, or a value that broadcasts to x."""
        shape = x.spec.shape

        def fits(other):
            pairs = zip(reversed(other), reversed(shape), strict=False)
            return len(other) <= len(shape) and all(size in (1, own) for size, own in pairs)

        return self.pick([*(value for value in reversed(self.values) if fits(value.spec.shape)), 2, -1.0])

    def axis(self, x):
        return self.pick(range(len(x.spec.shape)))

    def binary(self, x):
        op = self.pick(["add", "sub", "mul", "maximum"])
        return self.clamped(self.add(Pointwise(op, self.pick(FLOATS)), x, self.partner(x)))

    def select(self, x):
        dtype, bound = self.pick(FLOATS), self.pick([self.partner(x), 0, LARGEST, -LARGEST])
        sides = self.pick([(x, bound), (bound, x)])
        test = self.add(Pointwise(self.pick(["lt", "le"]), dtype), *sides)
        return self.add(Pointwise("where", dtype), test, self.pick([bound, self.partner(x)]), x)

    def cast(self, x):
        return self.add(Pointwise("cast", self.pick(FLOATS)), x)

    def reduce(self, x):
        others = tuple(axis for axis in range(len(x.spec.shape)) if axis != 1)
        axes = self.pick([others, (self.axis(x),), tuple(range(len(x.spec.shape)))])
        return self.clamped(self.add(Reduce(self.pick(["sum", "max"]), axes, dtypes.float32), x))

    def centre(self, x):
        reduced = self.reduce(x)
        self.values.append(reduced)
        return self.clamped(self.add(Pointwise("sub", x.spec.dtype), x, self.add(Broadcast(x.spec.shape), reduced)))

    def normalize(self, x):
        """Two rounds along the rows, as in a softmax, and then perhaps a sum over them, as for a norm's weight."""
        rank = len(x.spec.shape)
        axes = self.pick([(rank - 1,), (rank - 1,), (min(1, rank - 1),), tuple(range(rank))[-2:]])
        others, source = tuple(axis for axis in range(rank) if axis not in axes), x
        for _ in range(self.pick([1, 2])):
            self.values.append(self.clamped(self.add(Reduce(self.pick(["sum", "max"]), axes, dtypes.float32), x)))
            x = self.clamped(self.add(Pointwise("sub", self.pick(FLOATS)), self.binary(x), self.values[-1]))
        for summed in self.pick([(), (x,), (source, x)]) if others else ():
            self.wanted.append(self.add(Reduce("sum", others, dtypes.float32), summed))
        return x

    def nested_sums(self, x):
        """Sums over fewer and more axes of values that share their operands, in either order."""
        rank = len(x.spec.shape)
        pairs = [
            (x, tuple(range(rank))[-2:]),
            (self.binary(x), tuple(axis for axis in range(rank) if axis != 1 or rank < 4)),
        ]
        for summed, axes in self.draw(st.permutations(pairs)):
            self.wanted.append(self.add(Reduce("sum", axes, dtypes.float32), summed))
        return self.binary(x)

    def permute(self, x):
        return self.add(Permute(tuple(self.draw(st.permutations(range(len(x.spec.shape)))))), x)

    def reshape(self, x):
        shape = x.spec.shape
        return self.add(
            Reshape(
                self.pick([(x.spec.size,), shape[::-1], (*shape[:3], -(-x.spec.size // np.prod(shape[:3]).item()))])
            ),
            x,
        )

    def between_reshapes(self, x):
        flat = self.add(Reshape((x.spec.size // x.spec.shape[-1], x.spec.shape[-1])), x)
        self.values.append(flat)
        self.values.append(self.binary(flat))
        return self.add(Reshape(x.spec.shape), self.values[-1])

    def late_mask(self, x):
        """Compares a sum only once a slice has forced it into memory, as the backward pass does."""
        total = self.clamped(self.add(Pointwise("add", x.spec.dtype), x, self.partner(x)))
        later = self.add(Slice((0,) * len(x.spec.shape), (1,) * len(x.spec.shape), (1,) * len(x.spec.shape)), total)
        return self.add(Pointwise("where", x.spec.dtype), self.add(Pointwise("le", x.spec.dtype), total, 0), later, 1)

    def slice_and_pad(self, x):
        shape, axis = x.spec.shape, self.axis(x)
        start, step, sizes = [0] * len(shape), [1] * len(shape), list(shape)
        start[axis], step[axis], sizes[axis] = self.pick(
            [(shape[axis] - 1, -1, shape[axis]), (0, 2, -(-shape[axis] // 2))]
        )
        region = Slice(tuple(start), tuple(step), tuple(sizes))
        part = self.add(region, x)
        return self.add(Pad(region, shape, 1), part) if self.draw(st.booleans()) else part

    def concat(self, x):
        return self.add(Concat(self.axis(x)), x, self.add(Pointwise("neg", x.spec.dtype), x))

    def gather(self, x):
        shape, axis = x.spec.shape, self.axis(x)
        index = self.add(
            Pointwise("floor_div", dtypes.int64),
            self.add(
                Iota(shape[axis]),
            ),
            2,
        )
        lined_up = tuple(size if at == axis else 1 for at, size in enumerate(shape))
        return self.add(Gather(axis), x, self.add(Reshape(lined_up), index))

    def pool(self, x):
        if len(x.spec.shape) != 4:
            return self.binary(x)
        self.add(MaxPool(window := Window(x.spec.shape[2:], (3, 3), (2, 2), ((1, 1),) * 2, (1, 1))), x)
        pooled, taps = self.nodes[-1].results
        self.values.append(pooled)
        return self.clamped(self.add(MaxPoolGrad(window), pooled, taps))

    def convolve(self, x):
        if len(x.spec.shape) != 4:
            return self.binary(x)
        weight = Value(Spec((x.spec.shape[1], x.spec.shape[1], 1, 1), dtypes.bfloat16))
        self.inputs.append(weight)
        geometry = conv_geometry("test", x.spec.shape, weight.spec.shape)
        return self.clamped(self.add(Conv(geometry), self.add(Pointwise("cast", dtypes.bfloat16), x), weight))


@st.composite
def programs(draw, most_moves=8, convolves=True, rows=False):
    """With `rows`, it starts with a norm's work."""
    drawing = Drawing(draw, draw(st.sampled_from(ROW_SHAPES if rows else SHAPES)), convolves)
    if rows:
        drawing.values.append(drawing.normalize(drawing.values[0]))
        drawing.wanted.append(drawing.values[-1])
    for _ in range(draw(st.integers(0 if rows else 3, most_moves))):
        drawing.values.append(drawing.pick(drawing.moves)(drawing.pick(drawing.values[:-4:-1])))
    outputs = (drawing.values[-1], *drawing.wanted, *draw(st.lists(st.sampled_from(drawing.values), max_size=2)))
    writes = []
    for target in drawing.inputs[:3]:
        sources = [value for value in reversed(drawing.values) if value.spec.shape == target.spec.shape]
        if draw(st.booleans()):
            writes.append(Write(target, drawing.add(Pointwise("cast", target.spec.dtype), drawing.pick(sources))))
    resident = frozenset(drawing.inputs[1:])
    return Program(tuple(drawing.inputs), tuple(drawing.nodes), outputs, tuple(writes), resident, draw(st.booleans()))


def draw_inputs(program, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(-3, 4, value.spec.shape).astype(value.spec.dtype.numpy) for value in program.inputs]
