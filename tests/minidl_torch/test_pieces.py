"""How a graph is cut."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from minidl_torch.graph import CompiledGraph, outputs_of
from minidl_torch.pieces import calls_of, cut


def traced(function, *inputs, lacking=("sin", "cos")):
    gm = make_fx(function, tracing_mode="fake")(*inputs)
    return gm, {node: "lacking" for node in calls_of(gm) if node.name.rstrip("_0123456789") in lacking}


def names(pieces):
    return [(piece.is_ours, " ".join(node.name for node in piece.nodes)) for piece in pieces]


def test_a_region_ends_only_where_it_needs_what_pytorch_makes_of_it():
    def function(x):
        doubled = x * 2
        early, late = x.sin(), doubled.cos()
        return (doubled + early).exp(), late - 1

    pieces = cut(*traced(function, torch.ones(2)))
    assert names(pieces) == [(False, "sin"), (True, "mul add exp"), (False, "cos"), (True, "sub")]


def test_a_write_to_an_input_keeps_its_place_among_the_reads():
    def function(x, y):
        doubled = y * 2
        before = torch.atan2(x, doubled)
        x.copy_(doubled)
        return before, x.sin()

    ours, theirs = torch.rand(2, 4).expand(2, 2, 4).clone()
    gm, unsupported = traced(function, *ours, lacking=("atan", "sin"))
    results = CompiledGraph(gm, unsupported, outputs_of(gm), (), {}, False)(list(ours))
    assert all(map(torch.equal, [*results, ours], [*function(*theirs), theirs]))


def test_pytorchs_nodes_get_the_strides_that_they_were_traced_with():
    def function(x, weight):
        features = torch.conv2d(x, weight)
        return [features.transpose(0, 1)[0].as_strided((3,), (5,)), features.sin().view(-1)]

    inputs = [torch.randn(2, 3, 4, 4), torch.randn(4, 3, 2, 2)]
    gm, unsupported = traced(function, *inputs, lacking=("as_strided", "sin", "view"))
    results = CompiledGraph(gm, unsupported, (), (), {}, False)(inputs.copy())
    torch.testing.assert_close(results, function(*inputs))
