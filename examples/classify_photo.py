"""Classifies a photo with a ResNet-18 that was trained on ImageNet in PyTorch. The weights are downloaded once."""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from resnet import ResNet18
from skimage.data import chelsea

import minidl

MODEL = "timm/resnet18.a1_in1k"
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LONGEST_SIDE = 512


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="the default is scikit-image's cat, Chelsea")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--weights", help=f"a safetensors file to use in place of {MODEL}")
    options = parser.parse_args(arguments)
    minidl.set_backend(options.backend)

    model = ResNet18().eval()
    model.load_state_dict(minidl.load(options.weights or hf_hub_download(MODEL, "model.safetensors")))

    photo = Image.open(options.photo).convert("RGB") if options.photo else Image.fromarray(chelsea())
    photo.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    pixels = (minidl.tensor(np.array(photo)) / 255 - minidl.tensor(MEAN)) / minidl.tensor(DEVIATION)
    with minidl.inference_mode():
        logits = model(pixels.permute(2, 0, 1)[None])[0]

    probabilities = logits.softmax(0)
    for number in logits.topk(3).indices.tolist():
        print(f"ImageNet class {number}: logit {logits[number]:.4f}, probability {probabilities[number]:.1%}")


if __name__ == "__main__":
    main()
