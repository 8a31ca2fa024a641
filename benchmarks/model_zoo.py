"""Models with random weights: a small member of each family to check, and twelve at their full size to time."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import functional as F

from benchmarks.own_models import BOX_SIDES, NOISE_LEVELS, Detector, DiffusionUNet
from benchmarks.vision import timm, torchvision

CLASSES = 16
DETECTED_CLASSES = 80
SHALLOW = (1, 1, 1, 1)  # blocks in each stage, for models that take long to trace and only repeat themselves


class Model(NamedTuple):
    build: Callable[[], torch.nn.Module]
    side: int  # of its images
    task: Literal["classifier", "segmentation", "detection", "video", "denoising", "cells"] = "classifier"
    frames: int = 4  # of a video
    batch: int = 128  # in which it is trained, when it is timed

    def inputs(self, batch: int) -> tuple[Any, ...]:
        """Random ones, on the CPU. Around 0, the first batch norm's means would be sums that cancel.

        Each has a colour of its own, or a batch norm after a global pool would magnify little but rounding errors.
        """
        frames = (self.frames,) * (self.task == "video")
        colours = torch.normal(0.5, 0.5, (batch, 3, *(1,) * len(frames), 1, 1))
        images = torch.randn(batch, 3, *frames, self.side, self.side) + colours
        if self.task == "denoising":
            return images, torch.randint(NOISE_LEVELS, (batch,))
        if self.task != "detection":
            return (images,)
        corners = torch.rand(batch, 2, 2, 2).cumsum(2).add(torch.tensor([[0.0], [0.5]])).flatten(2) * self.side / 2.5
        targets = [{"boxes": boxes, "labels": torch.randint(1, CLASSES, (2,))} for boxes in corners]
        return list(images.sigmoid()), targets

    def target(self, batch: int) -> torch.Tensor:
        """A random one for `loss`."""
        if self.task == "denoising":
            return torch.randn(batch, 3, self.side, self.side)
        if self.task == "cells":
            cells = sum((self.side // stride) ** 2 for stride in (8, 16, 32))
            return torch.rand(batch, BOX_SIDES + DETECTED_CLASSES, cells)
        return torch.randint(CLASSES, (batch, *(self.side,) * 2 * (self.task == "segmentation")))


def prediction(output: Any) -> torch.Tensor:
    return output["out"] if isinstance(output, dict) else output


def loss(output: Any, target: torch.Tensor) -> torch.Tensor:
    return (F.mse_loss if target.is_floating_point() else F.cross_entropy)(prediction(output), target)


def _timm(name: str, side: int = 64, **options: Any) -> dict[str, Model]:
    return {name: Model(partial(timm.create_model, name, num_classes=CLASSES, **options), side)}


def _sized(name: str, side: int = 64, **options: Any) -> dict[str, Model]:
    """For a model whose parameters depend on the size of its images."""
    return _timm(name, side, img_size=side, **options)


def _torchvision(name: str, side: int = 64, task: Any = "classifier", **options: Any) -> dict[str, Model]:
    if task in ("segmentation", "detection"):
        options["weights_backbone"] = None
    return {name: Model(partial(torchvision.models.get_model, name, num_classes=CLASSES, **options), side, task)}


# In the order of running: forty with the slowest first, and then more, which a short run may not reach.
MODELS: dict[str, Model] = {
    **_torchvision("retinanet_resnet50_fpn", 128, "detection", min_size=128, max_size=128),
    **_torchvision("lraspp_mobilenet_v3_large", 64, "segmentation"),
    **_torchvision("mobilenet_v3_small"),
    **_torchvision("deeplabv3_mobilenet_v3_large", 64, "segmentation"),
    **_torchvision("googlenet", init_weights=True),
    **_timm("ghostnet_050"),
    **_timm("mobilevit_xxs"),
    **_timm("edgenext_xx_small"),
    **_sized("maxvit_pico_rw_256", depths=SHALLOW),
    **_timm("convnext_atto"),
    **_torchvision("resnet18"),
    **_torchvision("r3d_18", 32, "video"),
    **_sized("vit_tiny_patch16_224", depth=3),
    **_sized("swin_tiny_patch4_window7_224", 56, depths=(2, 2), num_heads=(3, 6)),
    **_timm("test_nfnet"),
    **_torchvision("shufflenet_v2_x0_5"),
    **_timm("regnety_002"),
    **_torchvision("mobilenet_v2"),
    **_timm("test_efficientnet_gn"),
    **_timm("resnest14d"),
    **_timm("skresnet18"),
    **_timm("resnext26ts"),
    **_sized("levit_128s", depth=(1, 1, 1)),
    **_timm("pvt_v2_b0", depths=SHALLOW),
    **_timm("tf_mobilenetv3_small_minimal_100"),
    **_torchvision("r2plus1d_18", 32, "video"),
    **_timm("ese_vovnet19b_dw"),
    **_timm("cs3darknet_focus_s"),
    **_timm("poolformer_s12"),
    **_timm("convnextv2_atto", depths=SHALLOW),
    **_timm("inception_next_atto", depths=SHALLOW),
    **_sized("mixer_s32_224"),
    **_sized("eva02_tiny_patch14_224", 56, depth=3),
    **_timm("densenet121", block_config=(2, 3, 3, 2)),
    **_timm("resnetblur18"),
    **_timm("resnetv2_18"),
    **_timm("res2net50_48w_2s", layers=SHALLOW),
    **_torchvision("squeezenet1_1"),
    **_torchvision("alexnet", 96),
    **_torchvision("vgg11_bn", 32),
    **_timm("ecaresnet26t"),
    **_timm("repvgg_a0"),
    **_torchvision("mnasnet0_5"),
    **_torchvision("fcn_resnet50", 32, "segmentation"),
    **_torchvision("efficientnet_b0"),
    **_timm("dla46_c"),
    **_torchvision("fcos_resnet50_fpn", 128, "detection", min_size=128, max_size=128),
    **_timm("xception41"),
    **_timm("convnextv2_nano", depths=SHALLOW),
    **_timm("tf_efficientnetv2_s"),
    **_timm("regnetz_c16"),
    **_timm("dla34"),
    **_timm("ghostnet_100"),
    **_sized("coatnet_0_rw_224", depths=(1, 1, 2, 1)),
    **_sized("deit_base_patch16_224", depth=2),
    **_torchvision("deeplabv3_resnet50", 32, "segmentation"),
    "diffusion_unet": Model(partial(DiffusionUNet, (64, 64, 128), 1), 16, "denoising"),
    "detector": Model(partial(Detector, 8, classes=DETECTED_CLASSES), 64, "cells"),
}


def published(name: str) -> Model:
    """One of timm's models, or else of torchvision's, as it comes and at the size that it was made for."""
    if timm.is_model(name):
        config = timm.get_pretrained_cfg(name)
        return Model(partial(timm.create_model, name), config.input_size[-1] if config else 224)
    models = torchvision.models
    if name in models.list_models(models.segmentation):
        return Model(partial(models.get_model, name, weights_backbone=None), 512, "segmentation", batch=8)
    if name in models.list_models(models.video):
        return Model(partial(models.get_model, name), 112, "video", frames=16, batch=16)
    if name in models.list_models(models):
        return Model(partial(models.get_model, name), 224)
    raise ValueError(f"{name!r} is no model of timm's, and no classifier, video or segmentation model of torchvision's")


_PUBLISHED = """
    tf_efficientnetv2_s regnetz_c16 ghostnet_100 coatnet_0_rw_224 swin_tiny_patch4_window7_224 deeplabv3_resnet50
    convnextv2_nano dla34 deit_base_patch16_224 r2plus1d_18
"""
# Each has a small version in MODELS, under the same name.
RACED: dict[str, Model] = {
    "diffusion_unet": Model(DiffusionUNet, 64, "denoising", batch=32),
    "detector": Model(partial(Detector, classes=DETECTED_CLASSES), 640, "cells", batch=32),
    **{name: published(name) for name in _PUBLISHED.split()},
}


def full_size(name: str) -> Model:
    return RACED.get(name) or published(name)
