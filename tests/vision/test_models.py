import numpy as np
import pytest
import torch
from PIL import Image
from skimage.data import chelsea

import minidl
from minidl.vision import models
from minidl.vision.models import weights as hub
from minidl.vision.ops import stochastic_depth
from tests.nn.oracle import assert_close, compare_modules, normal
from tests.tracing.twins import is_replayed
from tests.vision.oracle import torchvision


def small_convnext(library):
    stages = [library.convnext.CNBlockConfig(*stage) for stage in ((4, 8, 2), (8, None, 1))]
    return library.ConvNeXt(stages, layer_scale=0.5, num_classes=5)


def small_resnext(library):
    class Narrow(library.resnet.Bottleneck):
        expansion = 1

    return library.ResNet(Narrow, [1, 1, 2, 1], 5, True, 2, 1, [False, True, False])


SMALL = {
    "resnext": small_resnext,
    "convnext": small_convnext,
    "mobilenet_v2": lambda library: library.MobileNetV2(5, 0.3, [[1, 16, 1, 1], [3, 24, 2, 2]], dropout=0),
    "mobilenet_v3": lambda library: library.mobilenet_v3_small(num_classes=5, width_mult=0.2, dropout=0),
    "vit": lambda library: library.VisionTransformer(32, 8, 2, 2, 8, 12, num_classes=5, representation_size=6),
}


@pytest.fixture
def unfilled():
    with minidl.nn.init.without_draws():
        yield


ONE_OF_EACH_KIND = (
    "resnet18",
    "resnext50_32x4d",
    "vgg11_bn",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "convnext_tiny",
    "vit_b_32",
)
SETTINGS = ("kernel_size", "stride", "padding", "dilation", "groups", "eps", "momentum", "p", "num_heads")


def layers(model):
    """Each module's kind and settings. Attention keeps other attributes, and containers have other names."""
    leaves = [(name, part) for name, part in model.named_modules() if not list(part.children())]
    return [
        (
            name,
            type(part).__name__.removeprefix("NonDynamicallyQuantizable"),
            [getattr(part, key, 0) for key in SETTINGS],
        )
        for name, part in leaves
    ]


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_model_has_torchvisions_layers_keys_and_shapes(name, unfilled):
    with torch.device("meta"):
        theirs = torchvision.models.get_model(name)
    ours = models.get_model(name)
    shapes = [[(key, tuple(value.shape)) for key, value in model.state_dict().items()] for model in (ours, theirs)]
    assert shapes[0] == shapes[1]
    assert dict((name, rest) for name, *rest in layers(ours)) == dict((name, rest) for name, *rest in layers(theirs))
    assert [name for name, _ in ours.named_children()] == [name for name, _ in theirs.named_children()]


@pytest.mark.parametrize("name", models.list_models())
def test_a_name_of_torchvisions_never_stands_for_other_weights(name):
    ours, theirs = models.get_model_weights(name), torchvision.models.get_model_weights(name)
    assert ours.DEFAULT.name == theirs.DEFAULT.name
    for member in ours:
        if member.name in theirs.__members__:
            tag = {"IMAGENET1K_V1": "tv_in1k", "IMAGENET1K_V2": "tv2_in1k"}[member.name]
            assert member.value.repository in (None, f"timm/{name}.{tag}")
            mine, wanted = member.transforms(), theirs[member.name].transforms()
            assert ([mine.resize_size], [mine.crop_size]) == (wanted.resize_size, wanted.crop_size)
            assert (list(mine.mean), list(mine.std)) == (wanted.mean, wanted.std)
            assert mine.interpolation == wanted.interpolation.value
        else:
            assert member.value.repository.endswith(f".{member.name.lower()}")


@pytest.mark.parametrize("build", SMALL.values(), ids=SMALL)
def test_a_small_model_gives_torchvisions_outputs_gradients_and_statistics(build, monkeypatch):
    # PyTorch's own slope is 1 / 6 in float32, whatever the dtype.
    monkeypatch.setattr(torch.nn.Hardsigmoid, "forward", lambda self, x: (x + 3).clamp(0, 6) / 6)
    compare_modules(lambda nn: build(models if nn is minidl.nn else torchvision.models), normal(4, 3, 32, 32))


@pytest.mark.parametrize("build", SMALL.values(), ids=SMALL)
def test_a_model_starts_with_torchvisions_spread(build):
    minidl.manual_seed(0), torch.manual_seed(0)
    theirs = build(torchvision.models).state_dict()
    for key, value in build(models).state_dict().items():
        ours, wanted = (np.sqrt(np.mean(np.square(tensor.numpy()))) for tensor in (value, theirs[key]))
        assert ours == pytest.approx(wanted, rel=4 / np.sqrt(value.numel())), key  # four standard errors


@pytest.mark.parametrize("name", ["convnext", "mobilenet_v2", "vit"])
def test_a_compiled_model_is_replayed(name):
    model = SMALL[name](models)
    step = minidl.compile(lambda x: model(x).sum().backward())
    for _ in range(4):
        step(minidl.ones(2, 3, 32, 32))
    assert is_replayed(step), minidl.tracing.explain(step)


def test_the_transformer_loads_the_keys_of_torchvisions_published_files():
    source, target = SMALL["vit"](models), SMALL["vit"](models)
    state = source.state_dict()
    target.load_state_dict(
        {k.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): state[k] for k in state}
    )
    assert all(minidl.equal(value, state[key]) for key, value in target.state_dict().items())


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("mobilenet_v2", "RA_IN1K"),
        ("convnext_tiny", "FB_IN1K"),
        ("vit_b_16", "AUGREG_IN21K_FT_IN1K"),
        ("vgg11", "DEFAULT"),
    ],
)
def test_timms_keys_are_renamed_to_ours(name, source, unfilled):
    import timm

    with torch.device("meta"):
        theirs = timm.create_model(models.get_model_weights(name)[source].value.repository.removeprefix("timm/"))
    renaming = getattr(models, name)._renaming
    renamed = [(hub._renamed(key, renaming), value.numel()) for key, value in theirs.state_dict().items()]
    ours = [(key, value.numel()) for key, value in models.get_model(name).state_dict().items()]
    assert sorted(renamed) == sorted(ours)
    assert [key for key, _ in renamed if "embedding" not in key] == [key for key, _ in ours if "embedding" not in key]


def test_pretrained_weights_give_torchvisions_logits_on_a_photo():
    try:
        ours, categories = models.resnet18(weights="A1_IN1K").eval(), models.ResNet18_Weights.A1_IN1K.meta["categories"]
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    theirs = torchvision.models.resnet18().eval()
    theirs.load_state_dict({key: torch.tensor(value.numpy()) for key, value in ours.state_dict().items()})
    photo, preset = Image.fromarray(chelsea()), torchvision.models.ResNet18_Weights.DEFAULT
    prepare = preset.transforms(resize_size=235, interpolation=torchvision.transforms.InterpolationMode.BICUBIC)
    logits = ours(models.ResNet18_Weights.A1_IN1K.transforms()(photo)[None])
    assert_close(logits, theirs(prepare(photo)[None]), 20 * np.sqrt(4608) * 2.0**-24)  # 20 layers, and the longest sum
    assert categories == preset.meta["categories"] and "cat" in categories[logits.argmax().item()]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: models.convnext_tiny(weights="DEFAULT"), r"does not have torchvision's .*weights='FB_IN1K' is timm/"),
        (lambda: models.mobilenet_v3_small(pretrained=True), r"IMAGENET1K_V1\. Download its \.pth"),
        (lambda: models.resnet18(weights="IMAGENET1K_V2"), "IMAGENET1K_V1, A1_IN1K, DEFAULT, got 'IMAGENET1K_V2'"),
        (lambda: models.resnet18(weights=models.ResNet50_Weights.DEFAULT), "one of ResNet18_Weights"),
        (lambda: models.resnet18(weights="DEFAULT", num_classes=10), "replace the last layer"),
        (lambda: models.get_model("alexnet"), "use one of convnext_base"),
    ],
)
def test_weights_that_cannot_be_had_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_stochastic_depth_drops_whole_samples_and_keeps_the_mean():
    minidl.manual_seed(0)
    rows = stochastic_depth(minidl.ones(4000, 3), 0.75, "row")
    assert {tuple(row) for row in rows.tolist()} == {(0, 0, 0), (4, 4, 4)}
    assert abs(rows.mean().item() - 1) < 4 * np.sqrt(3 / 4000)
    assert stochastic_depth(minidl.ones(50, 3), 0.5, "batch").unique().numel() == 1
    assert stochastic_depth(rows, 0.5, "row", training=False) is rows
