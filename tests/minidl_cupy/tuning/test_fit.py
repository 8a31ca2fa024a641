"""The fitter, on a simulated card whose true weights are known."""

import math

import numpy as np
import pytest

from minidl_cupy.tuning.cost import CostModel, longest
from minidl_cupy.tuning.fit import Timings
from minidl_cupy.tuning.profile import Profile, ProfiledCard

TRUE = {"tiled": {"start": 900, "mma": 2, "load": 5, "slow": 1.5, "unused": 7}, "plain": {"start": 300, "mma": 6}}
PROBLEMS = 80
FOLDS = np.arange(PROBLEMS) % 4


def costs(weights, work):
    gpu = ProfiledCard("toy", 90, 4, 1 << 16, Profile(1000, 500, weights))
    tiled, plain = CostModel("tiled", gpu), CostModel("plain", gpu)
    for at, (mmas, loads) in enumerate(work):
        loading = tiled(slow=tiled(load=loads)) if at % 2 else tiled(load=loads)
        yield tiled(start=1, unused=0) + longest(2 * tiled(mma=mmas), loading, sharpness=math.inf if at % 3 else 3)
    yield plain(start=1, mma=work[0][0] / 2)


def timings(noise=0.01, **wrong):
    """Planned with these weights of `tiled`, and timed with the true ones."""
    generator, planned = np.random.default_rng(0), TRUE | {"tiled": TRUE["tiled"] | wrong}
    problems = []
    for _ in range(PROBLEMS):
        work = 2 ** (generator.uniform(7, 12) + generator.uniform(-1, 1, (generator.integers(2, 7), 2)))
        times = [cost.us * math.exp(generator.normal(0, noise)) for cost in costs(TRUE, work)]
        problems.append(list(zip(costs(planned, work), times, strict=True)))
    return Timings(problems), problems


def test_the_fitter_weighs_a_cost_as_its_planner_did():
    found, problems = timings(load=1)
    expected = [cost.cycles for problem in problems for cost, _ in problem]
    np.testing.assert_allclose(np.exp(found.estimated(found.weights)), expected, rtol=1e-12)
    chosen = [min(problem, key=lambda pair: pair[0].us)[1] / min(us for _, us in problem) for problem in problems]
    np.testing.assert_allclose(np.exp(found.regrets(found.weights)), chosen, rtol=1e-12)


def test_wrong_weights_are_found_again_and_a_right_model_is_left_alone():
    found, _ = timings(start=2000, mma=4, load=2, slow=1)
    weights, held_out = found.refit(FOLDS)
    # About 400 timings with 1% of noise, less a small pull towards the old weights.
    assert weights == pytest.approx({("tiled", name): value for name, value in TRUE["tiled"].items()}, rel=0.05)
    assert held_out.mean() < found.regrets(found.weights).mean() / 2


def test_weights_stay_if_they_are_right_or_are_asked_to():
    for (found, _), keep in ((timings(noise=0.05), ()), (timings(load=2), ("tiled", "plain"))):
        weights, held_out = found.refit(FOLDS, keep)
        assert not weights and held_out.tolist() == found.regrets(found.weights).tolist()


def test_a_fit_does_not_see_the_problems_that_are_held_out():
    found, _ = timings(load=2)
    before = found.fit(FOLDS != 0)
    found.measured[found.starts[FOLDS == 0]] += 1
    assert found.fit(FOLDS != 0) == before != found.fit(FOLDS != 1)
