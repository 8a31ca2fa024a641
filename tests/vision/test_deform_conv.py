import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minidl
from minidl.vision.ops import DeformConv2d, deform_conv2d
from tests.nn.oracle import assert_close, assert_rounded, derivatives, host, leaves, normal
from tests.tracing.twins import is_replayed
from tests.vision.oracle import HAS_OPERATORS, torchvision


def by_definition(input, offset, weight, bias, stride, padding, dilation, mask):
    """Each tap weighs every pixel by a tent about its position. At a whole position the slope is that to its right."""
    (batch, channels, *sizes), (filters, depth, *kernel), outputs = input.shape, weight.shape, offset.shape[2:]
    offset, tents = offset.reshape(batch, -1, *kernel, 2, *outputs), []
    for axis in (0, 1):
        taps = (torch.arange(kernel[axis]) * dilation[axis]).reshape(-1, *(1,) * (3 - axis))
        starts = (torch.arange(outputs[axis]) * stride[axis] - padding[axis]).reshape(-1, *(1,) * (1 - axis))
        away = (offset[:, :, :, :, axis] + taps + starts)[..., None] - torch.arange(sizes[axis])
        tents.append(torch.where(away < 0, 1 + away, 1 - away) * ((away >= -1) & (away < 1)))
    columns = torch.einsum("ngrspqh,ngrspqw,ngchw->ngcrspq", *tents, input.unflatten(1, (offset.shape[1], -1)))
    if mask is not None:
        columns = columns * mask.reshape(batch, -1, 1, *kernel, *outputs)
    columns = columns.reshape(batch, channels // depth, depth, *kernel, *outputs)
    result = torch.einsum("ngcrspq,gkcrs->ngkpq", columns, weight.unflatten(0, (channels // depth, -1))).flatten(1, 2)
    return result if bias is None else result + bias.reshape(filters, 1, 1)


ORACLES = [
    by_definition,
    pytest.param(
        torchvision.ops.deform_conv2d,
        marks=pytest.mark.skipif(not HAS_OPERATORS, reason="torchvision's compiled operators are for another PyTorch"),
    ),
]


def operands(kernel=(3, 2), stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1, shifts=2, spread=2, v2=True):
    axes = zip((5, 6), kernel, stride, padding, dilation, strict=True)
    outputs = [(size + 2 * side - gap * (taps - 1) - 1) // step + 1 for size, taps, step, side, gap in axes]
    taps = shifts * kernel[0] * kernel[1]
    arrays = normal(2, 12, 5, 6), spread * normal(2, 2 * taps, *outputs), normal(6, 12 // groups, *kernel)
    return [*arrays, *([normal(6), normal(2, taps, *outputs)] if v2 else [None] * 2)], (stride, padding, dilation)


def results(function, library, arrays, settings, order=1, dtype="float64"):
    tensors = leaves(library, arrays)
    *others, mask = (None if tensor is None else tensor.to(getattr(library, dtype)) for tensor in tensors)
    return derivatives(library, function(*others, *settings, mask), tensors, order)


def compare(oracle, case, order=1):
    for pair in zip(results(deform_conv2d, minidl, *case, order), results(oracle, torch, *case, order), strict=True):
        assert_close(*pair)


def pairs(least, most):
    return st.tuples(*[st.integers(least, most)] * 2)


@pytest.mark.parametrize("oracle", ORACLES)
@given(
    st.builds(
        operands, pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(1, 2),
        *[st.sampled_from(values) for values in ([1, 2, 3], [1, 2, 4], [0, 0.3, 3, 1e12], [True, False])],
    )
)  # fmt: skip
def test_values_and_gradients_are_right_for_any_geometry(oracle, case):
    compare(oracle, case)


@pytest.mark.parametrize("oracle", ORACLES)
def test_the_kernels_are_right(oracle, kernel_backend):
    compare(oracle, operands(groups=3))


def test_second_derivatives_are_right():
    compare(by_definition, operands(), order=2)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_narrow_types_lose_a_few_roundings_and_repeat_their_bits(dtype, backend):
    arrays, settings = operands()
    arrays = [host(minidl.tensor(array).to(minidl.bfloat16)) for array in arrays]
    first, second = (results(deform_conv2d, minidl, arrays, settings, dtype=dtype) for _ in range(2))
    for ours, again, exact in zip(first, second, results(by_definition, torch, arrays, settings), strict=True):
        assert minidl.equal(ours, again)
        assert_rounded(ours.to(getattr(minidl, dtype)), exact, roundings=5, terms=72)


def test_a_tap_outside_reads_nothing_even_from_an_infinite_image():
    offset = minidl.tensor([9, -9, float("inf"), -1.5]).reshape(1, 1, 2, 2).repeat(1, 2, 1, 1)
    offset[0, :, 1, 1] = -2.5
    output = deform_conv2d(minidl.full((1, 1, 2, 2), float("inf")), offset, minidl.ones(1, 1, 1, 1))
    assert output.tolist() == [[[[0, 0], [0, 0]]]]


def test_the_layer_trains_compiled_as_it_does_eagerly(backend):
    def train(compile):
        minidl.manual_seed(0)
        layer, shifts = DeformConv2d(4, 6, 3, padding=1, groups=2), minidl.nn.Conv2d(4, 27, 1)
        optimizer, x = minidl.optim.SGD([*layer.parameters(), *shifts.parameters()], 0.1), minidl.randn(2, 4, 5, 5)

        @compile
        def step():
            optimizer.zero_grad()
            offset, mask = shifts(x).split([18, 9], 1)
            loss = layer(x, offset, mask.sigmoid()).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [step().item() for _ in range(5)], step

    (eager, _), (compiled, step) = train(lambda step: step), train(minidl.compile)
    assert is_replayed(step), minidl.tracing.explain(step)
    assert eager[-1] < eager[0] and compiled == pytest.approx(eager, rel=5 * 300 * 2.0**-24)  # 5 means of 300


def test_the_layer_has_torchvisions_state():
    ours, theirs = (make(4, 6, (3, 2), groups=2).state_dict() for make in (DeformConv2d, torchvision.ops.DeformConv2d))
    assert [(key, tuple(ours[key].shape)) for key in ours] == [(key, tuple(theirs[key].shape)) for key in theirs]


def test_autocast_computes_in_float32_and_returns_the_inputs_type():
    x, offset, weight = (
        minidl.randn(1, 2, 4, 4).bfloat16(),
        minidl.randn(1, 18, 2, 2).bfloat16(),
        minidl.randn(3, 2, 3, 3),
    )
    with minidl.autocast("cpu", minidl.bfloat16):
        output = deform_conv2d(x, offset, weight)
    assert minidl.equal(output, deform_conv2d(x.float(), offset.float(), weight).bfloat16())


def test_an_empty_batch_has_zero_gradients():
    x, weight = minidl.ones(0, 2, 4, 4, requires_grad=True), minidl.ones(3, 2, 3, 3, requires_grad=True)
    output = deform_conv2d(x, minidl.ones(0, 18, 2, 2), weight)
    output.sum().backward()
    assert output.shape == (0, 3, 2, 2) and x.grad.shape == x.shape and not np.any(weight.grad.numpy())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": minidl.ones(1, 18, 3, 3)}, r"offset must be \(1, 18 \* offset groups, 2, 2\)"),
        ({"offset": minidl.ones(1, 54, 2, 2)}, "divide the 4 input channels"),
        ({"mask": minidl.ones(1, 18, 2, 2)}, r"mask must be \(1, 9, 2, 2\)"),
        ({"bias": minidl.ones(1)}, r"bias must be \(2,\)"),
        ({"weight": minidl.ones(2, 3, 3, 3)}, "C / groups"),
        ({"weight": minidl.ones(2, 4, 3, 3).double()}, "weight must be float32"),
    ],
)
def test_a_mismatch_is_named(change, message):
    good = {"input": minidl.ones(1, 4, 4, 4), "offset": minidl.ones(1, 18, 2, 2), "weight": minidl.ones(2, 4, 3, 3)}
    with pytest.raises((RuntimeError, TypeError), match=message):
        deform_conv2d(**good | change)
