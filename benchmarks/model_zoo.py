"""The timm and torchvision models of `benchmarks.models`: a small member of each family, with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from benchmarks.vision import timm, torchvision

CLASSES = 16
VIDEO_FRAMES = 4
SHALLOW = (1, 1, 1, 1)  # blocks in each stage, for models that take long to trace and only repeat themselves


class Model(NamedTuple):
    build: Callable[[], torch.nn.Module]
    side: int  # of its images
    task: Literal["classifier", "segmentation", "detection", "video"] = "classifier"

    def inputs(self, batch: int) -> tuple[Any, ...]:
        """Random ones, on the CPU. Around 0, the first batch norm's means would be sums that cancel."""
        frames = (VIDEO_FRAMES,) * (self.task == "video")
        images = torch.randn(batch, 3, *frames, self.side, self.side) + 0.5
        if self.task != "detection":
            return (images,)
        corners = torch.rand(batch, 2, 2, 2).cumsum(2).add(torch.tensor([[0.0], [0.5]])).flatten(2) * self.side / 2.5
        targets = [{"boxes": boxes, "labels": torch.randint(1, CLASSES, (2,))} for boxes in corners]
        return list(images.sigmoid()), targets


def _timm(name: str, side: int = 64, **options: Any) -> dict[str, Model]:
    return {name: Model(partial(timm.create_model, name, num_classes=CLASSES, **options), side)}


def _sized(name: str, side: int = 64, **options: Any) -> dict[str, Model]:
    """For a model whose parameters depend on the size of its images."""
    return _timm(name, side, img_size=side, **options)


def _torchvision(name: str, side: int = 64, task: Any = "classifier", **options: Any) -> dict[str, Model]:
    if task in ("segmentation", "detection"):
        options["weights_backbone"] = None
    return {name: Model(partial(torchvision.models.get_model, name, num_classes=CLASSES, **options), side, task)}


# In the order of running: forty with the slowest first, and then eight more, which a short run may not reach.
MODELS: dict[str, Model] = {
    **_torchvision("retinanet_resnet50_fpn", 128, "detection", min_size=128, max_size=128),
    **_torchvision("lraspp_mobilenet_v3_large", 64, "segmentation"),
    **_torchvision("mobilenet_v3_small"),
    **_torchvision("deeplabv3_mobilenet_v3_large", 64, "segmentation"),
    **_torchvision("googlenet", init_weights=True),
    **_timm("ghostnet_050", drop_rate=0.0),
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
}
