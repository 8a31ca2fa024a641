import ast
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import minidl
from minidl.core.switches import switches

ROOT = Path(__file__).parent.parent

# A package imports only from the layers below its own.
LAYERS = [
    {"core", "namespaces"},
    {"autograd", "fusion", "numpy_backend"},
    {"tensor"},
    {"tracing", "amp"},
    {"ops"},
]


def imports(path):
    """What a file imports when it is loaded or run, leaving out what only a type checker sees."""
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            pending += node.orelse
        elif not (isinstance(node, ast.FunctionDef) and node.name == "__getattr__"):  # a lazy re-export
            pending += ast.iter_child_nodes(node)


def edges(package):
    for path in (ROOT / package).rglob("*.py"):
        for name in imports(path):
            yield path.relative_to(ROOT), name.split(".")


def test_imports_point_one_way():
    def layer(name):
        return next((number for number, names in enumerate(LAYERS) if name in names), len(LAYERS))

    wrong = [
        (str(path), ".".join(target))
        for path, target in edges("minidl")
        if target[0] == "minidl" and layer(own := Path(path.parts[1]).stem) < len(LAYERS)
        if target[1:2] != [own] and layer("".join(target[1:2])) >= layer(own)
    ]
    assert wrong == []


def test_the_core_knows_no_gpu_and_the_plugin_knows_only_the_seam():
    foreign = {"cupy", "minidl_cupy", "cuda", "torch"}
    assert [(path, target) for path, target in edges("minidl") if target[0] in foreign] == []
    used = {tuple(target[:2]) for _, target in edges("minidl_cupy") if target[0] in ("minidl", "torch")}
    assert used <= {("minidl", "core"), ("minidl", "fusion")}


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_import_loads_nothing_heavy_and_takes_at_most_twice_numpys_time(monkeypatch):
    script = (
        "import sys, time; start = time.thread_time(); import numpy; middle = time.thread_time(); import minidl;"
        "print(middle - start, time.thread_time() - start, *sys.modules)"
    )
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    runs = [python("-c", script).split() for _ in range(5)]
    assert not {"cupy", "minidl_cupy", "scipy", "tqdm", "safetensors", "mpi4py", "hypothesis", "torch"} & {*runs[0]}
    # Within a run the load on the machine sways both times alike.
    assert statistics.median(float(run[1]) / float(run[0]) for run in runs) <= 2


def test_python_m_minidl_reports_the_version_and_every_backend():
    report = python("-m", "minidl")
    assert f"minidl {minidl.__version__}" in report and "backend numpy: works" in report and "backend cupy:" in report


@pytest.mark.parametrize("owner", [minidl, minidl.cuda, minidl.amp, minidl.autograd, minidl.backends, minidl.ones(1)])
def test_a_missing_name_says_that_minidl_lacks_it(owner):
    with pytest.raises(AttributeError, match=r"'fft'.*minidl does not implement it"):
        owner.fft  # noqa: B018


def test_pytorchs_flags_are_our_switches(monkeypatch):
    cudnn = minidl.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)
    assert switches.autotune
    monkeypatch.setattr(cudnn, "deterministic", True)
    assert not switches.autotune
    monkeypatch.setattr(cudnn, "allow_tf32", False)
    monkeypatch.setattr(minidl.backends.cuda.matmul, "allow_tf32", True)
    assert (minidl.get_float32_conv_precision(), minidl.get_float32_matmul_precision()) == ("highest", "high")
    with pytest.raises(AttributeError, match="try benchmark"):
        cudnn.benchmarks = True
    with pytest.raises(ValueError, match="got 'low'"):
        minidl.set_float32_conv_precision("low")
