"""Fine-tunes a pretrained timm model in plain PyTorch. One line is ours: `torch.compile(model, backend="minidl")`.

It learns Fashion-MNIST, or the pictures in a folder that has a subfolder for each class.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from fashion_data import load_images
from PIL import Image, ImageOps


def read_folder(folder, size):
    """Every fifth picture is kept for testing."""
    classes = sorted(path for path in Path(folder).iterdir() if path.is_dir())
    suffixes = Image.registered_extensions()
    files = [(file, label) for label, path in enumerate(classes) for file in sorted(path.iterdir())]
    files = [(file, label) for file, label in files if file.suffix.lower() in suffixes]
    if len(classes) < 2 or len(files) < 5:
        raise SystemExit(f"{folder} needs a subfolder for each of 2 or more classes, and 5 or more pictures in all")
    images = np.stack([ImageOps.fit(Image.open(file).convert("RGB"), (size, size)) for file, _ in files])
    images, labels = images.transpose(0, 3, 1, 2), np.array([label for _, label in files])
    test = np.arange(len(labels)) % 5 == 0
    return len(classes), images[~test], labels[~test], images[test], labels[test]


def read_fashion():
    data = load_images()
    print(data.name)
    return len(data.classes), data.train_images[:, None], data.train_labels, data.test_images[:, None], data.test_labels


def main(arguments=None):
    on_card = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="of pictures; the default is Fashion-MNIST")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=128 if on_card else 64, help="pictures are resized to it")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=128 if on_card else 32)
    parser.add_argument("--limit", type=int, default=None if on_card else 640, help="most pictures to train or test on")
    parser.add_argument("--lr", type=float, default=2e-3)
    options = parser.parse_args(arguments)
    device = "cuda" if on_card else "cpu"
    torch.manual_seed(0)

    class_count, *arrays = read_folder(options.folder, options.size) if options.folder else read_fashion()
    train_images, train_labels, test_images, test_labels = (torch.from_numpy(array).to(device) for array in arrays)
    train_rows, test_rows = (torch.randperm(len(labels))[: options.limit] for labels in (train_labels, test_labels))

    model = timm.create_model(options.model, pretrained=True, num_classes=class_count)
    mean, std = (torch.tensor(model.pretrained_cfg[key], device=device)[:, None, None] for key in ("mean", "std"))
    model = model.to(device, memory_format=torch.channels_last)
    compiled = torch.compile(model, backend="minidl")

    def logits(images):
        pixels = (F.interpolate(images / 255, options.size, mode="bilinear") - mean) / std
        with torch.autocast(device, torch.bfloat16, enabled=on_card):
            return compiled(pixels.contiguous(memory_format=torch.channels_last)).float()

    batch_size = min(options.batch_size, len(train_rows))
    steps = len(train_rows) // batch_size
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, fused=True)
    total = options.epochs * steps
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: math.sin(math.pi * (step + 0.5) / total))

    for epoch in range(1, options.epochs + 1):
        model.train()
        loss_sum = 0.0
        for rows in train_rows[torch.randperm(len(train_rows))].to(device).split(batch_size)[:steps]:
            loss = F.cross_entropy(logits(train_images[rows]), train_labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            loss_sum += loss.detach()

        model.eval()
        with torch.no_grad():
            batches = test_rows.to(device).split(batch_size)
            right = sum((logits(test_images[rows]).argmax(1) == test_labels[rows]).sum() for rows in batches)
        print(f"Epoch {epoch}: loss {loss_sum / steps:.3f}, test accuracy {right / len(test_rows):.1%}")


if __name__ == "__main__":
    main()
