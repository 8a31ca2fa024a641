import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.gpu
def test_the_learned_filter_sharpens_a_photo_that_it_has_not_seen(capsys):
    pytest.importorskip("sklearn")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "cupy_arrays.py"))["main"]([])
    blurred, restored = map(float, re.search(r"([\d.]+) blurred, ([\d.]+) restored", capsys.readouterr().out).groups())
    assert restored < 0.9 * blurred
