"""The three kernels on plain CuPy arrays, with no tensors or autograd: learns a filter that undoes a blur."""

import argparse

import cupy
import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_image

from minidl_cupy import conv_forward, conv_input_grad, conv_weight_grad, explain_conv

RATE, MOMENTUM = 0.05, 0.9


def tiles(name, side):
    """A photo as [N, side, side, 3] about a mean of 0: blurred, and as it was."""
    photo = load_sample_image(name) / np.float32(255)
    rows, columns = photo.shape[0] // side, photo.shape[1] // side
    cut = photo[: rows * side, : columns * side].reshape(rows, side, columns, side, 3).swapaxes(1, 2)
    sharp = cut.reshape(-1, side, side, 3)
    sharp = sharp - sharp.mean((1, 2), keepdims=True)
    return cupy.asarray(gaussian_filter(sharp, (0, 1, 1, 0))), cupy.asarray(sharp)


def rms(array):
    return float(np.sqrt(np.mean(array.get() ** 2)))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--side", type=int, default=64)
    options = parser.parse_args(arguments)
    blurred, sharp = tiles("china.jpg", options.side)

    # Two layers with a ReLU between them estimate what the blur took away. Filters are [K, height, width, C].
    random = np.random.default_rng(0)
    first = cupy.asarray(random.normal(0, 0.2, (16, 3, 3, 3)).astype(np.float32))
    second = cupy.zeros((3, 3, 3, 16), np.float32)
    velocities = [cupy.zeros_like(first), cupy.zeros_like(second)]
    print(explain_conv("forward", blurred.shape, first.shape, blurred.dtype, padding=1))

    def restore(images):
        hidden = cupy.maximum(conv_forward(images, first, padding=1), 0)
        return images + conv_forward(hidden, second, padding=1), hidden

    scale = 1 / (blurred.size * rms(blurred) ** 2)
    for _ in range(options.steps):
        restored, hidden = restore(blurred)
        restored_grad = (restored - sharp) * scale
        hidden_grad = conv_input_grad(restored_grad, second, hidden.shape, padding=1) * (hidden > 0)
        gradients = (
            conv_weight_grad(blurred, hidden_grad, first.shape, padding=1),
            conv_weight_grad(hidden, restored_grad, second.shape, padding=1),
        )
        for weight, velocity, gradient in zip((first, second), velocities, gradients, strict=True):
            velocity[...] = MOMENTUM * velocity + gradient
            weight -= RATE * velocity

    blurred, sharp = tiles("flower.jpg", options.side)
    before, after = rms(blurred - sharp), rms(restore(blurred)[0] - sharp)
    print(f"Error on another photo: {before:.4f} blurred, {after:.4f} restored")


if __name__ == "__main__":
    main()
