"""A complete backend in plain NumPy, which computes everything in float64 and rounds once. Slow, and easy to read.

Run this file to train on it. Run `pytest examples/custom_backend.py` to put it through the conformance suite.
"""

# ruff: noqa: E701
import math

import numpy as np
import pytest
from scipy import special

import minidl
from minidl.core import primitives as p
from minidl.core.backend import Backend
from minidl.core.dtypes import compute_dtype, from_numpy
from minidl.core.spec import Spec
from minidl.testing.suite import *  # noqa: F403

# Pointwise operations and reductions that NumPy has under another name, or not at all.
FUNCTIONS = {
    "cast": np.copy, "neg": np.negative, "rsqrt": lambda x: 1 / np.sqrt(x), "sigmoid": special.expit,
    "erf": special.erf, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "floor_div": np.floor_divide,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shift_left": np.left_shift,
    "shift_right": np.right_shift, "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "pow": lambda x, y: x**y if x.dtype.kind == "f" else x ** np.where(y < 0, y & 1, y) * ((y >= 0) | (abs(x) == 1)),
}  # fmt: skip


def wide(value, dtype):
    value = np.asarray(value).astype(compute_dtype(dtype).numpy)
    return value.astype(np.float64) if dtype.is_floating_point else value


def cells(region):
    return np.ix_(
        *[start + step * np.arange(n) for start, step, n in zip(region.start, region.step, region.shape, strict=True)]
    )


def indexed(source, index, axis):
    if index.size and not 0 <= index.min() <= index.max() < source.shape[axis]:
        raise IndexError(f"an index is out of range for axis {axis} of {source.shape}")
    return tuple(index if at == axis else line for at, line in enumerate(np.indices(source.shape, sparse=True)))


def reads(window):
    """[outputs, taps]: the number of the input cell that each tap reads, or -1 for padding."""
    numbers = np.arange(math.prod(window.input_size)).reshape(window.input_size)
    padded = np.pad(numbers, np.maximum(window.padding, 0), constant_values=-1)
    outputs, taps = (np.indices(size).reshape(window.rank, -1).T for size in (window.output_size, window.kernel))
    return padded[tuple(np.moveaxis(outputs[:, None] * window.stride + taps * window.dilation, -1, 0))]


def unfold(images, window, padding=0.0):
    """[N, C, *spatial] to [N, C, outputs, taps]."""
    flat = images.reshape(*images.shape[:2], math.prod(window.input_size))
    return np.pad(flat, [(0, 0), (0, 0), (0, 1)], constant_values=padding)[..., reads(window)]


def fold(patches, window):
    """The transpose of `unfold`."""
    flat = np.zeros((*patches.shape[:-2], math.prod(window.input_size) + 1))
    np.add.at(flat, (..., reads(window)), patches)
    return flat[..., :-1]


def convolve(primitive, first, second, bias=None):
    shapes, window = primitive.geometry, primitive.geometry.window
    n, g, c, k = shapes.batch, shapes.groups, shapes.group_in_channels, shapes.group_out_channels
    o, t = math.prod(window.output_size), window.taps
    if isinstance(primitive, p.ConvWeightGrad):
        return np.einsum("ngcot,ngko->gkct", unfold(first, window).reshape(n, g, c, o, t), second.reshape(n, g, k, o))
    if isinstance(primitive, p.Conv):
        result = np.einsum("ngcot,gkct->ngko", unfold(first, window).reshape(n, g, c, o, t), second.reshape(g, k, c, t))
    else:
        result = fold(np.einsum("ngko,gkct->ngcot", first.reshape(n, g, k, o), second.reshape(g, k, c, t)), window)
    return result if bias is None else result + bias.reshape(g, -1, 1)


def evaluate(primitive, x=None, *rest):
    """The results' elements in row-major order. The caller gives them their shapes and dtypes."""
    # fmt: off
    match primitive:
        case p.Reduce("moments", axes): return x.mean(axes), x.var(axes)
        case p.Reduce(op, axes): return getattr(np, op)(x, axes[0] if op.startswith("arg") else axes)
        case p.Pointwise(op): return (FUNCTIONS.get(op) or getattr(np, op))(x, *rest)
        case p.Iota(size): return np.arange(size)
        case p.Reshape(): return x
        case p.Permute(order): return x.transpose(order)
        case p.Broadcast(shape): return np.broadcast_to(x, shape)
        case p.Slice(): return x[cells(primitive)]
        case p.Concat(axis): return np.concatenate([x, *rest], axis)
        case p.Gather(axis): return x[indexed(x, rest[0], axis)]
        case p.Sort(axis, False): return np.argsort(x, axis, stable=True)
        case p.Sort(axis, True): return x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, stable=True), axis)
        case p.Nonzero(): return np.flatnonzero(x)
        case p.Matmul(): return x @ rest[0]
        case p.ConvPass(): return convolve(primitive, x, *rest)
        case p.Pad(region, shape, value):
            result = np.full(shape, value, x.dtype)
            result[cells(region)] = x
            return result
        case p.Scatter(axis, mode):
            (np.add.at if mode == "add" else np.ndarray.__setitem__)(x, indexed(x, rest[0], axis), rest[1])
            return x
        case p.RandomBits(shape):
            seed, counter = x.astype(np.uint64)
            bits = seed + (counter + np.arange(1, math.prod(shape) + 1, dtype=np.uint64)) * 0x9E3779B97F4A7C15
            bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
            bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
            return bits ^ bits >> 31
        case p.MaxPool(window):
            patches = unfold(x.astype(np.float64), window, -np.inf)
            best, last_nan = patches.max(-1), window.taps - 1 - np.isnan(patches)[..., ::-1].argmax(-1)
            first_best = ((patches == best[..., None]) & (reads(window) >= 0)).argmax(-1)
            return best, np.where(np.isnan(best), last_nan, first_best)
        case p.MaxPoolGrad(window):
            gradient, taps = (array.reshape(*x.shape[:2], math.prod(window.output_size), 1) for array in (x, *rest))
            return fold(np.where(taps == np.arange(window.taps), gradient, 0), window)
    # fmt: on
    raise NotImplementedError(primitive)


class WideBackend(Backend):
    name = "wide"

    def from_host(self, array):
        return array.copy()

    def to_host(self, buffer):
        return buffer

    @np.errstate(all="ignore")
    def run(self, primitive, *operands):
        given = [Spec(x.shape, from_numpy(x.dtype)) if isinstance(x, np.ndarray) else x for x in operands]
        values = [wide(x, getattr(primitive, "dtype", None) or from_numpy(x.dtype)) for x in operands]
        results = evaluate(primitive, *values)
        pairs = zip(results if isinstance(results, tuple) else [results], primitive.infer(*given), strict=True)
        return tuple(wide(x, spec.dtype).astype(spec.dtype.numpy).reshape(spec.shape) for x, spec in pairs)

    def write(self, target, source, region=None):
        target[... if region is None else cells(region)] = source.copy()


@pytest.fixture
def backend():
    return WideBackend()


if __name__ == "__main__":
    from sklearn.datasets import load_digits

    minidl.register_backend("wide", WideBackend)
    minidl.set_backend("wide")
    digits, nn = load_digits(), minidl.nn
    images, labels = minidl.tensor(digits.images[:500, None] / 16).float(), minidl.tensor(digits.target[:500])
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 10))
    optimizer = minidl.optim.Adam(model.parameters(), 0.03)
    for step in range(31):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"Step {step} on {loss.device}: loss {loss.item():.3f}")
