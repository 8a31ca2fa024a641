"""Where the timed launches point, seen by a stand-in for CuPy."""

from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from minidl_cupy.kernels.conv.arguments import make_problem
from minidl_cupy.kernels.conv.dispatch import plan_conv
from tests.emulator import HOPPER

pytest.importorskip("cupy")

from minidl_cupy.device import streams
from minidl_cupy.tuning import measure


def test_buffers_rotate_inside_the_scratch_memory_and_never_overlap(monkeypatch):
    cupy, device, base = MagicMock(), MagicMock(), 1 << 40
    problem = make_problem("conv", "weight_grad", (3, 9, 9, 40), (24, 3, 3, 40), "float16", splits=2)
    device.properties.rates.l2_bytes = problem.nbytes
    cupy.cuda.runtime.memGetInfo.return_value, cupy.cuda.get_elapsed_time.side_effect = (1 << 30,), [0.8, 0.4, 0.6]
    cupy.asarray, cupy.tile.return_value.data = lambda array: array, SimpleNamespace(ptr=base)
    for module in (measure, streams):
        monkeypatch.setattr(module, "cupy", cupy)
    plan = plan_conv(problem, HOPPER)

    assert measure.measure_plans([plan], problem.sizes, problem.dtype, device) == [400 / 8]
    assert cupy.empty.call_args.args[0] == plan.workspace_bytes > 0
    calls, (noise, repeats) = [call.args for call in device.launch.call_args_list], cupy.tile.call_args.args
    assert [launch for launch, _ in calls] == [*plan.launches] * 8
    spans = sorted({(at[b.buffer], at[b.buffer] + 2 * size) for _, at in calls for b, size in problem.sizes.items()})
    assert len(spans) == 3 * 3 and all(start % 512 == 0 for start, _ in spans)
    assert all(low <= high for low, high in pairwise([base, *sum(spans, ()), base + noise.nbytes * repeats]))
