import copy

import numpy as np
import pytest
import torch

import minidl
from minidl import nn
from tests.nn.oracle import assert_close, compare_modules, host, leaves, normal, twins

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [*[("clip_grad_norm_", given) for given in [(1,), (100,), (1, 1), (1, "inf")]], ("clip_grad_value_", (0.5,))],
)
def test_clipping_matches_pytorch(name, arguments):
    results = []
    for library in (minidl, torch):
        *parameters, unused = leaves(library, [normal(3, 4), normal(5), normal(), normal(2)])
        sum(parameter.square().sum() for parameter in parameters).backward()
        norm = getattr(library.nn.utils, name)(iter([*parameters, unused]), *arguments)
        results.append([parameter.grad for parameter in parameters] + [norm] * (norm is not None))
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_a_non_finite_norm_can_be_an_error_that_leaves_the_gradients():
    parameter = nn.Parameter(minidl.ones(2))
    parameter.grad = minidl.tensor([np.inf, 1.0])
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.utils.clip_grad_norm_(parameter, 1, error_if_nonfinite=True)
    assert parameter.grad.tolist() == [np.inf, 1]


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.utils.weight_norm(nn.Conv1d(3, 4, 2)),
        lambda nn: nn.utils.weight_norm(nn.Conv1d(3, 4, 2), dim=None),
        lambda nn: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2)),
        lambda nn: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2), dim=1),
        lambda nn: nn.utils.spectral_norm(nn.Conv1d(3, 4, 2)),
        lambda nn: nn.utils.parametrizations.spectral_norm(nn.ConvTranspose1d(3, 4, 2), n_power_iterations=2),
        lambda nn: nn.utils.parametrize.register_parametrization(nn.Conv1d(3, 4, 2), "bias", nn.Softplus()),
    ],
)
def test_reparametrized_layers_match_pytorch(build):
    compare_modules(build, normal(2, 3, 5))


@pytest.mark.parametrize(
    ("add", "remove"),
    [
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
        (nn.utils.parametrizations.weight_norm, nn.utils.parametrize.remove_parametrizations),
        (nn.utils.parametrizations.spectral_norm, nn.utils.parametrize.remove_parametrizations),
    ],
)
def test_removing_a_normalization_keeps_the_function_and_spares_copies(add, remove):
    layer, input = add(nn.Linear(3, 4).double()), minidl.tensor(normal(2, 3))
    twin = copy.deepcopy(layer)
    before = layer.eval()(input)
    remove(layer, "weight")
    assert type(layer) is nn.Linear and set(layer.state_dict()) == {"weight", "bias"}
    assert_close(layer(input), before)
    assert_close(twin.eval()(input), before)


def test_assigning_a_normalized_weight_sets_its_length_and_direction():
    layer, wanted = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4).double()), minidl.tensor(normal(4, 3))
    layer.weight = wanted
    assert_close(layer.weight, wanted)


def test_parameters_round_trip_through_a_vector():
    ours, theirs = twins(lambda nn: nn.Linear(3, 2))
    vector = nn.utils.parameters_to_vector(ours.parameters())
    assert_close(vector, torch.nn.utils.parameters_to_vector(theirs.parameters()))
    nn.utils.vector_to_parameters(vector * 2, ours.parameters())
    assert (host(ours.bias) == 2 * host(theirs.bias)).all()


def test_initializing_after_the_older_spectral_norm_reaches_the_trained_weight():
    layer = minidl.nn.utils.spectral_norm(minidl.nn.Linear(2, 2))
    minidl.nn.init.constant_(layer.weight, 3)
    assert layer.weight_orig.tolist() == [[3, 3], [3, 3]]
