"""Runs one function under PyTorch and under minidl, and compares results, gradients and errors."""

import warnings

import numpy as np
import pytest
import torch

import minidl
from tests.ops.drawing import Type

ERROR_KINDS = (IndexError, TypeError, ValueError, RuntimeError)
# The longest sum or chain of operations in the tables has a few hundred terms, whose errors add up like a random walk.
ROUNDINGS = 32


def dtype_name(tensor):
    return str(tensor.dtype).rpartition(".")[2]


def convert(library, value, leaves=None):
    """Replaces arrays by tensors. With `leaves`, float ones require gradients and are listed there."""
    if isinstance(value, np.ndarray):
        dtype = getattr(library, value.dtype.name)
        tensor = library.tensor(value.astype(np.float32) if value.dtype.name == "bfloat16" else value, dtype=dtype)
        if leaves is not None and tensor.is_floating_point():
            leaves.append(tensor.requires_grad_())
            return tensor.clone()
        return tensor
    if isinstance(value, Type):
        return getattr(library, value.name)
    if isinstance(value, dict):
        return {key: convert(library, item, leaves) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(convert(library, item, leaves) for item in value)
    return value


def values_of(tensor):
    tensor = tensor.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)


def relative_error(names):
    """Two roundings to the coarsest of the float dtypes, and `ROUNDINGS` in the dtype that it computes in."""
    limits = [torch.finfo(getattr(torch, name)) for name in names if "float" in name]
    epsilon = max(limit.eps for limit in limits)
    return 2 * epsilon + ROUNDINGS * min(epsilon, torch.finfo(torch.float32).eps)


def assert_same(actual, expected, involved=()):
    """`involved` names other dtypes whose rounding the result may have met."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, minidl.Tensor)
        assert (tuple(actual.shape), dtype_name(actual)) == (tuple(expected.shape), dtype_name(expected))
        got, wanted = values_of(actual), values_of(expected)
        if expected.is_floating_point():
            error = relative_error([dtype_name(expected), *involved])
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(got, wanted, rtol=error, atol=error * scale)
        else:
            np.testing.assert_array_equal(got, wanted)
    elif isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        assert getattr(actual, "_fields", ()) == getattr(expected, "__match_args__", ())
        for got, wanted in zip(actual, expected, strict=True):
            assert_same(got, wanted, involved)
    elif isinstance(expected, torch.dtype):
        assert actual is getattr(minidl, str(expected).removeprefix("torch."))
    else:
        assert actual == expected


def _differentiable(results):
    results = results if isinstance(results, tuple | list) else [results]
    return {at: result for at, result in enumerate(results) if getattr(result, "requires_grad", False)}


def _gradients(library, outputs, leaves):
    """Of a weighted sum of the outputs. The weights are exact in every dtype."""
    weights = [
        library.tensor((np.arange(output.numel()).reshape(output.shape) * 5 % 7 - 2.5) / 2, dtype=output.dtype)
        for output in outputs
    ]
    gradients = (
        library.autograd.grad(list(outputs), leaves, weights, allow_unused=True) if weights else [None] * len(leaves)
    )
    return [library.zeros_like(leaf) if got is None else got for got, leaf in zip(gradients, leaves, strict=True)]


def _assert_same_gradients(actual, expected, our_leaves, their_leaves):
    ours, theirs = _differentiable(actual), _differentiable(expected)
    try:
        wanted = _gradients(torch, theirs.values(), their_leaves)
    except RuntimeError:  # PyTorch has no formula for this one
        return
    assert ours.keys() <= theirs.keys()  # an output whose gradient is always zero may have none
    if not theirs:
        return
    involved = [dtype_name(tensor) for tensor in (*theirs.values(), *their_leaves)]
    for got, gradient in zip(_gradients(minidl, ours.values(), our_leaves), wanted, strict=True):
        assert (got.shape, dtype_name(got)) == (gradient.shape, dtype_name(gradient))
        # PyTorch rounds each step of a 16-bit gradient, so it is no reference there. Nor is it at a pole.
        finite = all(tensor.isfinite().all() for tensor in (*theirs.values(), *wanted))
        if finite and not {"float16", "bfloat16"} & set(involved):
            assert_same(got, gradient, involved)


def compare(function, args, kwargs=None, gradients=True):
    """Checks `function(library, *args, **kwargs)`. Returns whether PyTorch gave a result, and not an error."""
    ours, theirs = ([], []) if gradients else (None, None)
    our_args, our_kwargs = convert(minidl, (args, kwargs or {}), ours)
    their_args, their_kwargs = convert(torch, (args, kwargs or {}), theirs)
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = function(torch, *their_args, **their_kwargs)
    except ERROR_KINDS as error:
        if "not implemented for" not in str(error):  # a dtype that PyTorch lacks a kernel for is no rule of the API
            with pytest.raises(next(kind for kind in ERROR_KINDS if isinstance(error, kind))):
                function(minidl, *our_args, **our_kwargs)
        return False
    actual = function(minidl, *our_args, **our_kwargs)
    assert_same(actual, expected)
    if gradients:
        _assert_same_gradients(actual, expected, ours, theirs)
    return True
