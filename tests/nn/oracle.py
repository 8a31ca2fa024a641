"""Runs the same code under minidl and PyTorch, and compares values and gradients."""

import numpy as np
import torch

import minidl

# Float64 sums of at most a few thousand terms of size about 1, through second derivatives.
TOLERANCE = 1e-9


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def host(tensor):
    tensor = tensor.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy().copy()


def assert_close(ours, theirs, tolerance=TOLERANCE):
    assert tuple(ours.shape) == tuple(theirs.shape)
    assert str(ours.dtype).split(".")[1] == str(theirs.dtype).split(".")[1]
    np.testing.assert_allclose(host(ours), host(theirs), rtol=tolerance, atol=tolerance)


def assert_rounded(ours, exact, roundings=1, terms=1):
    """`ours` is within so many roundings of a float64 result, after a float32 sum of `terms` terms."""
    exact = host(exact)
    error = roundings * minidl.finfo(ours.dtype).eps / 2 + 8 * np.sqrt(terms) * 2.0**-24
    np.testing.assert_allclose(host(ours), exact, rtol=0, atol=error * np.abs(exact).max())


def leaves(library, arrays):
    return [None if array is None else library.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]


def gradients(library, outputs, inputs, keep):
    """The gradients of a fixed random projection of the outputs, with zeros for what they don't depend on."""
    outputs = [output for output in outputs if output.requires_grad]
    if not outputs or not inputs:
        return [library.zeros_like(given) for given in inputs]
    weights = [library.tensor(normal(*output.shape, seed=9 + keep)).to(output.dtype) for output in outputs]
    found = library.autograd.grad(outputs, inputs, weights, create_graph=keep, allow_unused=True)
    return [library.zeros_like(given) if one is None else one for one, given in zip(found, inputs, strict=True)]


def derivatives(library, outputs, inputs, order):
    results = found = list(outputs) if isinstance(outputs, tuple) else [outputs]
    inputs = [given for given in inputs if given is not None and given.requires_grad]
    for remaining in reversed(range(order)):
        found = gradients(library, found, inputs, keep=remaining > 0)
        results = results + found
    return results


def compare(function, *arrays, order=1, tolerance=TOLERANCE):
    """Checks `function(F, *tensors)` and its derivatives up to `order`, where F is each library's `nn.functional`."""
    results = []
    for library in (minidl, torch):
        tensors = leaves(library, arrays)
        results.append(derivatives(library, function(library.nn.functional, *tensors), tensors, order))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, tolerance)


def twins(build):
    """`build(nn)` under both libraries, in float64 and with the same state."""
    torch.manual_seed(0)
    ours, theirs = build(minidl.nn).double(), build(torch.nn).double()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({name: minidl.tensor(host(value)) for name, value in theirs.state_dict().items()})
    return ours, theirs


def compare_modules(build, *arrays):
    """Checks outputs, gradients and state over two training calls and one in `eval()` mode."""
    pair = twins(build)
    for training in (True, True, False):
        results = []
        for library, module in zip((minidl, torch), pair, strict=True):
            tensors = leaves(library, arrays)
            outputs = module.train(training)(*[tensor.clone() for tensor in tensors])
            results.append(derivatives(library, outputs, [*tensors, *module.parameters()], 1))
            results[-1] += module.state_dict().values()
        for ours, theirs in zip(*results, strict=True):
            assert_close(ours, theirs)
