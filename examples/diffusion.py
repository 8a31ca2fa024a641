"""Trains a small diffusion model on Fashion-MNIST, and saves a picture of its samples with a column for each class.

At time t from 0 to 1, an image x is mixed with noise as cos(a) x + sin(a) noise, where a = t pi / 2. The model learns
that mix's velocity, cos(a) noise - sin(a) x. Sampling follows it backwards from pure noise, as in DDIM.
"""

import argparse
import math

from fashion_data import load_images
from tqdm import trange

import minidl
from minidl import nn
from minidl.nn import functional as F
from minidl.vision.utils import save_image

CLASSES, ROWS, GROUPS, HEADS, FREQUENCIES = 10, 6, 4, 2, 8


class Block(nn.Module):
    """A residual block whose channels are scaled and shifted by the time and the class."""

    def __init__(self, in_channels, out_channels, embedding):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(GROUPS, in_channels), nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(GROUPS, out_channels), nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.steer = nn.Linear(embedding, 2 * out_channels)
        self.shortcut = nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x, condition):
        scale, shift = self.steer(condition)[:, :, None, None].chunk(2, dim=1)
        hidden = self.norm2(self.conv1(F.silu(self.norm1(x))))
        return self.shortcut(x) + self.conv2(F.silu(hidden * (1 + scale) + shift))


class UNet(nn.Module):
    """It works at 28, 14 and 7 pixels. At 7, every pixel attends to all the others."""

    def __init__(self, width):
        super().__init__()
        wide, embedding = 2 * width, 4 * width
        self.time, self.label = nn.Linear(2 * FREQUENCIES, embedding), nn.Embedding(CLASSES, embedding)
        self.stem, self.head = nn.Conv2d(1, width, 3, padding=1), nn.Conv2d(width, 1, 3, padding=1)
        self.down = nn.ModuleList([Block(width, width, embedding), Block(width, wide, embedding)])
        self.middle = Block(wide, wide, embedding)
        self.attend = nn.TransformerEncoderLayer(wide, HEADS, 2 * wide, 0.0, "gelu", batch_first=True, norm_first=True)
        self.up = nn.ModuleList([Block(2 * wide, width, embedding), Block(2 * width, width, embedding)])

    def forward(self, x, angles, labels):
        phases = angles[:, None] * 2.0 ** minidl.arange(FREQUENCIES)
        condition = F.silu(self.time(minidl.cat([phases.sin(), phases.cos()], dim=1)) + self.label(labels))
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(block(x, condition))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.middle(x, condition)
        x = self.attend(x.flatten(2).mT).mT.reshape(x.shape)
        for block in self.up:
            x = block(minidl.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1), condition)
        return self.head(x)


def rotate(image, noise, angles):
    """The mix and its velocity. With the angles negated, it turns those two back into the image and the noise."""
    cos, sin = angles.cos().view(-1, 1, 1, 1), angles.sin().view(-1, 1, 1, 1)
    return cos * image + sin * noise, cos * noise - sin * image


@minidl.no_grad()
def sample(model, labels, steps):
    mix = minidl.randn(len(labels), 1, 28, 28)
    for step in range(steps, 0, -1):
        angles = minidl.full((len(labels),), step / steps * math.pi / 2)
        image, noise = rotate(mix, model(mix, angles, labels), -angles)
        mix, _ = rotate(image.clamp(-1, 1), noise, angles * (step - 1) / step)
    return mix


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--data", help="a folder with Fashion-MNIST's files")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--width", type=int, default=32, help=f"a multiple of {GROUPS}")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--sampling-steps", type=int, default=30)
    parser.add_argument("--output", default="diffusion.png")
    options = parser.parse_args(arguments)
    minidl.set_backend(options.backend)
    minidl.manual_seed(0)

    data = load_images(options.data)
    print(f"Data: {data.name}")
    images, labels = minidl.tensor(data.train_images[:, None]), minidl.tensor(data.train_labels)
    model, on_gpu = UNet(options.width), images.is_cuda
    optimizer = minidl.optim.AdamW(model.parameters())
    schedule = minidl.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, options.steps, pct_start=0.1)

    @minidl.compile
    def train_step():
        chosen = minidl.randint(len(images), (options.batch_size,))
        clean, angles = images[chosen] / 127.5 - 1, minidl.rand(options.batch_size) * math.pi / 2
        mix, velocity = rotate(clean, minidl.randn_like(clean), angles)
        with minidl.autocast(images.device.type, minidl.bfloat16, enabled=on_gpu):
            loss = F.mse_loss(model(mix, angles, labels[chosen]), velocity)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for step in (progress := trange(options.steps)):
        loss = train_step()
        schedule.step()
        if step % 20 == 0:
            progress.set_postfix(loss=loss.item())

    samples = sample(model, minidl.arange(ROWS * CLASSES) % CLASSES, options.sampling_steps)
    save_image((samples + 1) / 2, options.output, nrow=CLASSES, padding=0)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
