from collections import Counter

import numpy as np
import pytest

import minidl
from minidl.utils.data import random_crop, random_flip

IMAGE = np.arange(1, 25, dtype=np.uint8).reshape(2, 3, 4)


def batch(count):
    minidl.manual_seed(0)
    return minidl.tensor(np.broadcast_to(IMAGE, (count, *IMAGE.shape)).copy())


def counts(images):
    return Counter(image.tobytes() for image in images.cpu().numpy())


@pytest.mark.parametrize("p, dim", [(0.25, -1), (0, 3), (1, 2)])
def test_each_sample_is_flipped_with_probability_p(backend, p, dim):
    seen = counts(random_flip(batch(1000), p, dim))
    flipped = seen[np.flip(IMAGE[None], dim).tobytes()]
    assert flipped + seen[IMAGE.tobytes()] == 1000
    assert abs(flipped - 1000 * p) <= 5 * (1000 * p * (1 - p)) ** 0.5


@pytest.mark.parametrize("size, padding", [(None, (1, 1)), ((2, 2), (0, 0)), ((2, 5), (0, 2))])
def test_crops_are_the_windows_of_the_padded_image_in_equal_shares(backend, size, padding):
    padded = np.pad(IMAGE, [(0, 0), *[(pad, pad) for pad in padding]], constant_values=99)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, *(size or IMAGE.shape[1:])))
    expected = {window.tobytes() for window in windows.reshape(-1, *windows.shape[3:])}
    seen = counts(random_crop(batch(2000), size, padding, fill=99))
    assert set(seen) == expected
    share = 2000 / len(expected)
    assert all(abs(count - share) < 5 * share**0.5 for count in seen.values())


def test_compiled_augmentation_draws_what_eager_does_on_every_call(backend):
    def augment(images):
        return random_crop(random_flip(images), padding=1)

    def three_calls(function):
        images = batch(16)
        return [function(images).tolist() for _ in range(3)]

    calls = three_calls(minidl.compile(augment))
    assert calls == three_calls(augment)
    assert calls[0] != calls[1] != calls[2]


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda images: random_crop(images, 5), "must fit"),
        (lambda images: random_crop(images, padding=-1), "must fit"),
        (lambda images: random_crop(images[0, 0]), "takes a batch"),
        (lambda images: random_flip(images, p=2), "p must be"),
        (lambda images: random_flip(images, dim=0), "dim must be"),
    ],
)
def test_bad_arguments_are_refused(call, error):
    with pytest.raises((ValueError, IndexError), match=error):
        call(batch(2))
