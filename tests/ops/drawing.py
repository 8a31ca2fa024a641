"""Draws arguments for the table of operations. Tensors are drawn as NumPy arrays, which each library then converts."""

import random
from typing import NamedTuple

import ml_dtypes
import numpy as np

WIDE_FLOATS = ("float32", "float64")
FLOATS = (*WIDE_FLOATS, "float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
DISCRETE = (*INTEGERS, "bool")
NUMBERS = (*FLOATS, *WIDE_FLOATS, *INTEGERS)
ANY = (*NUMBERS, "bool")

SPECIAL_VALUES = (np.nan, np.inf, -np.inf, 0.0)


class Type(NamedTuple):
    """A dtype as an argument."""

    name: str


class Call(NamedTuple):
    args: tuple
    kwargs: dict


def call(*args, **kwargs):
    return Call(args, kwargs)


class Draw(random.Random):
    """`modest` keeps to a few dtypes and ranks, for a backend that compiles a kernel for each."""

    def __init__(self, seed, modest=False, specials=True):
        super().__init__(seed)
        self.modest = modest
        self.special = specials and self.random() < 0.2  # NaN and infinities, for which only values are compared
        self.on_grid = self.random() < 0.5  # halves, so that there are ties, zeros and kinks

    def flag(self):
        return self.random() < 0.5

    def one_of(self, *options):
        return self.choice(options)

    def dtype(self, among=ANY):
        common = [name for name in among if name in ("float32", "bfloat16", "int64", "bool")]
        return self.choice(common if self.modest and common else among)

    def type(self, among=ANY):
        return self.one_of(None, Type(self.dtype(among)))

    def size(self, least=0):
        return max(least, self.choices(range(6), (1, 4, 6, 6, 4, 3))[0])

    def shape(self, rank=None, least_rank=0, least=0):
        rank = self.randint(least_rank, max(least_rank, 2 if self.modest else 4)) if rank is None else rank
        return tuple(self.size(least) for _ in range(rank))

    def tensor(self, among=ANY, shape=None, low=-3, high=3, distinct=False, **shape_options):
        shape = self.shape(**shape_options) if shape is None else shape
        dtype = self.dtype(among)
        generator, count = np.random.default_rng(self.getrandbits(32)), int(np.prod(shape))
        if distinct:
            values = (generator.permutation(count) - count // 2).reshape(shape)
        elif dtype == "bool":
            values = generator.random(shape) < 0.5
        elif dtype in INTEGERS:
            values = generator.integers(max(low, 0) if dtype == "uint8" else low, high + 1, shape)
        else:
            values = generator.uniform(low, high, shape)
            if self.on_grid:
                values = np.clip(np.round(values * 2) / 2 + 0.0, low, high)
            if self.special:
                values = np.where(generator.random(shape) < 0.3, generator.choice(SPECIAL_VALUES, shape), values)
        return np.array(values).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)

    def like(self, array, shape=None, **options):
        return self.tensor((array.dtype.name,), array.shape if shape is None else shape, **options)

    def narrower(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.one_of(size, size, 1) for size in shape[self.one_of(0, 0, self.randint(0, len(shape))) :])

    def partner(self, array, among=ANY, **options):
        """A tensor that broadcasts with `array`, and often has its dtype."""
        shape = self.narrower(array.shape) if self.random() < 0.8 else (self.size(), *array.shape)
        return self.tensor((array.dtype.name,) if self.flag() else among, shape, **options)

    def number(self, among=ANY, low=-3, high=3):
        dtype = self.choice(among)
        if dtype in DISCRETE:
            return self.flag() if dtype == "bool" else self.randint(low, high)
        return self.randint(2 * low, 2 * high) / 2

    def operand(self, array, among=ANY, **options):
        return self.partner(array, among, **options) if self.random() < 0.7 else self.number(among, **options)

    def dim(self, array, extra=0):
        """Now and then out of range."""
        rank = max(array.ndim + extra, 1)
        return self.randrange(-rank, rank) if self.random() < 0.97 else rank

    def dims(self, array, least=1):
        rank = max(array.ndim, 1)
        return tuple(axis - self.one_of(0, rank) for axis in self.sample(range(rank), self.randint(least, rank)))

    def some_dims(self, array):
        return self.one_of(None, self.dim(array), self.dims(array))

    def index(self, shape, size, negative=False):
        return self.tensor(("int64",), shape if size else (0,) * len(shape), -size if negative else 0, max(size - 1, 0))

    def permutation(self, size, count):
        return np.array(self.sample(range(size), count), np.int64)
