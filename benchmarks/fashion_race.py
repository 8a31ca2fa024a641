"""Seconds to 93.5% on Fashion-MNIST: the example's GPU recipe in minidl, and the same recipe in PyTorch.

The clock starts with the data in host memory and the GPU's context made. It covers building the model, compiling,
training, and a test after every epoch. PyTorch gets channels-last, cudnn.benchmark, its fused optimizer and a CUDA
graph of the whole step, with and without torch.compile. Run it twice to see cold and warm compile caches.
"""

import argparse
import itertools
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import minidl

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion_mnist as example

TARGET = 93.5


def minidl_epochs(data, recipe):
    return example.fit(example.build_model(recipe.width), data, recipe)


def torch_twin(layer):
    """The PyTorch layer of the same name and sizes. The weights are drawn anew, by the same rules."""
    if isinstance(layer, minidl.nn.Conv2d):
        return torch.nn.Conv2d(layer.in_channels, layer.out_channels, layer.kernel_size, 1, layer.padding, bias=False)
    fields = {
        "BatchNorm2d": ["num_features"],
        "MaxPool2d": ["kernel_size"],
        "AdaptiveAvgPool2d": ["output_size"],
        "Linear": ["in_features", "out_features"],
    }
    name = type(layer).__name__
    return getattr(torch.nn, name)(*[getattr(layer, field) for field in fields.get(name, [])])


def torch_augment(images):
    count, size, padding = len(images), images.shape[-1], example.CROP_PADDING
    images = torch.where(torch.rand(count, 1, 1, 1, device="cuda") < 0.5, images.flip(-1), images)
    rows, columns = torch.randint(2 * padding + 1, (2, count, 1), device="cuda") + torch.arange(size, device="cuda")
    samples = torch.arange(count, device="cuda")[:, None, None]
    return F.pad(images, [padding] * 4)[samples, 0, rows[:, :, None], columns[:, None, :]][:, None]


class Graphed:
    """Runs a step eagerly while PyTorch warms up, then records it as a CUDA graph and replays that."""

    WARM_UP_CALLS = 3

    def __init__(self, step):
        self.step, self.calls, self.graph, self.stream = step, 0, torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self):
        self.calls += 1
        if self.calls <= self.WARM_UP_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                result = self.step()
            torch.cuda.synchronize()
            return result
        if self.calls == self.WARM_UP_CALLS + 1:
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.result = self.step()
        self.graph.replay()
        return self.result.clone()


def torch_epochs(data, recipe, prepare):
    with minidl.use_backend("numpy"):
        layers = example.build_model(recipe.width)
    model = torch.nn.Sequential(*map(torch_twin, layers)).to("cuda", memory_format=torch.channels_last)
    images, labels, test_images = (
        torch.from_numpy(array).cuda()
        for array in (data.train_images[:, None], data.train_labels, data.test_images[:, None])
    )
    batches, peak = len(labels) // recipe.batch_size, example.PEAK_LEARNING_RATE
    rate, rows = torch.tensor(peak, device="cuda"), torch.zeros(recipe.batch_size, dtype=torch.int64, device="cuda")
    optimizer = torch.optim.SGD(
        model.parameters(), rate, 0.9, weight_decay=example.WEIGHT_DECAY, nesterov=True, fused=True
    )
    # The schedule runs on the host, and each rate is copied to where the graph reads it.
    host_optimizer = torch.optim.SGD([torch.zeros(())], peak)
    schedule = torch.optim.lr_scheduler.OneCycleLR(host_optimizer, peak, recipe.epochs * batches, cycle_momentum=False)
    host_optimizer.step()

    def logits_of(batch):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return model((batch.float() - example.MEAN) / example.DEVIATION).float()

    @prepare
    def loss_of(rows):
        batch = torch_augment(images[rows]) if recipe.epochs >= example.AUGMENT_FROM_EPOCHS else images[rows]
        return F.cross_entropy(logits_of(batch), labels[rows], label_smoothing=example.LABEL_SMOOTHING)

    @Graphed
    def train_step():
        optimizer.zero_grad()
        loss = loss_of(rows)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for _ in range(recipe.epochs):
        model.train()
        losses = []
        for chosen in torch.randperm(len(labels), device="cuda").split(recipe.batch_size)[:batches]:
            rows.copy_(chosen)
            rate.fill_(schedule.get_last_lr()[0])
            losses.append(train_step())
            schedule.step()
        model.eval()
        with torch.no_grad():
            predictions = torch.cat([logits_of(batch).argmax(1) for batch in test_images.split(recipe.batch_size)])
        yield torch.stack(losses).tolist(), predictions.cpu().numpy()


RUNNERS = {
    "minidl": minidl_epochs,
    "torch-graph": partial(torch_epochs, prepare=lambda function: function),
    "torch-compile-graph": partial(torch_epochs, prepare=torch.compile),
}


def race(name, data, recipe):
    start, ends, accuracies = time.perf_counter(), [], []
    for _, predictions in RUNNERS[name](data, recipe):
        ends.append(time.perf_counter() - start)
        accuracies.append(100 * (predictions == data.test_labels).mean())
    reached = [f"{ends[at]:.1f} (epoch {at + 1})" for at, accuracy in enumerate(accuracies) if accuracy >= TARGET]
    later_epoch = statistics.median(end - before for before, end in itertools.pairwise(ends))
    cells = name, (*reached, "not reached")[0], f"{ends[0]:.1f}", f"{later_epoch:.3f}", f"{accuracies[-1]:.2f}%"
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data, recipe = example.load_images(options.data), example.RECIPES["cuda"]
    if not data.name.startswith("Fashion-MNIST"):
        sys.exit("The race needs Fashion-MNIST itself; pass --data.")
    minidl.set_backend("cupy")
    torch.backends.cudnn.benchmark = True
    torch.cuda.synchronize()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {recipe}\n")
    print(f"| Runner | Seconds to {TARGET}% | First epoch, with compiling, s | Later epochs, s | Final accuracy |")
    print("|---|---|---|---|---|")
    for name in options.runners:
        minidl.manual_seed(options.seed)
        torch.manual_seed(options.seed)
        race(name, data, recipe)


if __name__ == "__main__":
    main()
