"""Inference keeps no work on weights unless it is asked to, and then notices each change that PyTorch tells of."""

import gc
import weakref

import pytest
import torch

from minidl_torch import freezing
from tests.minidl_torch.twins import Network, assert_agree, assert_same_step, images, strictly, twins


def step(model, **options):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), lr=0.1, **options).step()


NOTICED = {
    "in place": lambda model: model.first.weight.mul_(2),
    "a buffer": lambda model: model.norm.running_var.add_(1),
    "new data": lambda model: setattr(model.second.weight, "data", model.second.weight + 1),
    "a state dict": lambda model: model.load_state_dict(Network().state_dict()),
    "an optimizer": step,
    "a fused optimizer": lambda model: step(model, fused=True),
}
UNTOLD = {
    "through data": lambda model: model.first.weight.data.mul_(2),
    "through DLPack": lambda model: torch.from_dlpack(model.norm.weight.detach()).add_(1),
    "a batch norm in training": lambda model: model.norm.train()(model.norm.bias.new_ones(2, 8, 2, 2)),
}


@pytest.fixture
def folds(monkeypatch):
    """Gains an item each time that work on weights is done."""
    runs, executable = [], freezing.executable

    class Counted:
        def __init__(self, *arguments):
            self.run = executable(*arguments)
            self.rehearse = self.run.rehearse

        def __call__(self, inputs):
            runs.append(len(inputs))
            return self.run(inputs)

    monkeypatch.setattr(freezing, "executable", Counted)
    return runs


@pytest.mark.parametrize(("frozen", "changes"), [(False, NOTICED | UNTOLD), (True, NOTICED)])
@torch.no_grad()
def test_a_changed_weight_is_noticed(place, folds, frozen, changes):
    model, x = Network().to(place).eval(), images(place)
    run = strictly(model, freezing=frozen)
    for change in changes.values():
        before = run(x)
        change(model)
        assert not torch.allclose(model.eval()(x), before)
        assert_agree(run(x), model(x))
    assert len(folds) == frozen * (1 + len(changes))


@torch.no_grad()
def test_freezing_changes_no_bit(card):
    model, x = Network().to(card).eval(), images(card)
    with torch.autocast(card.type, torch.bfloat16):
        assert torch.equal(strictly(model, freezing=True)(x), strictly(model)(x))


@torch.no_grad()
def test_each_model_is_folded_once_for_all_sizes_and_freed_with_its_weights(place, folds):
    models = [Network().to(place).eval() for _ in range(2)]
    run = torch.compile(lambda model, x: model(x), backend="minidl", dynamic=True, options={"freezing": True})
    for count in (4, 5, 6):
        step(Network(), fused=True)
        for model in models:
            assert_agree(run(model, x := images(place, count)), model(x))
    assert len(folds) == 2
    gc.collect()
    kept = [weakref.ref(entry.results[0]) for folder in freezing._folders for entry in folder.kept.values()]
    del models[-1], model
    gc.collect()
    assert sum(result() is None for result in kept) == 1


def test_weights_that_have_no_version_are_never_kept(place):
    with torch.inference_mode():
        model, x = Network().to(place).eval(), images(place)
        run = strictly(model, freezing=True)
        run(x)
        model.first.weight.mul_(2)
        assert_agree(run(x), model(x))


def test_training_is_never_frozen(place, folds):
    ours, theirs = twins(Network(), place)
    assert_same_step(strictly(ours, freezing=True), ours, theirs, images(place))
    assert not folds


@torch.no_grad()
def test_a_captured_graph_sees_the_weights_of_the_latest_call(cuda):
    model, x = Network().to(cuda).eval(), images(cuda)
    run, graph = strictly(model, freezing=True), torch.cuda.CUDAGraph()
    run(x)
    with torch.cuda.graph(graph):
        result = run(x)
    model.load_state_dict(Network().state_dict())
    run(x)
    graph.replay()
    assert_agree(result, model(x))
