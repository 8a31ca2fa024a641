import copy

import pytest
import torch

import minidl
from minidl import nn
from minidl.nn.modules.lazy import LazyModuleMixin
from tests.nn.oracle import assert_close, derivatives, host, leaves, normal

SPATIAL = {1: (5,), 2: (4, 5), 3: (3, 4, 3)}
CASES = {"LazyLinear": ((3,), {}, (2, 5, 4))}
for rank, size in SPATIAL.items():
    CASES[f"LazyConv{rank}d"] = (6, 2), {"groups": 2, "bias": rank > 1}, (2, 4, *size)[rank == 3 :]
    CASES[f"LazyConvTranspose{rank}d"] = (6, 2, 2), {"groups": 2}, (2, 4, *size)
    CASES[f"LazyBatchNorm{rank}d"] = (), {"affine": rank > 1}, (2, 4, *size)
    CASES[f"LazyInstanceNorm{rank}d"] = (), {}, (2, 4, *size)


@pytest.mark.parametrize("name", CASES)
def test_a_lazy_layer_becomes_pytorchs_by_a_call_or_a_state_dict(name):
    args, kwargs, shape = CASES[name]
    called, loaded, theirs = (getattr(each.nn, name)(*args, **kwargs).double() for each in (minidl, minidl, torch))
    theirs(torch.tensor(normal(*shape)))
    called(minidl.tensor(normal(*shape)))
    assert type(called).__name__ == type(theirs).__name__ == name.removeprefix("Lazy")
    for ours, other in zip(called.state_dict().values(), theirs.state_dict().values(), strict=True):
        assert_close(ours if "Norm" in name else ours * 0, other if "Norm" in name else other * 0)
    loaded.load_state_dict({key: minidl.tensor(host(value)) for key, value in theirs.state_dict().items()})
    results = []
    for library, layer in ((minidl, loaded), (torch, theirs)):
        (x,) = leaves(library, [normal(*shape, seed=1)])
        results.append([*derivatives(library, layer(x), [x, *layer.parameters()], 1), *layer.state_dict().values()])
    for ours, other in zip(*results, strict=True):
        assert_close(ours, other)
    assert repr(loaded) == repr(called)


@pytest.mark.parametrize("prepare", [lambda step: step, minidl.compile], ids=["eager", "compiled"])
def test_a_lazy_model_trains_as_the_sized_one_with_an_optimizer_from_before_its_first_call(backend, prepare):
    def trained(make):
        minidl.manual_seed(0)
        x, model = minidl.randn(4, 3, 5, 5), copy.deepcopy(nn.Sequential(*make()))
        optimizer = minidl.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @prepare
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        for _ in range(4):
            step(x)
        return {key: value.tolist() for key, value in model.state_dict().items()}

    lazy = trained(lambda: (nn.LazyConv2d(2, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(2)))
    sized = trained(lambda: (nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(18, 2)))
    for key, values in sized.items():  # the first compiled call is cut at each lazy layer, so it is fused otherwise
        assert_close(minidl.tensor(lazy[key]), minidl.tensor(values), 1e-5)


def test_an_uninitialized_parameter_refuses_what_needs_its_shape(tmp_path):
    layer = nn.LazyLinear(2)
    for use in (nn.init.zeros_, nn.init.xavier_uniform_, lambda x: x.numel()):
        with pytest.raises(RuntimeError, match="run its module on a batch first"):
            use(layer.weight)
    with pytest.raises(RuntimeError, match="run its module on a batch first"):
        minidl.save(layer.state_dict(), tmp_path / "file")


def test_a_failed_load_or_call_leaves_the_layer_lazy_and_a_partial_load_is_kept():
    layer = nn.LazyConv1d(2, 1, groups=2)
    with pytest.raises(RuntimeError, match="Missing key"):
        layer.load_state_dict({"bias": minidl.ones(2)})
    with pytest.raises(RuntimeError, match="divisible by groups"):
        layer(minidl.ones(1, 3, 1))
    assert isinstance(layer.bias, nn.UninitializedParameter) and layer.in_channels == 0
    layer.load_state_dict({"bias": minidl.ones(2)}, strict=False)
    assert layer(minidl.zeros(1, 4, 1)).tolist() == [[[1], [1]]] and layer.weight.all()


def test_a_users_lazy_module_is_initialized_once():
    class Scale(LazyModuleMixin, nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.UninitializedParameter()

        def initialize_parameters(self, x):
            self.weight.materialize(x.shape)
            self.weight.copy_(x)

        def forward(self, x):
            return x * self.weight

    layer = Scale()
    assert [layer(minidl.tensor([value])).item() for value in (3.0, 5.0)] == [9, 15]
