import math

import numpy as np
import pytest

from minidl_cupy.tuning.cost import CostModel, longest
from minidl_cupy.tuning.profile import Profile, ProfiledCard

PROFILE = Profile(cycles_per_us=1000, bytes_per_us_per_sm=500, weights={"toy": {"start": 100, "row": 3, "slow": 2}})
cost = CostModel("toy", ProfiledCard("toy", 90, 4, 1 << 16, PROFILE))


def test_a_cost_is_features_times_the_profiles_weights():
    assert cost(start=1, row=10).cycles == 130
    assert (2 * cost(row=10) + cost(start=1) / 4).us == pytest.approx(0.085)
    assert cost(slow=cost(row=10)).cycles == 60
    assert cost.streaming(8000) == 4000
    with pytest.raises(KeyError, match="column"):
        cost(column=1)


@pytest.mark.parametrize(("sharpness", "cycles"), [(1, 700), (2, 500), (math.inf, 400)])
def test_overlapping_work_costs_between_its_longest_part_and_its_sum(sharpness, cycles):
    assert longest(cost(row=100), cost(start=4), sharpness=sharpness).cycles == pytest.approx(cycles)


def test_arrays_judge_many_candidates_at_once():
    rows = np.array([10, 50])
    assert longest(rows * cost(row=1), cost(start=1), sharpness=math.inf).cycles.tolist() == [100, 150]
