"""Imports torchvision and timm, even beside a PyTorch that torchvision's compiled operators were not built for.

PyPI's torchvision needs a CUDA build of PyTorch for those. Without them its import fails, in describing two that
no model here calls.
"""

import sys

import torch

try:
    import torchvision
except RuntimeError as error:
    if "torchvision::nms" not in str(error):
        raise
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
        del sys.modules[name]
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    import torchvision

import timm

__all__ = ["timm", "torchvision"]
