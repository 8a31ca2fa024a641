from pathlib import Path

import pytest

from benchmarks.dry_run import H200
from minidl.core.dtypes import bfloat16
from minidl_cupy.benchmark.table import table_layers
from minidl_cupy.kernels.conv.dispatch import plan_conv
from minidl_cupy.tuning.problem import PASSES, Problem

LAYERS = table_layers(Path(__file__).parents[2] / "benchmarks" / "more-shapes.csv")


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)
def test_every_pass_has_launches_that_an_h200_takes(layer):
    for conv_pass in PASSES:
        launches = plan_conv(Problem(conv_pass, layer.geometry, bfloat16), H200).launches
        assert launches and all(launch.shared_bytes <= H200.shared_bytes for launch in launches)
        assert all(0 < launch.grid[0] < 2**31 and max(launch.grid[1:], default=1) < 2**16 for launch in launches)
