import re
import runpy
from pathlib import Path


def test_both_planted_mistakes_are_shrunk_to_their_smallest_cases_and_both_repairs_pass(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gradient_tests.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.findall(r"^(\w+): passed", printed, re.MULTILINE) == ["Shift", "TapBackend"]
    assert re.findall(r"^ +(\w+=-?\d+),", printed, re.MULTILINE) == [
        *("rows=1", "width=3", "by=1"),
        *("channels=1", "kernel=2", "stride=1", "dilation=2", "padding=0", "spare=0"),
    ]
