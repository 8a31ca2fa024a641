"""Plans are pure functions, and are checked here with no kernel."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl.core.dtypes import FLOATS
from minidl.core.errors import ShapeError
from minidl_cupy.device.kernel import TensorMap
from minidl_cupy.tuning.plan import WORKSPACE_LIMIT
from tests.emulator.device import _check_tensor_map
from tests.minidl_cupy.kernels.conv.fused import FULL_HOPPER
from tests.minidl_cupy.kernels.matmul.harness import make_problem, plans_of

sizes = st.one_of(st.integers(1, 300), st.integers(1, 4000).map(lambda size: 8 * size))


@given(
    st.tuples(sizes, sizes, sizes),
    st.sampled_from(["kk", "kt", "tk", "tt"]),
    st.sampled_from(FLOATS),
    st.sampled_from([(), (), (5,), (3, 2, 7)]),
    st.sampled_from(["plain", "sums"]),
)
def test_every_plan_is_within_the_cards_limits(sizes, majors, dtype, batch, kind):
    plans = plans_of(make_problem(*sizes, majors, dtype, batch=batch), FULL_HOPPER, kind)
    assert len({plan.algorithm for plan in plans}) == len(plans)
    for plan in plans:
        launch = plan.launches[0]
        assert plan.workspace_bytes <= WORKSPACE_LIMIT and launch.shared_bytes <= FULL_HOPPER.shared_bytes
        assert launch.grid[0] % launch.kernel.cluster == 0 and (kind == "plain" or plan.statistics_slots)
        if plan.family == "wgmma":  # a split with no K tile would never leave its main loop
            assert launch.params["work"]["k_splits"]["k_tiles"] >= 1 and launch.params["stages"]["stages"] >= 3
    for _, hole in plans[0].launches[0].packed.holes:
        if isinstance(hole, TensorMap):
            _check_tensor_map(hole, 0)


def test_sizes_are_no_part_of_a_kernel():
    def kernels(*sizes):
        return {plan.algorithm: plan.launches[0].kernel for plan in plans_of(make_problem(*sizes), FULL_HOPPER)}

    first, second = kernels(4000, 1000, 520), kernels(2999, 3008, 1096)
    shared = first.keys() & second.keys()
    assert len(shared) > 8 and all(first[name] == second[name] for name in shared)


def test_a_long_thin_product_is_split_to_fill_the_card():
    launch = plans_of(make_problem(96, 384, 400_000, "tt"), FULL_HOPPER)[0].launches[0]
    assert launch.grid[0] > 120


def test_too_many_rows_are_refused():
    with pytest.raises(ShapeError, match="at most 2147418112 rows in all, got 4294967296"):
        plans_of(make_problem(1 << 16, 8, 8, batch=(1 << 16,)), FULL_HOPPER)
