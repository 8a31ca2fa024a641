"""Trains a ResNet-18, and carries on from its checkpoint if there is one: stop it whenever you like.

--data is a folder with CIFAR-10's binary version, or with one subfolder of pictures for each class. Without it, the
data is Fashion-MNIST.
"""

import argparse
from pathlib import Path

import numpy as np
from fashion_data import load_images
from PIL import Image, ImageOps
from tqdm import tqdm

import minidl
import minidl.nn.functional as F
from minidl import nn
from minidl.utils.data import DataLoader, TensorDataset, random_crop, random_flip


def conv(in_channels, out_channels, size, stride=1):
    return nn.Conv2d(in_channels, out_channels, size, stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, in_channels, channels, stride=1):
        super().__init__()
        self.conv1, self.bn1 = conv(in_channels, channels, 3, stride), nn.BatchNorm2d(channels)
        self.conv2, self.bn2 = conv(channels, channels, 3), nn.BatchNorm2d(channels)
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(conv(in_channels, channels, 1, stride), nn.BatchNorm2d(channels))

    def forward(self, x):
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(residual + self.downsample(x))


class ResNet18(nn.Module):
    """With the usual layer names, so that published weights load. Small images skip the first two halvings."""

    def __init__(self, in_channels=3, classes=1000, width=64, small_images=False):
        super().__init__()
        self.conv1 = conv(in_channels, width, 3) if small_images else conv(in_channels, width, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.Identity() if small_images else nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = nn.Sequential(Block(width, width), Block(width, width))
        self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(channels // 2, channels, stride=2), Block(channels, channels))
            for channels in (2 * width, 4 * width, 8 * width)
        )
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, x):
        x = self.maxpool(F.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def read_cifar(paths):
    rows = np.concatenate([np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32) for path in paths])
    return rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0].astype(np.int64)


def read_data(folder):
    """The training set and the test set, each as uint8 images [N, C, H, W] and labels [N]."""
    if folder is None:
        data = load_images()
        print(f"Data: {data.name}")
        return (data.train_images[:, None], data.train_labels), (data.test_images[:, None], data.test_labels)
    if (folder / "test_batch.bin").exists():
        return read_cifar(sorted(folder.glob("data_batch_*.bin"))), read_cifar([folder / "test_batch.bin"])
    paths = sorted(path for path in folder.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        raise SystemExit(f"{folder} has neither CIFAR-10's .bin files nor subfolders of JPEG or PNG pictures")
    images = np.stack([ImageOps.fit(Image.open(path).convert("RGB"), (32, 32)) for path in paths]).transpose(0, 3, 1, 2)
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    test = np.arange(len(paths)) % 5 == 0
    return (images[~test], labels[~test]), (images[test], labels[test])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--checkpoint", type=Path, default=Path("resnet.safetensors"))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=128)
    options = parser.parse_args(arguments)
    minidl.set_backend(options.backend)
    minidl.manual_seed(0)

    train_set, test_set = (TensorDataset(*map(minidl.tensor, part)) for part in read_data(options.data))
    batches = DataLoader(train_set, min(options.batch_size, len(train_set)), shuffle=True, drop_last=True)
    images, labels = train_set.tensors
    model = ResNet18(images.shape[1], int(labels.max()) + 1, options.width, small_images=True)
    optimizer = minidl.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    schedule = minidl.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, options.epochs * len(batches))
    parts, first_epoch = {"model": model, "optimizer": optimizer, "schedule": schedule}, 0
    if options.checkpoint.exists():
        saved = minidl.load(options.checkpoint)
        if saved["schedule"]["total_steps"] != schedule.total_steps:
            parser.error(f"{options.checkpoint} is from a run of another length; remove it, or name another checkpoint")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        minidl.set_rng_state(saved["random"])
        first_epoch = saved["epoch"]
        print(f"Resuming after epoch {first_epoch} of {options.epochs}")

    def logits_of(images):
        with minidl.autocast("cuda", minidl.bfloat16):
            return model(images / 64 - 1.5).float()

    @minidl.compile
    def train_step(images, labels):
        optimizer.zero_grad()
        F.cross_entropy(logits_of(random_crop(random_flip(images), padding=2)), labels).backward()
        optimizer.step()

    for epoch in range(first_epoch + 1, options.epochs + 1):
        model.train()
        for images, labels in tqdm(batches, desc=f"Epoch {epoch}", leave=False):
            train_step(images, labels)
            schedule.step()
        model.eval()
        with minidl.no_grad():
            right = sum((logits_of(x).argmax(1) == y).sum() for x, y in DataLoader(test_set, options.batch_size))
        state = {name: part.state_dict() for name, part in parts.items()}
        minidl.save({**state, "random": minidl.get_rng_state(), "epoch": epoch}, options.checkpoint)
        print(f"Epoch {epoch}: test accuracy {right.item() / len(test_set):.2%}")


if __name__ == "__main__":
    main()
