"""Trains a DCGAN on Fashion-MNIST with the Wasserstein loss and a gradient penalty, and saves a grid of samples."""

import argparse

from fashion_data import load_images
from tqdm import trange

import minidl
from minidl import nn
from minidl.vision.utils import save_image

LATENT, PENALTY, CRITIC_STEPS, GRID = 64, 10, 2, 8


def build_generator(width):
    def up(in_channels, out_channels, *window):
        layer = nn.ConvTranspose2d(in_channels, out_channels, *window, bias=False)
        return layer, nn.BatchNorm2d(out_channels), nn.ReLU()

    return nn.Sequential(
        *up(LATENT, 4 * width, 4),  # 4 x 4
        *up(4 * width, 2 * width, 3, 2, 1),  # 7 x 7
        *up(2 * width, width, 4, 2, 1),  # 14 x 14
        nn.ConvTranspose2d(width, 1, 4, 2, 1),  # 28 x 28
        nn.Tanh(),
    )


def build_critic(width):
    """It has no batch norm, because the penalty is on each sample's own gradient."""
    return nn.Sequential(
        nn.Conv2d(1, width, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 2 * width, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(2 * width, 4 * width, 3, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(4 * width * 4 * 4, 1),
    )


def gradient_penalty(critic, real, fake):
    """How far the critic's slope is from 1, at random points between real and generated images."""
    between = minidl.lerp(real, fake, minidl.rand(len(real), 1, 1, 1)).requires_grad_()
    (slope,) = minidl.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--data", help="a folder with Fashion-MNIST's files")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--output", default="dcgan.png")
    options = parser.parse_args(arguments)
    minidl.set_backend(options.backend)
    minidl.manual_seed(0)

    data = load_images(options.data)
    print(f"Data: {data.name}")
    images = minidl.tensor(data.train_images[:, None])
    generator, critic = build_generator(options.width), build_critic(options.width)
    generator_optimizer, critic_optimizer = (
        minidl.optim.Adam(network.parameters(), lr=1e-3, betas=(0.5, 0.9)) for network in (generator, critic)
    )

    def generate(count):
        return generator(minidl.randn(count, LATENT, 1, 1))

    @minidl.compile
    def train_step():
        for _ in range(CRITIC_STEPS):
            real = images[minidl.randint(len(images), (options.batch_size,))] / 127.5 - 1
            fake = generate(options.batch_size).detach()
            distance = critic(real).mean() - critic(fake).mean()
            critic_optimizer.zero_grad()
            (PENALTY * gradient_penalty(critic, real, fake) - distance).backward()
            critic_optimizer.step()
        generator_optimizer.zero_grad()
        (-critic(generate(options.batch_size)).mean()).backward()
        generator_optimizer.step()
        return distance.detach()

    for step in (progress := trange(options.steps)):
        distance = train_step()
        if step % 20 == 0:
            progress.set_postfix(distance=distance.item())

    generator.eval()
    with minidl.no_grad():
        save_image((generate(GRID * GRID) + 1) / 2, options.output, nrow=GRID, padding=0)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
