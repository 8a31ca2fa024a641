import pytest

import minidl
from minidl import nn
from minidl.nn import functional as F
from minidl.onnx import OnnxExporterError
from tests.onnx_export.runtime import assert_exports_for_any_batch, assert_same_outputs, session


@pytest.fixture(autouse=True)
def seeded():
    minidl.manual_seed(0)


def written(x):
    y = minidl.zeros_like(x)
    y[:, ::2, 1:] = x[:, ::2, :-1]
    y[:, 1].add_(x[:, 0])
    y[:, :, :, [0, 3]] = 7
    return y


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[2:])


def whole(x):
    return (x * 9).long()


# Each takes [N, 4, 6, 7], and each layer is made when its test runs.
FUNCTIONS = {
    "activations": lambda x: [f(x) for f in (F.relu, F.relu6, F.gelu, F.silu, F.hardswish, F.elu, F.softplus, F.mish)],
    "clamps": lambda x: (x.clamp(-1, 0.5), x.clamp(min=1), x.clamp(max=1), x.clamp(1, -1), F.hardtanh(x, -2, 0.1)),
    "near_zero": lambda x: ((x * 1e-6).expm1(), (x * 1e-6).log1p(), x.abs().log1p(), x.sin().atan2(x.cos())),
    "rounding": lambda x: (x.trunc(), x.round(), x.floor() - x.ceil(), x % -0.75, x // 0.75, x.abs().rsqrt() ** 1.5),
    "integers": lambda x: (whole(x) // -4, whole(x) % 4, whole(x) & 6, whole(x).byte() * 77, -whole(x).short().abs()),
    "masks": lambda x: ((x > 0) ^ (x <= 1), minidl.where(x != 0, x > 1, x < -1), (x > 1).any(1), (x > 0).sum()),
    "half": lambda x: (x.half() * 3 + 1).softmax(1),
    "reductions": lambda x: (x.amax((1, 3)), x.argmin(2), x.prod(1), x.logsumexp(-1), x.cumsum(2), x.max(1)),
    "over_the_batch": lambda x: (x.mean(), x.mean(0), x.var((0, 2), False), x.sum() / len(x) ** 0.5, x.softmax(0)),
    "pairs": lambda x: (x.flatten(1) @ x.flatten(1).T - minidl.eye(len(x))).flatten(),
    "positions": lambda x: x + minidl.arange(x.size(0)).view(-1, 1, 1, 1),
    "slices": lambda x: (x[1:], x[-1], x.flip(0, 3), x[:, 1::2, None, -3:], x[:, :0], x.roll(2, 2), x.unfold(3, 3, 2)),
    "two_views": lambda x: minidl.cat([x, x.flip(3)]).tanh().chunk(2),
    "writes": written,
    "indexing": lambda x: (x[:, [3, 0]], x.gather(1, x.argsort(1)), x.topk(2), F.one_hot(x.argmax(1), 4)),
    "scatter": lambda x: x.scatter_add(1, (x > 0).long(), x),
    "padding": lambda x: [F.pad(x, (1, 2, 0, -1), mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "resizing": lambda x: [F.interpolate(x, (9, 14), mode=mode) for mode in ("nearest", "bilinear", "bicubic", "area")],
    "shuffles": lambda x: (F.pixel_shuffle(x, 2), F.interpolate(x, scale_factor=2), x.repeat(2, 1, 1, 2)),
    "pools": lambda x: (
        F.avg_pool2d(x, 3, 2, 1, True, False),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_max_pool2d(x, 4),
    ),
    "max_pool": lambda x: [F.max_pool2d(x, 2, 3, 1, gap, True, return_indices=True) for gap in (1, 3)],
    "unpool": unpooled,
    "warp": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False),
    "products": lambda x: (x @ x.mT, minidl.einsum("nchw,ndhw->ncd", x, x)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
    "input_and_constant": lambda x: (x, x, minidl.ones(2)),
}
LAYERS = {
    "conv": lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2),
    "same": lambda: nn.Conv2d(4, 2, 4, padding="same", bias=False),
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, 2, (1, 0), 1, groups=2),
    "dilated_transposed": lambda: nn.ConvTranspose2d(4, 2, 2, 1, 1, 1, dilation=3),
    "conv1d_and_3d": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 3, 2), nn.Flatten(2), nn.Conv1d(3, 2, 3)
    ),
    "norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(7), nn.BatchNorm2d(4)),
    "linear": lambda: nn.Sequential(nn.Linear(7, 3), nn.Flatten(), nn.Dropout(), nn.Linear(72, 5), nn.LogSoftmax(1)),
    "rms_norm": lambda: nn.RMSNorm(7),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_the_same_outputs_for_any_batch(name):
    assert_exports_for_any_batch(FUNCTIONS[name], 4, 6, 7)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_same_outputs_for_any_batch(name):
    assert_exports_for_any_batch(LAYERS[name]().eval(), 4, 6, 7, example=1)


@pytest.mark.parametrize("opset", [11, 13, 17, 21])
def test_each_opset_gets_its_own_operators(opset):
    def function(x):
        return x.sum(1), x.amax(2), x <= 0, F.instance_norm(F.pad(x, (1, 1), "reflect"))

    program = assert_exports_for_any_batch(function, 3, 4, opset_version=opset)
    assert program.model_proto.opset_import[0].version == opset


def chunked(x):
    return minidl.cat([part - part.mean() for part in x.split(5000)])


DEPENDENT = {
    "loop": lambda x: minidl.stack([row.sum() for row in x]),
    "one": lambda x: x if len(x) > 1 else -x,
    "threshold": lambda x: x if len(x) < 4000 else -x,
    "equality": lambda x: x * 2 if x.shape[0] == 37 else x * 3,
    "range": lambda x: x.flip(1) if 100 < x.flatten().numel() * 2 < 200 else x,
    "remainder": lambda x: -x if x.size(0) % 11 == 0 else x,
    "half": lambda x: x[: len(x) // 2],
    "first_rows": lambda x: x[:8],
    "chunks": chunked,
    "squeeze": lambda x: x.squeeze(),
    "logarithm": lambda x: x * len(x).bit_length(),
    "table": lambda x: x + minidl.tensor([[float(row)] for row in range(len(x))]),
    "list": lambda x: x + minidl.tensor([float(len(x))]),
    "unbiased": lambda x: x.var(0),
    "fixed": lambda x: x.view(2, 3),
    "convolved": lambda x: F.avg_pool1d(x.T[None], 3, 1, 1),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_another_dependence_on_the_batch_is_refused_but_exports_with_fixed_sizes(name):
    function, x = DEPENDENT[name], minidl.randn(2, 3)
    with pytest.raises(OnnxExporterError, match=r"(?s)batch size cannot be variable|along the variable axis"):
        minidl.onnx.export(function, x, dynamic_axes={"x": [0]})
    assert_same_outputs(session(minidl.onnx.export(function, x)), function, minidl.randn(2, 3))


def test_a_comparison_that_changes_nothing_is_allowed():
    def function(x):
        assert x.shape[0] > 0 and x.shape == (x * 2).shape
        return x.view(x.shape[0], -1) if x.shape[0] != 7 else x.flatten(1)

    assert_exports_for_any_batch(function, 2, 3, batches=[7, 8])


def test_relu_and_relu6_are_the_operators_that_runtimes_fuse():
    program = minidl.onnx.export(lambda x: F.relu6(F.relu(x)), minidl.ones(2))
    assert [node.op_type for node in program.model_proto.graph.node] == ["Relu", "Clip", "Identity"]


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_gives_the_same_outputs_for_any_batch(need_weights):
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    assert_exports_for_any_batch(lambda x: layer(x, x, x, x[..., 0] > 9, need_weights), 5, 8)
