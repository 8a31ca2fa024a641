"""Values made from nothing: a count, and SplitMix64's random bits."""

import math

import numpy as np

from minidl.core.primitives import Iota, RandomBits

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def iota(primitive: Iota) -> np.ndarray:
    return np.arange(primitive.size, dtype=np.int64)


def random_bits(primitive: RandomBits, state: np.ndarray) -> np.ndarray:
    seed, counter = state.astype(np.uint64)
    bits = np.arange(1, math.prod(primitive.shape) + 1, dtype=np.uint64)
    bits *= GOLDEN_GAMMA
    bits += seed + counter * GOLDEN_GAMMA
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> shift
        bits *= multiplier
    bits ^= bits >> 31
    return bits.view(np.int64).reshape(primitive.shape)
