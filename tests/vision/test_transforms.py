import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import minidl
from minidl.vision import transforms as T
from minidl.vision.transforms import functional as F
from minidl.vision.utils import make_grid, save_image
from tests.nn.oracle import assert_close, normal
from tests.vision.oracle import torchvision

THEIR = torchvision.transforms
MODES = ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "I", "I;16", "F"]


def picture(mode="RGB", height=13, width=18):
    generator = np.random.default_rng(0)
    if mode in ("I", "I;16"):
        return Image.fromarray(generator.integers(2**16, size=(height, width), dtype=np.uint16)).convert(mode)
    return Image.fromarray(generator.integers(256, size=(height, width, 3), dtype=np.uint8)).convert(mode)


def assert_same(ours, theirs, tolerance=0):
    if isinstance(theirs, Image.Image):
        assert (ours.mode, ours.size, ours.tobytes()) == (theirs.mode, theirs.size, theirs.tobytes())
        assert ours.getpalette() == theirs.getpalette()
    else:
        assert_close(ours, theirs, tolerance)


def compare(function, image, tolerance=0):
    """`function(transforms, image)` under both libraries. An array stands for a tensor."""
    images = [library.tensor(image) if isinstance(image, np.ndarray) else image for library in (minidl, torch)]
    assert_same(function(T, images[0]), function(THEIR, images[1]), tolerance)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_becomes_torchvisions_tensor(mode):
    compare(lambda T, image: T.ToTensor()(image), picture(mode))
    if mode not in ("1", "I;16"):
        compare(lambda T, image: T.PILToTensor()(image), picture(mode))
    assert np.array_equal(F.pil_to_tensor(picture(mode)).numpy().transpose(1, 2, 0), np.atleast_3d(picture(mode)))
    compare(lambda T, image: T.ToPILImage()(T.ToTensor()(image)), picture(mode))


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 1), (4, 5, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_arrays_are_channels_last(shape, dtype):
    array = (np.abs(normal(*shape)) % 1 * (255 if dtype is np.uint8 else 1)).astype(dtype)
    assert_same(F.to_tensor(array), THEIR.ToTensor()(array))
    assert_same(F.to_pil_image(array), THEIR.ToPILImage()(array))


GEOMETRY = {
    "shorter side": lambda T, image: T.Resize(7)(image),
    "both sides": lambda T, image: T.Resize((20, 9), T.InterpolationMode.BICUBIC)(image),
    "longest side": lambda T, image: T.Resize([12], T.InterpolationMode.NEAREST, max_size=14)(image),
    "centre": lambda T, image: T.CenterCrop((8, 11))(image),
    "centre, larger": lambda T, image: T.CenterCrop((16, 23))(image),
    "outside": lambda T, image: T.functional.crop(image, -2, 10, 6, 12),
    "flips": lambda T, image: T.Compose([T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)])(image),
    "never": lambda T, image: T.RandomApply([T.Resize(3)], p=0)(image),
    "fill": lambda T, image: T.Pad((1, 2, 3, 4), fill=7)(image),
    "negative": lambda T, image: T.Pad((2, -3), fill=7)(image),
    **{
        mode: lambda T, image, mode=mode: T.Pad((3, -1, 2, 4), padding_mode=mode)(image)
        for mode in ("edge", "reflect", "symmetric")
    },
    "grey": lambda T, image: T.Compose([T.Grayscale(3), T.RandomGrayscale(1), T.Grayscale()])(image),
}


@pytest.mark.parametrize("function", GEOMETRY.values(), ids=GEOMETRY)
def test_a_transform_gives_torchvisions_pixels(function):
    for mode in ("L", "RGB", "RGBA", "F"):
        compare(function, picture(mode))
    compare(function, normal(2, 3, 13, 18), 1e-12)
    pixels = np.array(picture()).transpose(2, 0, 1)
    ours, theirs = function(T, minidl.tensor(pixels)), function(THEIR, torch.tensor(pixels))
    assert ours.dtype is minidl.uint8 and np.abs(ours.int().numpy() - theirs.numpy()).max() <= 1  # a tie in rounding


@given(*[st.integers(1, 40)] * 3)
def test_sizes_are_rounded_as_in_torchvision(height, width, size):
    compare(lambda T, image: T.CenterCrop(size)(image), picture("L", height, width))
    compare(lambda T, image: T.Resize(size, Image.BICUBIC)(image), picture("L", height, width))


def test_padding_keeps_a_palette():
    for mode in ("constant", "edge"):
        compare(lambda T, image, mode=mode: T.Pad(2, 5, mode)(image), picture("P"))


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_colours_and_rotation_are_torchvisions(mode):
    for setting, factor in {"brightness": 1.3, "contrast": 0.6, "saturation": 1.8, "hue": -0.23}.items():
        compare(lambda T, image, given={setting: (factor, factor)}: T.ColorJitter(**given)(image), picture(mode))
    compare(
        lambda T, image: T.RandomRotation((30, 30), T.InterpolationMode.BILINEAR, True, fill=9)(image), picture(mode)
    )


def test_normalizing_and_converting_are_torchvisions():
    compare(lambda T, image: T.Normalize([0.1, 0.2, 0.3], (2,))(image), normal(2, 3, 4, 5), 1e-15)
    compare(lambda T, image: T.Normalize(0.5, 0.25, inplace=True)(image), normal(1, 4, 5), 1e-15)
    levels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16)
    for route in (("float32", "uint8"), ("int16", "uint8"), ("float64", "int32", "int16", "float32")):
        ours, theirs = minidl.tensor(levels), torch.tensor(levels)
        for name in route:
            ours = T.ConvertImageDtype(getattr(minidl, name))(ours)
            assert_same(ours, theirs := THEIR.ConvertImageDtype(getattr(torch, name))(theirs))


def erased_box(T, library):
    holes = np.argwhere(T.RandomErasing(1, ratio=(1, 3))(library.ones(1, 20, 30)).numpy()[0] == 0)
    return (*holes.min(0), *np.ptp(holes, 0)) if len(holes) else (0,) * 4


DRAWS = {
    "resized crop": lambda T, _: T.RandomResizedCrop.get_params(picture("L", 30, 50), (0.08, 1), (0.75, 2)),
    "no box fits": lambda T, _: T.RandomResizedCrop.get_params(picture("L", 4, 50), (0.9, 1), (0.75, 2)),
    "crop": lambda T, _: T.RandomCrop.get_params(picture("L", 6, 9), (4, 4)),
    "padded crop": lambda T, _: np.array(T.RandomCrop((4, 3), 1, True)(Image.new("L", (2, 1), 1))).ravel(),
    "flip": lambda T, _: np.array(T.RandomHorizontalFlip(0.2)(picture("L", 1, 2)))[0],
    "choice": lambda T, _: [T.RandomChoice([abs, float], [3, 1])(-1)],
    "jitter": lambda T, _: np.array(T.ColorJitter(0.5, 0.5, 0.5, 0.2)(picture("RGB", 1, 2))).ravel(),
    "erasing": erased_box,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_random_transforms_follow_torchvisions_distributions(draw):
    minidl.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (np.array([draw(*pair) for _ in range(300)], float) for pair in ((T, minidl), (THEIR, torch)))
    for power in (1, 2):
        error = np.sqrt(((ours**power).var(0) + (theirs**power).var(0)) / 300)
        assert np.all(np.abs((ours**power).mean(0) - (theirs**power).mean(0)) <= 4.5 * error)


def test_a_seed_repeats_a_pipeline_and_so_do_its_copies():
    steps = T.Compose([T.RandomResizedCrop(8), T.RandomRotation(20), T.ToTensor(), T.RandomErasing(1, value="random")])
    results = []
    for pipeline in (steps, copy.deepcopy(steps), pickle.loads(pickle.dumps(steps))):
        minidl.manual_seed(3)
        results.append([pipeline(picture()).tolist() for _ in range(2)])
    assert results[0] == results[1] == results[2] and results[0][0] != results[0][1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: T.Normalize(0, 1)(picture()), "after ToTensor"),
        (lambda: T.ColorJitter(0.1)(minidl.ones(3, 2, 2)), "before ToTensor"),
        (lambda: T.Normalize([0] * 3, [1] * 3)(minidl.ones(1, 2, 2)), "needs 1 numbers"),
        (lambda: T.Normalize(0, [1, 0])(minidl.ones(2, 2, 2)), "std must not be 0"),
        (lambda: T.Resize(4)(np.ones((5, 5))), "PIL image or a tensor"),
        (lambda: T.RandomCrop(14)(picture()), "pad_if_needed"),
        (lambda: T.ColorJitter(hue=0.6), r"hue must give a range .* \[-0.5, 0.5\]"),
        (lambda: T.ToPILImage()(minidl.ones(5, 2, 2)), "1 to 4 channels"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


@pytest.mark.parametrize("shape", [(5, 3, 4, 6), (9, 1, 4, 6), (1, 3, 4, 6), (1, 4, 6), (4, 6)])
@pytest.mark.parametrize(
    "options",
    [{}, {"nrow": 2, "padding": 1, "pad_value": 0.5}, {"normalize": True, "padding": 0}]
    + [{"normalize": True, **extra} for extra in ({"scale_each": True}, {"value_range": (-1, 1)})],
)
def test_a_grid_and_its_file_are_torchvisions(shape, options, backend):
    ours, theirs = minidl.tensor(normal(*shape), requires_grad=True), torch.tensor(normal(*shape))
    assert_close(make_grid(ours, **options), torchvision.utils.make_grid(theirs, **options))
    files = io.BytesIO(), io.BytesIO()
    save_image(list(ours) if len(shape) == 4 else ours, files[0], "png", **options)
    torchvision.utils.save_image(theirs, files[1], "png", **options)
    assert files[0].getvalue() == files[1].getvalue()
    assert np.array_equal(ours.detach().cpu().numpy(), normal(*shape))
