import numpy as np
import pytest
import torch

import minidl
from tests.nn.oracle import assert_close, compare, derivatives, leaves, normal, twins

HIDDEN = np.triu(np.ones((3, 5), bool), 2)
PADDING = np.arange(5) >= np.array([[5], [3]])
CASES = {
    "plain": ({}, {}),
    "batch_first": (dict(batch_first=True, bias=False), dict(average_attn_weights=False)),
    "other_widths": (dict(kdim=3, vdim=6), dict(attn_mask=HIDDEN, key_padding_mask=PADDING)),
    "extra_keys": (dict(add_bias_kv=True, add_zero_attn=True), dict(attn_mask=HIDDEN, key_padding_mask=PADDING)),
    "float_masks": ({}, dict(attn_mask=normal(4, 3, 5), key_padding_mask=normal(2, 5))),
    "causal": ({}, dict(attn_mask=np.triu(np.ones((3, 5), bool), 1), is_causal=True)),
}


def check(settings, options, arrays, arrange=lambda inputs: inputs):
    results, layers = [], twins(lambda nn: nn.MultiheadAttention(8, 2, **settings))
    for library, layer in zip((minidl, torch), layers, strict=True):
        inputs = leaves(library, arrays)
        given = {name: library.tensor(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
        outputs = tuple(x for x in layer(*arrange(inputs), **given) if x is not None)
        results.append(derivatives(library, outputs, [*inputs, *layer.parameters()], 1))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("settings, options", CASES.values(), ids=CASES)
def test_outputs_weights_and_gradients_match_pytorch(settings, options, need_weights):
    arrays = [normal(3, 2, 8), normal(5, 2, settings.get("kdim", 8)), normal(5, 2, settings.get("vdim", 8), seed=1)]
    arrays = [array.swapaxes(0, 1) for array in arrays] if settings.get("batch_first") else arrays
    check(settings, options | {"need_weights": need_weights}, arrays)


@pytest.mark.parametrize("shape, padding", [((5, 8), PADDING[1]), ((2, 5, 8), PADDING)])
def test_self_attention_matches_pytorch_with_and_without_a_batch(backend, shape, padding):
    options = dict(key_padding_mask=padding, need_weights=len(shape) == 2)
    check(dict(batch_first=True), options, [normal(*shape)], lambda inputs: inputs * 3)


def test_static_keys_and_values_take_the_place_of_the_projected_ones():
    def attend(F, x, weight, out, key, value):
        parameters = weight, None, None, None, False, 0.0, out, None
        return F.multi_head_attention_forward(x, x, x, 4, 2, *parameters, static_k=key, static_v=value)

    compare(attend, normal(3, 2, 4), normal(12, 4), normal(4, 4), normal(4, 5, 2), normal(4, 5, 2, seed=1))


@pytest.mark.parametrize("need_weights", [True, False])
def test_dropout_acts_in_training_only(need_weights):
    layer, x = minidl.nn.MultiheadAttention(8, 2, dropout=1.0), minidl.randn(3, 2, 8)
    assert not layer(x, x, x, need_weights=need_weights)[0].any()
    assert layer.eval()(x, x, x, need_weights=need_weights)[0].all()


def test_a_mask_of_another_shape_is_refused():
    x = minidl.ones(3, 2, 8)
    with pytest.raises(RuntimeError, match=r"key_padding_mask must have shape \(2, 3\), got \(3, 2\)"):
        minidl.nn.MultiheadAttention(8, 2)(x, x, x, x[..., 0] > 0)
