"""Times a ResNet-18 training step on the NumPy backend beside PyTorch's on the CPU, in float32.

Both get the same weights and batch, and their losses are compared first. The measure is CPU time, summed over threads.
Set OMP_NUM_THREADS to choose the thread count of both. PyTorch is timed in both its layouts, and the better one counts.
"""

import argparse
import statistics
import time

import numpy as np
import torch

import minidl

LOSS_TOLERANCE = 1e-3  # float32's rounding, through 20 layers of sums up to 4,608 long and one update


def resnet18(nn):
    def conv_norm(in_channels, out_channels, size, stride):
        return nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False), nn.BatchNorm2d(out_channels)

    class Block(nn.Module):
        def __init__(self, in_channels, out_channels):
            super().__init__()
            stride = out_channels // in_channels
            self.body = nn.Sequential(
                *conv_norm(in_channels, out_channels, 3, stride),
                nn.ReLU(inplace=True),
                *conv_norm(out_channels, out_channels, 3, 1),
            )
            self.shortcut = nn.Sequential(*(conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else ()))

        def forward(self, x):
            return (self.body(x) + self.shortcut(x)).relu_()

    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = (*conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def make_step(library, weights, images, labels, channels_last=False):
    layout = library.channels_last if channels_last else library.contiguous_format
    model = resnet18(library.nn).to(memory_format=layout)
    model.load_state_dict({key: library.tensor(value) for key, value in weights.items()})
    optimizer = library.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images, labels = library.tensor(images).contiguous(memory_format=layout), library.tensor(labels)

    def step():
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def cpu_seconds(step):
    start = time.process_time()
    step()
    return time.process_time() - start


def compare(batch, size, repeats):
    random = np.random.default_rng(0)
    weights = {key: value.numpy() for key, value in resnet18(torch.nn).state_dict().items()}
    problem = weights, random.standard_normal((batch, 3, size, size), np.float32), random.integers(1000, size=batch)
    steps = {
        "PyTorch": make_step(torch, *problem),
        "PyTorch, channels-last": make_step(torch, *problem, channels_last=True),
        "minidl": make_step(minidl, *problem),
        "minidl, compiled": minidl.compile(make_step(minidl, *problem)),
    }
    losses = {name: [step().item() for _ in range(2)] for name, step in steps.items()}
    for name in steps:
        np.testing.assert_allclose(losses[name], losses["PyTorch"], rtol=LOSS_TOLERANCE, err_msg=name)
    # Taking turns spreads a busy machine's noise evenly.
    rounds = [{name: cpu_seconds(step) for name, step in steps.items()} for _ in range(repeats)]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in steps}
    best = min(value for name, value in seconds.items() if name.startswith("PyTorch"))
    for name, value in seconds.items():
        print(f"| {batch} x {size}² | {name} | {value:.2f} | {value / best:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, nargs="+", default=[224, 64], help="image heights and widths")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    minidl.set_backend("numpy")
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} thread(s), NumPy {np.__version__}\n")
    print("| Batch | Step | CPU seconds | Times PyTorch's best |\n|---|---|---|---|")
    for size in options.size:
        compare(options.batch, size, options.repeats)


if __name__ == "__main__":
    main()
