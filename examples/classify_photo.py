"""Classifies a photo with a ResNet-18 that was trained on ImageNet in PyTorch. The weights are downloaded once."""

import argparse

from PIL import Image
from skimage.data import chelsea

import minidl
from minidl.vision import models, transforms

WEIGHTS = models.ResNet18_Weights.A1_IN1K
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LONGEST_SIDE = 512


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="the default is scikit-image's cat, Chelsea")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--weights", help=f"a file to use in place of {WEIGHTS.value.repository}")
    options = parser.parse_args(arguments)
    minidl.set_backend(options.backend)

    model = models.resnet18(weights=None if options.weights else WEIGHTS).eval()
    if options.weights:
        model.load_state_dict(minidl.load(options.weights))

    photo = Image.open(options.photo).convert("RGB") if options.photo else Image.fromarray(chelsea())
    photo.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    prepare = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)])
    with minidl.inference_mode():
        logits = model(prepare(photo)[None])[0]

    probabilities = logits.softmax(0)
    for number in logits.topk(3).indices.tolist():
        print(f"ImageNet class {number}: logit {logits[number]:.4f}, probability {probabilities[number]:.1%}")


if __name__ == "__main__":
    main()
