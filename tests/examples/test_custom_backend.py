import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_backend.py"


def run(*arguments):
    finished = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_the_example_backend_passes_the_conformance_suite():
    lines = run("-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", EXAMPLE).splitlines()
    assert " passed" in lines[-1]
    assert {line.rpartition(": ")[2] for line in lines if line.startswith("SKIPPED")} == {
        f"the core stands in for {optional}" for optional in ("Attention", "Resample")
    }


def test_a_model_learns_on_the_example_backend():
    last = run(EXAMPLE).splitlines()[-1]
    assert "on wide" in last
    assert float(last.split()[-1]) < 0.5
