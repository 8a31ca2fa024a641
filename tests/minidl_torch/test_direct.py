"""Plain graphs, which run as an autograd function of our own."""

import gc
import weakref

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from minidl_torch.direct import CompiledFunction
from tests.minidl_torch.twins import Network, assert_agree, assert_same_step, compiled, images, strictly, twins


def is_direct(tensor):
    return isinstance(tensor.grad_fn, CompiledFunction._backward_cls)


def test_activations_are_saved_in_one_bundle_that_a_hook_may_move_anywhere(card):
    def pack(x):
        if x.dtype is not torch.uint8 or not x.numel():  # batch norm on a card saves cuDNN's reserve, which is empty
            return x
        bundles.append(x)
        return torch.cat([x[:1], x])[1:]

    ours, theirs = twins(Network(), card)
    bundles = []
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        assert_same_step(strictly(ours), ours, theirs, images(card))
    assert len(bundles) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_and_inputs_are_differentiable_just_where_eagers_are(place, dynamic):
    def function(x, y, unused, count):
        count.add_(1)
        product = (x.sin() * y.detach()).flatten()
        return (x > 0).sum(), product, x.exp() + y + unused.detach(), y.detach() * 2

    outcomes, values = [], torch.randn(3, 2, 4, device=place)
    for run in (compiled(function, dynamic=dynamic), function):
        leaves, count = [value.clone().requires_grad_() for value in values], torch.zeros((), device=place)
        results = run(*leaves, count)
        assert is_direct(results[2]) == (run is not function) and count._version == 1
        assert [result.requires_grad for result in results] == [False, True, True, False]
        results[1].mul_(3).sum().backward(retain_graph=True)
        results[2].T.square().sum().backward()
        outcomes.append([*results, count, *(leaf.grad for leaf in leaves)])
    assert_agree(*outcomes)


def test_an_output_that_is_saved_too_is_guarded_and_freed(place):
    run, x = strictly(lambda x: x.tanh().T), torch.ones(2, 3, device=place, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(x).add_(1).sum().backward()
    gc.disable()
    try:
        result = run(x)
        memory = weakref.ref(result.untyped_storage())
        assert is_direct(result)
        del result
        assert memory() is None
    finally:
        gc.enable()


def test_a_second_derivative_is_refused_and_never_taken_for_zero(place):
    x = torch.ones(3, device=place, requires_grad=True)
    (slope,) = torch.autograd.grad(strictly(lambda x: x.exp().sum())(x), x, create_graph=True)
    assert_agree(slope, x.exp())
    with pytest.raises(RuntimeError, match="double backward"):
        (slope + x).sum().backward()


def test_subclasses_and_changes_of_grad_mode_are_left_to_pytorchs_wrappers(place):
    x = torch.ones(3, device=place, requires_grad=True)
    pair = compiled(lambda x: TwoTensor(x.sin(), x.cos()) * x, fullgraph=True)(x)
    assert_agree([pair.a, pair.b], [x.sin(), x.cos()])

    def tracked(x):
        with torch.enable_grad():
            return x.sin()

    with torch.no_grad():
        result = compiled(tracked)(x)
    assert_agree(torch.autograd.grad(result.sum(), x), x.cos())
    with pytest.raises(TypeError, match="plain tensors as its outputs' gradients, got TwoTensor"):
        compiled(lambda x: x.exp())(x).backward(pair.detach())
