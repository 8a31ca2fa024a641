"""Trains a U-Net to label every pixel of a scene: two Fashion-MNIST garments, laid over each other at random."""

import argparse

from fashion_data import load_images
from matplotlib.colors import TABLEAU_COLORS, ListedColormap
from matplotlib.figure import Figure
from tqdm import trange

import minidl
import minidl.nn.functional as F
from minidl import nn
from minidl.utils.data import random_crop

SIZE, BACKGROUND, DARKEST_CLOTH = 48, 10, 16
PALETTE = ListedColormap([*TABLEAU_COLORS, "white"])


def double_conv(in_channels, channels):
    def layer(inputs):
        return nn.Conv2d(inputs, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels), nn.ReLU()

    return nn.Sequential(*layer(in_channels), *layer(channels))


class UNet(nn.Module):
    def __init__(self, classes, width, depth=3):
        super().__init__()
        widths = [width * 2**level for level in range(depth)]
        self.stem = double_conv(1, width)
        self.down = nn.ModuleList(double_conv(channels, 2 * channels) for channels in widths)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * channels, channels, 2, stride=2) for channels in widths[::-1])
        self.merge = nn.ModuleList(double_conv(2 * channels, channels) for channels in widths[::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        x, skipped = self.stem(x), []
        for down in self.down:
            skipped.append(x)
            x = down(F.max_pool2d(x, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(minidl.cat([skipped.pop(), up(x)], dim=1))
        return self.head(x)


def make_scenes(images, labels, count):
    """Scenes [count, 1, SIZE, SIZE], and the class of each of their pixels."""
    scenes, classes = 0, BACKGROUND
    for _ in range(2):
        chosen = minidl.randint(len(images), (count,))
        garments = random_crop(images[chosen][:, None], SIZE, padding=SIZE - 28)
        cloth = garments >= DARKEST_CLOTH
        scenes = minidl.where(cloth, garments / 255, scenes)
        classes = minidl.where(cloth[:, 0], labels[chosen][:, None, None], classes)
    return scenes, classes


def draw(path, scenes, truth, predictions):
    figure = Figure(figsize=(10, 4), layout="constrained")
    rows = {"scene": scenes[:, 0], "truth": truth, "U-Net": predictions}
    for cells, (name, pictures) in zip(figure.subplots(3, 8), rows.items(), strict=True):
        colours = {"cmap": "gray_r"} if name == "scene" else {"cmap": PALETTE, "vmin": 0, "vmax": BACKGROUND}
        cells[0].set_ylabel(name)
        for cell, picture in zip(cells, pictures.cpu().numpy(), strict=False):
            cell.imshow(picture, interpolation="nearest", **colours)
            cell.set(xticks=[], yticks=[])
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--data", help="a folder with Fashion-MNIST's files")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--output", default="unet.png")
    options = parser.parse_args(arguments)
    minidl.set_backend(options.backend)
    minidl.manual_seed(0)

    data = load_images(options.data)
    print(f"Data: {data.name}")
    images, labels = minidl.tensor(data.train_images), minidl.tensor(data.train_labels)
    model = UNet(BACKGROUND + 1, options.width)
    optimizer = minidl.optim.AdamW(model.parameters())
    schedule = minidl.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, options.steps)

    @minidl.compile
    def train_step():
        scenes, classes = make_scenes(images, labels, options.batch_size)
        with minidl.autocast("cuda", minidl.bfloat16):
            loss = F.cross_entropy(model(scenes), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for _ in trange(options.steps):
        train_step()
        schedule.step()

    scenes, truth = make_scenes(minidl.tensor(data.test_images), minidl.tensor(data.test_labels), 256)
    with minidl.no_grad():
        predictions = model.eval()(scenes).argmax(1)
    right, cloth = (predictions == truth).float(), truth != BACKGROUND
    print(f"Test pixels labelled right: {right.mean():.1%} of all, {right[cloth].mean():.1%} of the garments'")
    draw(options.output, scenes, truth, predictions)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
