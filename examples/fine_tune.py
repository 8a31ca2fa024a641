"""Fine-tunes a pretrained ResNet-50 on a folder of images, exports it to ONNX, and runs that in ONNX Runtime.

The folder has one subfolder for each class. Without one, the classes are crops of two photos from scikit-learn.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from sklearn.datasets import load_sample_images
from tqdm import tqdm

import minidl
import minidl.nn.functional as F
from minidl import nn
from minidl.utils.data import DataLoader, Subset
from minidl.vision import datasets, models, transforms

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HELD_OUT = 5  # every fifth image
BODY_LEARNING_RATE, HEAD_LEARNING_RATE = 1e-4, 1e-2


def write_sample_folder(folder):
    photos, crop = load_sample_images(), transforms.Compose([transforms.ToPILImage(), transforms.RandomCrop(256)])
    for path, photo in zip(photos.filenames, photos.images, strict=True):
        (subfolder := Path(folder, Path(path).stem)).mkdir()
        for number in range(10):
            crop(photo).save(subfolder / f"{number}.jpg")
    return folder


def pretrained(weights):
    """By the weights' name, or from a .pth or safetensors file with torchvision's keys."""
    if not Path(weights).is_file():
        return models.resnet50(weights=weights)
    model = models.resnet50()
    model.load_state_dict(minidl.load(weights))
    return model


def split(folder, size):
    """The class names, the training images with augmentation, and the held-out ones without."""

    def images(*steps):
        to_input = transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)
        return datasets.ImageFolder(folder, transforms.Compose([*steps, *to_input]))

    varied = images(transforms.RandomResizedCrop(size, scale=(0.3, 1)), transforms.RandomHorizontalFlip())
    plain = images(transforms.Resize(size * 8 // 7), transforms.CenterCrop(size))
    if len(plain) < 2:
        raise SystemExit(f"{folder} needs at least two images, since one is held out")
    numbers = range(len(plain))
    return plain.classes, Subset(varied, [at for at in numbers if at % HELD_OUT]), Subset(plain, numbers[::HELD_OUT])


def fit(model, batches, epochs):
    head = list(model.fc.parameters())
    body = [parameter for name, parameter in model.named_parameters() if not name.startswith("fc.")]
    optimizer = minidl.optim.AdamW([{"params": body}, {"params": head, "lr": HEAD_LEARNING_RATE}], BODY_LEARNING_RATE)
    model.eval()  # batch norm keeps ImageNet's statistics, which a few small batches would only spoil

    @minidl.compile
    def train_step(images, labels):
        optimizer.zero_grad()
        with minidl.autocast("cuda", minidl.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for epoch in range(1, epochs + 1):
        losses = [train_step(images, labels) for images, labels in tqdm(batches, leave=False)]
        print(f"Epoch {epoch}: loss {minidl.stack(losses).mean():.4f}")


def compare(model, path, batches):
    session, rows = onnxruntime.InferenceSession(path), []
    for images, labels in batches:
        with minidl.no_grad():
            ours = model(images).cpu().numpy()
        (theirs,) = session.run(["logits"], {"images": images.cpu().numpy()})
        rows.append((ours, theirs, labels.cpu().numpy()))
    ours, theirs, labels = map(np.concatenate, zip(*rows, strict=True))
    for name, logits in (("minidl", ours), ("ONNX Runtime", theirs)):
        print(f"{name}: {(logits.argmax(1) == labels).mean():.1%} of {len(labels)} held-out images")
    print(f"The logits differ by at most {np.abs(ours - theirs).max():.1e}, and reach {np.abs(ours).max():.1f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--backend", default="auto")
    parser.add_argument(
        "--weights", default="A1_IN1K", help="a name in ResNet50_Weights, or a .pth or safetensors file"
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--size", type=int, default=224, help="of the images that the model sees")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("fine_tuned.onnx"))
    options = parser.parse_args(arguments)
    if not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")
    minidl.set_backend(options.backend)
    minidl.manual_seed(0)

    with TemporaryDirectory() as temporary:
        classes, train_set, test_set = split(options.folder or write_sample_folder(temporary), options.size)
        model = pretrained(options.weights)
        model.fc = nn.Linear(model.fc.in_features, len(classes))
        fit(model, DataLoader(train_set, options.batch_size, shuffle=True, num_workers=options.workers), options.epochs)

        example, names = (
            minidl.zeros(1, 3, options.size, options.size),
            {"input_names": ["images"], "output_names": ["logits"]},
        )
        minidl.onnx.export(model, example, options.output, dynamic_axes={"images": {0: "batch"}}, **names)
        print(f"Saved {options.output}, whose classes are {', '.join(classes)}")
        compare(model, options.output, DataLoader(test_set, options.batch_size, num_workers=options.workers))


if __name__ == "__main__":
    main()
