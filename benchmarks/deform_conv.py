"""Times deformable convolution (version 2), forward plus backward in eager mode, beside torchvision on one GPU."""

import argparse
import statistics
import time

import torch
import torchvision

import minidl
from minidl.vision.ops import deform_conv2d

# Batch, channels, height and width, and offset groups: ResNet-50's stages 3 to 5 in a detector, and video alignment.
LAYERS = [(2, 128, 100, 168, 1), (2, 256, 50, 84, 1), (2, 512, 25, 42, 1), (16, 256, 32, 32, 1), (8, 64, 64, 64, 8)]
MODES = {"float32": ("float32", "highest"), "tf32": ("float32", "high"), "float16": ("float16", "highest")}


def make_step(library, function, layer, dtype):
    """A 3 x 3 layer that keeps the size, with offsets of about two pixels. The step returns all that it computes."""
    batch, channels, height, width, groups = layer
    generator = torch.Generator().manual_seed(0)

    def draw(scale, *shape):
        values = scale * torch.randn(shape, generator=generator).numpy()
        return library.tensor(values, device="cuda").to(getattr(library, dtype))

    x, dy = (draw(1, batch, channels, height, width) for _ in range(2))
    offset, mask = draw(2, batch, 18 * groups, height, width), draw(1, batch, 9 * groups, height, width).sigmoid()
    weight, bias = draw((9 * channels) ** -0.5, channels, channels, 3, 3), draw(1, channels)
    leaves = [tensor.requires_grad_() for tensor in (x, offset, weight, bias, mask)]

    def step():
        output = function(x, offset, weight, bias, padding=1, mask=mask)
        return output.detach(), *library.autograd.grad(output, leaves, dy)

    return step


def milliseconds(library, step, rounds=5, steps=5):
    times = []
    for _ in range(1 + rounds):  # the first compiles
        library.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        library.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / steps)
    return statistics.median(times[1:])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args(arguments)
    print("| Input | Offset groups | Products | torchvision, ms | minidl, ms | Speed-up |\n|---|---|---|---|---|---|")
    for mode in options.modes:
        dtype, precision = MODES[mode]
        for library in (torch, minidl):
            library.set_float32_matmul_precision(precision)
        for layer in LAYERS:
            theirs = milliseconds(torch, make_step(torch, torchvision.ops.deform_conv2d, layer, dtype))
            ours = milliseconds(minidl, make_step(minidl, deform_conv2d, layer, dtype))
            print(
                f"| {layer[:4]} | {layer[4]} | {mode} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.2f}x |", flush=True
            )


if __name__ == "__main__":
    main()
