import io

import pytest

import minidl
from minidl import nn
from minidl.serialization import CheckpointError, safe_globals


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect"), nn.BatchNorm2d(4)
        self.rest = nn.Sequential(self.conv, nn.ReLU(), nn.Conv2d(4, 4, 3), nn.modules.pixelshuffle.PixelShuffle(2))
        self.rest[2].weight = self.conv.weight
        self.norm_layer = nn.BatchNorm2d
        self.register_buffer("scale", minidl.tensor(3.0), persistent=False)

    def forward(self, x):
        return self.rest(self.norm(self.conv(x))) * self.scale


def saved(value):
    minidl.save(value, stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize("prepare", [lambda model: model, minidl.compile], ids=["plain", "compiled"])
def test_a_module_comes_back_with_its_mode_and_ties_and_trains_on(backend, prepare):
    model, x = Net(), minidl.randn(2, 4, 5, 5)
    model(x)
    with safe_globals([Net]):
        loaded = minidl.load(io.BytesIO(saved({"model": prepare(model.eval())})))["model"]
    assert type(loaded) is Net and repr(loaded) == repr(model) and list(loaded.state_dict()) == list(model.state_dict())
    assert loaded.rest[0] is loaded.conv and loaded.rest[2].weight is loaded.conv.weight
    assert loaded.norm_layer is nn.BatchNorm2d
    for each in (model, loaded):
        each(x).sum().backward()
    assert loaded.conv.weight.grad.tolist() == model.conv.weight.grad.tolist()


def test_a_users_class_has_to_be_allowed():
    content = saved(Net())
    with safe_globals([Net]):
        pass
    with pytest.raises(CheckpointError, match=r"\.Net'.*safe_globals"):
        minidl.load(io.BytesIO(content))
    assert type(minidl.load(io.BytesIO(content), weights_only=False)) is Net


def test_code_in_a_module_is_refused_with_its_place():
    model = Net()
    model.norm.activation = minidl.relu
    with pytest.raises(TypeError, match=r"\['norm'\]\['activation'\] is a function; save the module's state_dict\(\)$"):
        saved(model)
