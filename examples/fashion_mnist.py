"""Trains a small CNN on Fashion-MNIST, prints its test accuracy, and draws its curves and some predictions."""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

from fashion_data import load_images
from matplotlib.figure import Figure
from tqdm import tqdm

import minidl
import minidl.nn.functional as F
from minidl import nn
from minidl.utils.data import DataLoader, TensorDataset, random_crop, random_flip


class Recipe(NamedTuple):
    width: int
    epochs: int
    batch_size: int
    dtype: minidl.dtype


RECIPES = {
    "cpu": Recipe(width=16, epochs=2, batch_size=64, dtype=minidl.float32),
    "cuda": Recipe(width=64, epochs=24, batch_size=500, dtype=minidl.bfloat16),
}
PEAK_LEARNING_RATE, WEIGHT_DECAY, LABEL_SMOOTHING = 0.2, 5e-4, 0.1
AUGMENT_FROM_EPOCHS = 10  # a shorter run ends before it can overfit
CROP_PADDING = 2
MEAN, DEVIATION = 73.0, 90.0  # of the pixels
MIN_STEPS_PER_EPOCH = 50


def build_model(width):
    def layer(in_channels, out_channels):
        return nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU()

    return nn.Sequential(
        *layer(1, width),
        *layer(width, width),
        nn.MaxPool2d(2),
        *layer(width, 2 * width),
        *layer(2 * width, 2 * width),
        nn.MaxPool2d(2),
        *layer(2 * width, 4 * width),
        *layer(4 * width, 4 * width),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, 10),
    )


def as_dataset(images, labels):
    """The whole set lives on the device, as bytes."""
    return TensorDataset(minidl.tensor(images[:, None]), minidl.tensor(labels))


def fit(model, data, recipe):
    """Trains the model. After each epoch, yields that epoch's losses and the predictions for the test images."""
    train_set = as_dataset(data.train_images, data.train_labels)
    test_set = as_dataset(data.test_images, data.test_labels)
    batches = DataLoader(train_set, recipe.batch_size, shuffle=True, drop_last=True)
    optimizer = minidl.optim.SGD(
        model.parameters(), PEAK_LEARNING_RATE, momentum=0.9, weight_decay=WEIGHT_DECAY, nesterov=True
    )
    steps = recipe.epochs * len(batches)
    schedule = minidl.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, steps, cycle_momentum=False)

    def logits_of(images):
        with minidl.autocast(images.device.type, minidl.bfloat16, enabled=recipe.dtype is minidl.bfloat16):
            return model((images.float() - MEAN) / DEVIATION).float()

    @minidl.compile
    def train_step(images, labels):
        if recipe.epochs >= AUGMENT_FROM_EPOCHS:
            images = random_crop(random_flip(images), padding=CROP_PADDING)
        optimizer.zero_grad()
        loss = F.cross_entropy(logits_of(images), labels, label_smoothing=LABEL_SMOOTHING)
        loss.backward()
        optimizer.step()
        return loss.detach()

    @minidl.compile
    def predict(images):
        with minidl.no_grad():
            return logits_of(images).argmax(dim=1)

    with tqdm(total=steps, unit="step") as progress:
        for _ in range(recipe.epochs):
            model.train()
            losses = []
            for images, labels in batches:
                losses.append(train_step(images, labels))  # reading a loss here would make the host wait for the GPU
                schedule.step()
                progress.update()
            model.eval()
            predictions = minidl.cat([predict(images) for images, _ in DataLoader(test_set, recipe.batch_size)])
            yield minidl.stack(losses).tolist(), predictions.cpu().numpy()


def draw(path, data, losses, accuracies, predictions):
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    curves, samples = figure.subfigures(2, 1)
    left, right = curves.subplots(1, 2)
    left.plot(losses, linewidth=0.7)
    left.set(xlabel="step", ylabel="training loss")
    right.plot(range(1, len(accuracies) + 1), accuracies, marker="o")
    right.set(xlabel="epoch", ylabel="test accuracy, %")
    right.xaxis.get_major_locator().set_params(integer=True)
    samples.suptitle("Predictions. A wrong one is red, with the true class below it.")
    for at, cell in enumerate(samples.subplots(2, 10).flat):
        guess, truth = data.classes[predictions[at]], data.classes[data.test_labels[at]]
        cell.imshow(data.test_images[at], cmap="gray_r")
        cell.set_title(guess if guess == truth else f"{guess}\n({truth})", size=9, color="k" if guess == truth else "r")
        cell.axis("off")
    figure.savefig(path)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["auto", "numpy", "cupy"], default="auto")
    parser.add_argument("--epochs", type=positive, help="the default depends on the backend")
    parser.add_argument(
        "--width", type=positive, help="channels of the first layer; the default depends on the backend"
    )
    parser.add_argument("--data", type=Path, help="a folder with the four IDX files, gzipped or not")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("fashion_mnist.png"), help="where the picture goes")
    options = parser.parse_args(arguments)
    if not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")
    try:
        minidl.set_backend(options.backend)
    except minidl.BackendUnavailableError as error:
        parser.error(str(error))
    minidl.manual_seed(options.seed)

    backend, data = minidl.current_backend(), load_images(options.data)
    recipe = RECIPES[backend.device_type]
    recipe = recipe._replace(
        width=options.width or recipe.width,
        epochs=options.epochs or recipe.epochs,
        batch_size=min(recipe.batch_size, len(data.train_labels) // MIN_STEPS_PER_EPOCH),
    )
    print(f"Data: {data.name}, {len(data.train_labels):,} training and {len(data.test_labels):,} test images")
    print(f"Backend: {backend.name}, dtype: {recipe.dtype.name}")
    print(f"Width: {recipe.width}, epochs: {recipe.epochs}, batch size: {recipe.batch_size}", flush=True)

    losses, accuracies, start = [], [], time.perf_counter()
    for epoch_losses, predictions in fit(build_model(recipe.width), data, recipe):
        losses += epoch_losses
        accuracies.append(100 * (predictions == data.test_labels).mean())
        tqdm.write(f"Epoch {len(accuracies)}: {accuracies[-1]:.2f}% after {time.perf_counter() - start:.1f} s")
    print(f"Test accuracy: {accuracies[-1]:.2f}%")
    draw(options.output, data, losses, accuracies, predictions)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
