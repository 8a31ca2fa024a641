"""Arguments that would give a wrong result, or an error from deep inside, are refused by name."""

import numpy as np
import pytest

import minidl
import minidl.nn.functional as F
from minidl import nn

ARRAY = np.zeros((1, 4, 2, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "label"),
    [
        (lambda x: F.cross_entropy((x, x), x), "input"),
        (lambda x: F.cross_entropy(x, x, weight=[1.0] * 4), "weight"),
        (lambda x: nn.MSELoss()(x, ARRAY), "target"),
        (lambda x: F.binary_cross_entropy_with_logits(x, x, pos_weight=2.0), "pos_weight"),
        (lambda x: F.triplet_margin_loss(x, x, None), "negative"),
        (lambda x: F.normalize(ARRAY), "input"),
        (lambda x: F.dropout2d(ARRAY), "input"),
        (lambda x: F.pad(ARRAY, (1, 1)), "input"),
        (lambda x: F.interpolate(ARRAY, 4), "input"),
        (lambda x: F.pixel_shuffle(ARRAY, 2), "input"),
        (lambda x: F.grid_sample(x, ARRAY), "grid"),
        (lambda x: nn.init.zeros_(nn.Linear(1, 1, bias=False).bias), "tensor"),
        (lambda x: nn.init.kaiming_normal_(nn.Linear(1, 1)), "tensor"),
        (lambda x: minidl.diff(x, prepend=0), "prepend"),
    ],
)
def test_what_should_be_a_tensor_is_named(call, label):
    with pytest.raises(TypeError, match=f"argument '{label}' must be a Tensor"):
        call(minidl.tensor(ARRAY))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.pad(x.byte(), (1, 1), value=300), RuntimeError, "300 cannot be converted to type uint8"),
        (lambda x: F.pad(x.half(), (1, 1), value=-1e9), RuntimeError, "cannot be converted to type float16"),
        (lambda x: F.pad(x, 1), ValueError, r"\(before, after\) pair"),
        (lambda x: F.interpolate(x, scale_factor=np.nan), ValueError, "positive and finite"),
        (lambda x: F.max_unpool2d(x, x.long(), 2, output_size=(9, 9)), ValueError, "output_size must end in"),
        (lambda x: F.max_unpool2d(x, x.long(), 2, output_size=(16,)), ValueError, "output_size must end in"),
        (lambda x: nn.Embedding(3, 2, _weight=x[0, 0]), ValueError, r"must be \(3, 2\)"),
        (lambda x: nn.init.trunc_normal_(x, std=0), ValueError, "std > 0"),
    ],
)
def test_a_value_that_cannot_be_meant_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(minidl.tensor(ARRAY))
