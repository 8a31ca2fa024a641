"""What only a real card shows: PyTorch's streams, allocator and CUDA graphs."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.minidl_torch.twins import Network, assert_agree, assert_same_state, compiled, images, strictly, twins

MODES = pytest.mark.parametrize("cudagraphs", [False, True])


def captured(step):
    """The graph of a step that has run once before, and the step's result."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        return graph, step()


@MODES
def test_a_whole_step_can_be_captured(cuda, cudagraphs):
    ours, theirs = twins(Network(), cuda)
    x, labels = images(cuda), torch.tensor([0, 4, 2, 1], device=cuda)
    run = strictly(lambda x, labels: F.cross_entropy(ours(x), labels), cudagraphs=cudagraphs)

    def step(model=ours, loss_of=run):
        model.zero_grad()
        (loss := loss_of(x, labels)).backward()
        return loss.detach()

    def eager_step():
        return step(theirs, lambda x, labels: F.cross_entropy(theirs(x), labels))

    graph, loss = captured(step)
    eager_step()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_agree(loss, eager_step())
        assert_same_state(ours, theirs)


def test_each_replay_of_a_users_graph_draws_anew(cuda):
    run, x = strictly(lambda x: F.dropout(x, 0.5)), torch.ones(256, device=cuda)
    graph, result = captured(lambda: run(x))
    draws = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        draws.append(result.clone())
    assert torch.equal(draws[0], draws[2]) and not torch.equal(draws[0], draws[1])


@MODES
def test_work_follows_the_current_stream(cuda, cudagraphs):
    model, x = Network().to(cuda).eval(), images(cuda)
    run, stream, late = strictly(model, cudagraphs=cudagraphs), torch.cuda.Stream(), torch.zeros_like(x)
    with torch.no_grad():
        expected = model(x)
        run(late)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(4):
                late.zero_()
                torch.cuda._sleep(20_000_000)
                result = run(late.copy_(x))
                assert_agree(result, expected)


@MODES
def test_backward_needs_no_more_memory_than_eager_and_none_of_cupys(cuda, cudagraphs):
    import cupy

    layers = [layer for _ in range(8) for layer in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())]
    model, x = nn.Sequential(*layers).to(cuda), torch.randn(256, 32, 64, 64, device=cuda)
    pool, peaks = cupy.get_default_memory_pool().total_bytes(), []
    for run in (compiled(model, options={"cudagraphs": cudagraphs}), model):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            run(x).square().mean().backward()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[0] <= 1.1 * peaks[1] and cupy.get_default_memory_pool().total_bytes() == pool


def test_a_bad_label_fails_as_in_pytorch(cuda):
    """By an assertion on the card, which no process survives."""
    script = """
import torch
loss = torch.compile(torch.nn.functional.cross_entropy, backend="minidl", options={"strict": True})
for label in (2, 3):
    print("loss", loss(torch.zeros(1, 3, device="cuda"), torch.tensor([label], device="cuda")).item(), flush=True)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.stdout.count("loss 1.09") == result.stdout.count("loss ") == 1
    assert "device-side assert" in result.stderr and "minidl: an index is out of range" in result.stdout + result.stderr
