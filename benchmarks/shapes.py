"""Convolution layers to time, traced out of a timm model."""

from minidl.core.geometry import conv_geometry
from minidl_cupy.benchmark.table import Layer


def model_layers(model_name: str, batches: list[int]) -> list[Layer]:
    """Each distinct convolution of the model, on a 224 x 224 image."""
    import timm
    import torch

    seen = {}

    def record(conv, inputs):
        options = (conv.stride, conv.padding, conv.dilation, conv.groups)
        seen.setdefault((tuple(inputs[0].shape[1:]), tuple(conv.weight.shape), options), names[conv])

    model = timm.create_model(model_name).eval()
    names = {module: name for name, module in model.named_modules() if isinstance(module, torch.nn.Conv2d)}
    for conv in names:
        conv.register_forward_pre_hook(record)
    with torch.no_grad():
        model(torch.zeros(1, 3, 224, 224))
    return [
        Layer(f"{model_name} at {batch}", name, conv_geometry(name, (batch, *image), weight, *options))
        for batch in batches
        for (image, weight, options), name in seen.items()
    ]
