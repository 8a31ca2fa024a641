"""Every gradient of whole networks at a training batch size: compiled, eager and PyTorch's, against float64."""

import numpy as np
import pytest

import minidl
from minidl.core.dtypes import bfloat16, float32
from minidl.core.registry import use_backend
from minidl.testing.tolerances import TF32_EPSILON, epsilon
from tests.minidl_cupy.kernels.conv.fused import on_host, replayed

CLASSES = 16
# How much further from float64 than PyTorch a gradient may be. Equally good roundings differ by chance, and most where
# a gradient has few cells.
LEEWAY = 3


def residual(nn):
    layers = {
        "stem": nn.Conv2d(3, 128, 3, 1, 1),
        "first": nn.Conv2d(128, 128, 3, 1, 1),
        "norm": nn.BatchNorm2d(128),
        "second": nn.Conv2d(128, 128, 3, 1, 1),
        "down": nn.Conv2d(128, 256, 3, 2, 1),
        "shortcut": nn.Conv2d(128, 256, 1, 2),
        "head": nn.Linear(256, CLASSES),
    }

    def features(library, net, x):
        x = net.stem(x).relu()
        x = (x + net.second(net.norm(net.first(x)).relu())).relu()
        return (net.down(x) + net.shortcut(x)).relu()

    return layers, features


def gated(nn):
    layers = {
        "stem": nn.Conv2d(3, 128, 3, 1, 1),
        "gate": nn.Conv2d(128, 128, 1),
        "mix": nn.Conv2d(128, 128, 7, 1, 3, groups=128),
        "project": nn.Conv2d(128, 128, 3, 1, 1),
        "excite": nn.Linear(128, 128),
        "head": nn.Linear(128, CLASSES),
    }

    def features(library, net, x):
        x = library.nn.functional.silu(net.stem(x))
        x = x + net.project(net.gate(x) * net.mix(x).sigmoid())
        return x * net.excite(x.mean((2, 3))).sigmoid()[:, :, None, None]

    return layers, features


def concatenating(nn):
    layers = {
        "stem": nn.Conv2d(3, 32, 3, 1, 1),
        "grow": nn.Conv2d(32, 32, 3, 1, 1, groups=8),
        "norm": nn.BatchNorm2d(64),
        "down": nn.Conv2d(64, 128, 3, 2, 1),
        "up": nn.ConvTranspose2d(128, 64, 2, 2),
        "join": nn.Conv2d(128, 128, 3, 1, 1),
        "head": nn.Linear(128, CLASSES),
    }

    def features(library, net, x):
        x = net.stem(x).relu()
        x = net.norm(library.cat([x, net.grow(x)], 1)).relu()
        return net.join(library.cat([x, net.up(net.down(x).relu())], 1)).relu()

    return layers, features


def differentiator(library, network, state, dtype, device):
    """A function from a batch to the loss and its gradients, in either library. bfloat16 comes by autocast."""
    layers, features = network(library.nn)
    net = library.nn.ModuleDict(layers)
    net.load_state_dict({name: library.tensor(array) for name, array in state.items()})
    net = net.to(device, library.float64 if dtype == "float64" else library.float32)

    def differentiate(x, labels):
        with library.autocast(device, library.bfloat16, enabled=dtype == "bfloat16"):
            scores = net.head(features(library, net, x).mean((2, 3)))
            loss = library.nn.functional.cross_entropy(scores, labels)
        return loss, *library.autograd.grad(loss, [x, *net.parameters()])

    return differentiate, ["loss", "x", *(name for name, _ in net.named_parameters())]


def check_network(torch, network, dtype, batch, side, device):
    torch.manual_seed(0)
    state = {name: value.numpy() for name, value in torch.nn.ModuleDict(network(torch.nn)[0]).state_dict().items()}
    # Each class has a colour, so that a gradient is a signal and not a sum of noise.
    generator = np.random.default_rng(0)
    labels = generator.integers(CLASSES, size=batch)
    images = generator.standard_normal((batch, 3, side, side)) + generator.standard_normal((CLASSES, 3, 1, 1))[labels]

    def batch_in(library, dtype):
        x = library.tensor(images.astype(np.float32).astype("float64" if dtype == "float64" else "float32"))
        return x.to(device).requires_grad_(), library.tensor(labels).to(device)

    def from_pytorch(dtype):
        differentiate, _ = differentiator(torch, network, state, dtype, device)
        return [value.detach().double().cpu().numpy() for value in differentiate(*batch_in(torch, dtype))]

    differentiate, names = differentiator(minidl, network, state, dtype.name, device)
    exact, theirs = (dict(zip(names, from_pytorch(name), strict=True)) for name in ("float64", dtype.name))
    compiled = dict(zip(names, map(on_host, replayed(differentiate, *batch_in(minidl, dtype.name))), strict=True))
    eager = dict(zip(names, map(on_host, differentiate(*batch_in(minidl, dtype.name))), strict=True))

    unit, faults = TF32_EPSILON if dtype is float32 else epsilon(dtype), []
    for name in names:
        scale = np.linalg.norm(exact[name])
        if name.endswith(".bias") and scale < 1e-9:  # a norm cancels it, so its layer's weight sets the scale
            scale = np.linalg.norm(exact[name.replace(".bias", ".weight")])
        allowed = LEEWAY * np.linalg.norm(theirs[name] - exact[name]) / scale + unit
        for label, (one, other) in {
            "compiled against float64": (compiled, exact),
            "eager against float64": (eager, exact),
            "compiled against eager": (compiled, eager),
        }.items():
            error = np.linalg.norm(one[name] - other[name]) / scale
            if not error <= allowed:
                faults.append(f"{name}, {label}: {error:.3g} where {allowed:.3g} is allowed")
    assert not faults, "\n".join(faults)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("network", [residual, gated, concatenating])
def test_every_gradient_is_as_accurate_as_pytorchs_and_has_the_same_bits_twenty_times(network, dtype):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    with use_backend("cupy"):
        check_network(torch, network, dtype, batch=128, side=32, device="cuda")
