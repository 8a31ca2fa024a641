"""Converted layers against the layers that they were, on the CPU and on a card."""

import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from minidl_torch import convert
from minidl_torch.conversion import operators
from minidl_torch.conversion.passes import Passes


class PadsItself(nn.Conv2d):
    def forward(self, x):
        x = nn.functional.pad(x, (0, x.shape[3] % 2 + 1, 0, 1))
        return nn.functional.conv2d(x, self.weight, bias=self.bias, stride=self.stride)


class CentresItsWeight(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(input, weight - weight.mean((1, 2, 3), keepdim=True), bias)


LAYERS = {
    "1d": (partial(nn.Conv1d, 4, 6, 3, stride=2, padding=1), (2, 4, 9)),
    "2d": (partial(nn.Conv2d, 8, 16, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2)), (2, 8, 7, 6)),
    "3d": (partial(nn.Conv3d, 2, 4, 2, padding=1, bias=False), (2, 2, 3, 4, 5)),
    "1x1": (partial(nn.Conv2d, 8, 16, 1), (2, 8, 5, 5)),
    "grouped": (partial(nn.Conv2d, 8, 16, 3, groups=2), (2, 8, 5, 5)),
    "depthwise": (partial(nn.Conv2d, 8, 8, 3, padding=1, groups=8), (2, 8, 5, 5)),
    "transposed 1d": (partial(nn.ConvTranspose1d, 4, 6, 3, 2, 1, output_padding=1), (2, 4, 5)),
    "transposed 2d": (partial(nn.ConvTranspose2d, 8, 4, 3, (2, 1), 1, (0, 1), groups=2, dilation=2), (2, 8, 4, 5)),
    "upsampling": (partial(nn.ConvTranspose2d, 8, 4, 3, 2, 1, 1), (2, 8, 4, 5)),
    "transposed 3d": (partial(nn.ConvTranspose3d, 2, 4, 2, 2), (1, 2, 2, 3, 2)),
    "same, odd": (partial(nn.Conv2d, 4, 4, 3, padding="same", dilation=2), (2, 4, 6, 5)),
    "same, even": (partial(nn.Conv2d, 4, 4, (4, 3), padding="same"), (2, 4, 6, 5)),
    "valid": (partial(nn.Conv1d, 4, 4, 3, 2, padding="valid"), (2, 4, 8)),
    "reflect": (partial(nn.Conv2d, 4, 4, 3, padding=(1, 2), padding_mode="reflect"), (2, 4, 5, 5)),
    "replicate": (partial(nn.Conv1d, 4, 4, 4, padding="same", padding_mode="replicate"), (2, 4, 5)),
    "circular": (partial(nn.Conv3d, 2, 2, 3, padding=1, padding_mode="circular"), (1, 2, 3, 3, 3)),
    "unbatched": (partial(nn.Conv2d, 4, 6, 3), (4, 5, 5)),
    "unbatched transposed": (partial(nn.ConvTranspose1d, 4, 6, 3), (4, 5)),
    "empty batch": (partial(nn.Conv2d, 4, 6, 3), (0, 4, 5, 5)),
    "own forward": (partial(PadsItself, 4, 6, 3, 2), (2, 4, 6, 6)),
    "own _conv_forward": (partial(CentresItsWeight, 4, 6, 3), (2, 4, 6, 6)),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Conv2d(4, 6, 3)), (2, 4, 5, 5)),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.ConvTranspose2d(4, 6, 3)), (2, 4, 5, 5)),
    "spectral norm by hook": (lambda: nn.utils.spectral_norm(nn.Conv2d(4, 6, 3)), (2, 4, 5, 5)),
}
SOME = ["2d", "transposed 2d"]

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


@pytest.fixture
def ran(monkeypatch):
    """The names of our passes, as they run."""
    names = []

    def noting(method):
        return lambda *arguments: names.append(method.__name__) or method(*arguments)

    for method in (Passes.forward, Passes.backward):
        monkeypatch.setattr(Passes, method.__name__, noting(method))
    return names


def twins(name, place="cpu", dtype=torch.float64):
    """A converted layer, its original, and an input."""
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    theirs = make().to(place, dtype)
    return convert(copy.deepcopy(theirs)), theirs, torch.randn(shape, dtype=dtype, device=place, requires_grad=True)


def results(layer, x):
    """The output, and the gradients of the input and of each parameter."""
    y = layer(x)
    grad = (torch.arange(y.numel(), device=y.device) % 7 - 3).to(y.dtype).view(y.shape)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)]


def assert_close(got, expected, dtype=torch.float64):
    """Sums have up to 256 terms, in float32 or better, and each side may round its result twice."""
    error = 256 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps + 2 * torch.finfo(dtype).eps
    for ours, theirs in zip(got, expected, strict=True):
        scale = theirs.abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=error * scale)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_pytorchs_values_and_gradients_by_our_passes(name, place, ran):
    ours, theirs, x = twins(name, place)
    assert_close(results(ours, x), results(theirs, x))
    assert ran == ["forward", "backward"]
    with torch.inference_mode():
        assert_close([ours(x)], [theirs(x)])
    assert ran[2:] == ["forward"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [*SOME, "depthwise"])
def test_autocast_lowers_the_operands_and_gradients_keep_their_dtypes(name, dtype, place):
    ours, theirs, x = twins(name, place, torch.float32)
    rounded = results(theirs.to(dtype).double(), x.to(dtype).double())
    with torch.autocast(place.type, dtype):
        got = results(ours, x)
        with Operators():
            by_operator = results(ours, x)
        assert ours.double()(x.double()).dtype is torch.float64
    assert [item.dtype for item in got] == [item.dtype for item in by_operator] == [dtype, *[torch.float32] * 3]
    for found in (got, by_operator):
        assert_close([item.double() for item in found], rounded, dtype)


@pytest.mark.parametrize("name", ["2d", "1x1", "depthwise", "transposed 2d", "upsampling", "1d", "3d"])
@pytest.mark.parametrize("of_input", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("of_weight", [torch.contiguous_format, torch.channels_last])
def test_strides_follow_pytorchs_rule(name, of_input, of_weight, place):
    ours, theirs, x = twins(name, place, torch.float32)
    if of_input is torch.channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    if x.ndim == 5 and of_weight is torch.channels_last:
        of_weight = torch.channels_last_3d
    got, expected = (results(layer.to(memory_format=of_weight), x) for layer in (ours, theirs))
    assert_close(got, expected, torch.float32)
    assert got[0].stride() == expected[0].stride()
    assert got[2].stride() == ours.weight.stride()


@pytest.mark.parametrize("of_input", [torch.contiguous_format, torch.channels_last])
def test_repeated_calls_follow_their_tensors_addresses_strides_and_alignment(of_input, card):
    ours, theirs, x = twins("1x1", card, torch.float32)
    theirs.bfloat16().double()
    shifted, kept = torch.randn(x.numel() + 1, device=card)[1:].view(x.shape), []
    for call in range(6):
        given = shifted if call == 4 else torch.randn_like(x, memory_format=of_input)
        with torch.autocast(card.type, torch.bfloat16):
            got = results(ours, given.requires_grad_())
        kept += [got] * (call % 2)  # so that some addresses come back, and some are new
        assert_close([item.double() for item in got], results(theirs, given.bfloat16().double()), torch.bfloat16)


def test_a_repeated_call_is_right_in_another_stream_and_in_a_graph(cuda):
    ours, theirs, x = twins("1x1", cuda)
    stream, graph, late = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.no_grad():
        expected, _ = theirs(x), ours(late)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            assert_close([ours(late.copy_(x))], [expected])
        with torch.cuda.graph(graph):
            result = ours(late)
        late.neg_()
        graph.replay()
        assert_close([result], [theirs(-x)])


def test_a_repeated_call_sees_what_has_changed_since_the_last():
    ours, theirs, x = twins("2d", dtype=torch.float32)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float32):
        with torch.autocast("cpu", None if dtype is torch.float32 else dtype, dtype is not torch.float32):
            assert ours(x).dtype is ours(x).dtype is dtype
    with Operators() as mode:
        ours(x)
    assert mode.seen == ["minidl.convolution.default"]
    changes = [lambda layer: with_tangent(layer, x), lambda layer: layer(x), lambda layer: layer(torch._neg_view(x))]
    changes += [
        lambda layer, pair=pair: setattr(layer, *pair) or layer(x) for pair in [("bias", None), ("stride", (1, 1))]
    ]
    changes += [lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(16))) or layer(x)]
    for change in changes:
        assert_close([change(ours)], [change(theirs)], torch.float32)


@pytest.mark.parametrize("frozen", ["input", "weight", "bias", "input weight", "weight bias"])
def test_only_the_needed_gradients_are_made(frozen, place):
    ours, theirs, x = twins("2d", place)
    found = []
    for layer in (ours, theirs):
        operands = {"input": x, "weight": layer.weight, "bias": layer.bias}
        needed = [item for label, item in operands.items() if item.requires_grad_(label not in frozen).requires_grad]
        found.append(torch.autograd.grad(layer(x).relu_().sum(), needed))
    assert_close(*found)


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("lowered", [False, True])
def test_a_gradient_penalty_has_pytorchs_gradients(name, lowered, place):
    ours, theirs, x = twins(name, place, torch.float32 if lowered else torch.float64)
    x = x.contiguous(memory_format=torch.channels_last)  # so that its cast is ours too

    def penalized(layer, x, lowered, with_output):
        with torch.autocast(place.type, torch.bfloat16, lowered):
            y = layer(x)
        loss = y.square().sum() if with_output else y.sum()
        operands = [x, *layer.parameters()]
        penalty = sum(item.square().sum() for item in torch.autograd.grad(loss, operands, create_graph=True))
        return torch.autograd.grad(penalty, operands if with_output else operands[:2])

    for with_output in (True, False):
        got = [item.double() for item in penalized(ours, x, lowered, with_output)]
        expected = penalized(theirs.double(), x.double(), False, with_output)
        # A value passes through up to eight roundings: of three operands, and of five convolutions in a row.
        for one, other in zip(got, expected, strict=True):
            error = 8 * (2.0**-9 if lowered else 256 * 2.0**-53)
            assert (one - other).norm() <= error * other.norm()


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += [str(func)] * ("conv" in str(func))
        return func(*args, **(kwargs or {}))


def test_a_dispatch_mode_sees_the_custom_operators():
    ours, theirs, x = twins("2d")
    with Operators() as mode:
        got = results(ours, x)
    assert mode.seen == ["minidl.convolution.default", "minidl.convolution_backward.default"]
    assert_close(got, results(theirs, x))


@pytest.mark.parametrize("name", ["2d", "transposed 3d"])
def test_the_flop_counter_counts_as_before(name):
    *layers, x = twins(name)
    counts = []
    for layer in layers:
        with FlopCounterMode(display=False) as counter:
            layer(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("transposed", [False, True])
def test_the_operators_pass_opcheck(transposed, place):
    make = partial(torch.randn, device=place, dtype=torch.float32, requires_grad=True)
    x, weight = make(2, 5, 6, 8).permute(0, 3, 1, 2).detach().requires_grad_(), make(8, 4, 3, 3)
    settings = ([2, 1], [1, 1], [1, 1], transposed, [int(transposed), 0], 2)
    torch.library.opcheck(operators.convolution, (x, weight, None if transposed else make(8), *settings))
    grad = make(operators.convolution(x, weight, None, *settings).shape)
    torch.library.opcheck(operators.convolution_backward, (grad, x, weight, [True, True, not transposed], *settings))


def network(place):
    layers = [nn.Conv2d(3, 8, 3, padding="same"), nn.ReLU(True), PadsItself(8, 8, 3, 2), nn.ConvTranspose2d(8, 4, 2, 2)]
    return nn.Sequential(*layers).to(place, torch.float64)


def test_a_compiler_takes_the_operators_in_one_graph_at_any_batch_size(place, ran):
    backend = "inductor" if place.type == "cuda" else "aot_eager"  # Inductor's C++ takes a minute to compile
    theirs = network(place)
    ours = torch.compile(convert(copy.deepcopy(theirs)), backend=backend, fullgraph=True)
    for batch in (2, 3):
        x = torch.randn(batch, 3, 6, 6, dtype=torch.float64, device=place, requires_grad=True)
        assert_close(results(ours, x), results(theirs, x))
    assert ran == 2 * (3 * ["forward"] + 3 * ["backward"])


def test_our_backend_takes_a_converted_model_with_nothing_left_to_pytorch(place, ran):
    theirs, x = network(place), torch.randn(2, 3, 6, 6, dtype=torch.float64, device=place, requires_grad=True)
    ours = torch.compile(convert(copy.deepcopy(theirs)), backend="minidl", fullgraph=True, options={"strict": True})
    assert_close(results(ours, x), results(theirs, x))
    assert not ran  # the convolutions are part of its programs


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_runs_under_activation_checkpointing(reentrant):
    ours, theirs, x = twins("2d")
    checkpoint(ours, x, use_reentrant=reentrant).square().sum().backward()
    theirs(x).square().sum().backward()
    assert_close([ours.weight.grad], [theirs.weight.grad])


def test_parameters_keys_hooks_and_types_stay_and_a_second_conversion_changes_nothing(ran):
    model, called = network("cpu"), []
    model[0].register_forward_hook(lambda layer, inputs, output: called.append(layer))
    before = (list(model.modules()), list(map(id, model.parameters())), list(model.state_dict()), repr(model))
    assert convert(model) is model
    classes = list(map(type, model))
    assert list(map(type, convert(model))) == classes and isinstance(model[2], PadsItself)
    assert (list(model.modules()), list(map(id, model.parameters())), list(model.state_dict()), repr(model)) == before
    model(torch.randn(1, 3, 4, 4, dtype=torch.float64))
    assert called == [model[0]] and ran == ["forward"] * 3


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_converted_and_uses_its_own_parameters(duplicate, ran):
    model, x = convert(network("cpu")), torch.randn(1, 3, 4, 4, dtype=torch.float64)
    expected, other = model(x), duplicate(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert torch.equal(other(x), expected) and ran == ["forward"] * 6


@pytest.mark.parametrize("lazy", [nn.LazyConv2d, nn.LazyConvTranspose2d])
def test_a_lazy_layer_stays_converted_when_it_takes_its_shape(lazy, ran):
    ours, theirs, x = copy.deepcopy(convert(lazy(4, 3))), lazy(4, 3), torch.randn(2, 5, 6, 6)
    ours(x), theirs(x)
    theirs.load_state_dict(ours.state_dict())
    assert repr(ours) == repr(theirs)
    assert_close([pickled(ours)(x)], [theirs(x)], torch.float32)
    assert ran == ["forward"] * 2


@pytest.mark.parametrize("order", ["before", "after"])
def test_parametrizations_come_and_go_around_a_conversion(order, ran):
    layer, x = nn.Conv2d(4, 4, 3), torch.randn(1, 4, 5, 5)
    expected = layer(x)
    if order == "before":
        convert(parametrizations.weight_norm(layer))
    else:
        parametrizations.weight_norm(convert(layer))
    got = [layer(x), copy.deepcopy(layer)(x), parametrize.remove_parametrizations(layer, "weight")(x)]
    assert_close(got, [expected] * 3, torch.float32)
    assert ran == ["forward"] * 3


def test_a_transposed_layer_takes_an_output_size():
    theirs, x = nn.ConvTranspose2d(2, 2, 3, 2).double(), torch.randn(1, 2, 3, 3, dtype=torch.float64)
    assert_close([convert(copy.deepcopy(theirs))(x, output_size=(8, 7))], [theirs(x, output_size=(8, 7))])


def with_tangent(layer, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(layer(torch.autograd.forward_ad.make_dual(x, x * 2))).tangent


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Complex modules", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "use",
    [
        lambda layer, x: layer.to(torch.complex128)(x * 1j),
        lambda layer, x: torch.vmap(layer)(torch.stack([x, -x])),
        lambda layer, x: torch.func.grad(lambda x: layer(x).square().sum())(x),
        with_tangent,
        lambda layer, x: torch.tensor(layer.to("meta")(x.to("meta")).shape).double(),
        lambda layer, x: torch.fx.symbolic_trace(nn.Sequential(layer))(x),
        lambda layer, x: torch.jit.trace(layer, x, check_trace=False)(x),
    ],
    ids=["complex", "vmap", "func.grad", "forward mode", "meta", "fx", "jit.trace"],
)
def test_what_our_kernels_cannot_run_stays_pytorchs(use, ran):
    ours, theirs, x = twins("2d")
    assert torch.equal(use(ours, x), use(theirs, x)) and not ran


def test_batched_gradients_and_lazily_negated_tensors_are_right():
    ours, theirs, x = twins("1d")
    jacobians = [torch.autograd.functional.jacobian(layer, x, vectorize=True) for layer in (ours, theirs)]
    negated = (x * 1j).conj().imag
    assert negated.is_neg()
    assert_close([jacobians[0], *results(ours, negated)], [jacobians[1], *results(theirs, negated)])


def test_an_input_that_was_written_before_backward_is_refused():
    ours, _, x = twins("2d")
    y = ours(written := x.clone())
    written.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 5, 7, 7), "needs 8 input channels"),
        (torch.ones(1, 8, 7, 2), "needs a padded input of at least"),
        (torch.ones(8, 7), "Expected 3D .* or 4D"),
        (torch.ones(1, 8, 7, 7, dtype=torch.float64), "(?i)double"),
    ],
)
def test_a_bad_input_is_refused(x, message):
    with pytest.raises(RuntimeError, match=message):
        twins("2d", dtype=torch.float32)[0](x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_only_an_eager_module_is_converted_and_it_cannot_be_scripted():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got OrderedDict"):
        convert(nn.Conv1d(1, 1, 1).state_dict())
    with pytest.raises(TypeError, match="TorchScript"):
        convert(nn.Sequential(torch.jit.trace(nn.Conv1d(1, 1, 1), torch.ones(1, 1, 1))))
    with pytest.raises(TypeError, match="script a model that was not converted"):
        torch.jit.script(convert(nn.Sequential(nn.Conv1d(1, 1, 1))))


def test_float32_follows_the_tf32_switch_at_each_call(cuda, device, monkeypatch):
    layer = convert(nn.Conv2d(64, 64, 3, bias=False).to(cuda))
    x = torch.full((8, 64, 16, 16), 1 + 2.0**-13, device=cuda)  # TF32 cannot tell it from 1
    nn.init.ones_(layer.weight)
    for allowed in (True, False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        exact = not allowed or not device.properties.has.tf32
        assert layer(x).unique().tolist() == [math.prod(layer.weight.shape[1:]) * (1 + 2.0**-13 * exact)]
