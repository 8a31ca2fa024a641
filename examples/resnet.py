"""Trains a ResNet-18, and carries on from its checkpoint if there is one: stop it whenever you like.

--data is a folder with CIFAR-10 in either version, or with one subfolder of pictures for each class. Without it, the
data is Fashion-MNIST.
"""

import argparse
from pathlib import Path

import numpy as np
from fashion_data import load_images
from tqdm import tqdm

import minidl
import minidl.nn.functional as F
from minidl import nn
from minidl.utils.data import DataLoader, TensorDataset, random_crop, random_flip
from minidl.vision import datasets, models, transforms

SIZE = 32  # of the user's pictures


def build_model(in_channels, classes, width):
    """A ResNet-18 for small images, which skips the first two halvings."""
    model = models.resnet18(num_classes=classes, width=width)
    model.conv1, model.maxpool = nn.Conv2d(in_channels, width, 3, padding=1, bias=False), nn.Identity()
    return model


def read_data(folder):
    """The training set and the test set, each as uint8 images [N, C, H, W] and labels [N]."""
    if folder is None:
        data = load_images()
        print(f"Data: {data.name}")
        return (data.train_images[:, None], data.train_labels), (data.test_images[:, None], data.test_labels)
    if any(folder.glob("test_batch*")) or any(folder.glob("cifar-10-batches-*")):
        parts = (datasets.CIFAR10(folder, train) for train in (True, False))
        return [(part.data.transpose(0, 3, 1, 2), part.targets) for part in parts]
    shrink = transforms.Compose([transforms.Resize(SIZE), transforms.CenterCrop(SIZE)])
    pictures = datasets.ImageFolder(folder, shrink, allow_empty=True)
    if not pictures:
        raise SystemExit(f"{folder} has neither CIFAR-10's files nor subfolders of pictures")
    images, labels = np.stack([image for image, _ in pictures]).transpose(0, 3, 1, 2), np.array(pictures.targets)
    test = np.arange(len(pictures)) % 5 == 0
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
    model = build_model(images.shape[1], int(labels.max()) + 1, options.width)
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
