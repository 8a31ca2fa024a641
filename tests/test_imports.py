import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import minidl
from tests.imports import against_the_order, import_graph, read_sources, within

SOURCES = read_sources(Path(__file__).parent.parent, "minidl", "minidl_cupy", "minidl_torch")
GRAPH = import_graph(SOURCES)


def layer(package, names):
    return {f"{package}.{name}" for name in names.split()}


TENSOR = layer("minidl", "tensor autograd ops") | layer(
    "minidl.tracing", "backward composites declarations errors programs recorded.calls template tracer trees values"
)

# A module imports only from its own layer and those before it.
LAYERS = {
    "minidl": [
        layer("minidl", "core namespaces threads"),
        layer("minidl", "fusion"),
        layer("minidl", "backends jit multiprocessing numpy_backend testing"),
        TENSOR,
        layer("minidl", "tracing"),
        layer("minidl", "compiler distributed distributions linalg random"),
        layer("minidl", "nn"),
        layer("minidl", "optim serialization utils"),
        layer("minidl", "amp onnx profiler"),
        layer("minidl", "cuda"),
        layer("minidl", "accelerator check vision"),
        {"minidl", "minidl.__main__"},
    ],
    "minidl_cupy": [
        *(layer("minidl_cupy", name) for name in ("device", "tuning", "kernels", "compiler", "executor", "benchmark")),
        {"minidl_cupy", "minidl_cupy.backend"},
    ],
    "minidl_torch": [
        layer("minidl_torch", "internals options report"),
        layer("minidl_torch", "aten"),
        layer("minidl_torch", "execution"),
        layer("minidl_torch", "conversion freezing"),
        layer("minidl_torch", "pieces variant"),
        layer("minidl_torch", "region"),
        layer("minidl_torch", "graph"),
        layer("minidl_torch", "direct"),
        layer("minidl_torch", "backend benchmark"),
        {"minidl_torch"},
    ],
}

# Tensor is made of the code that computes with tensors. These close that circle, and there is no other.
BACK_REFERENCES = {
    ("minidl.tensor.declaration", "minidl.tensor.base"),  # the type of a tensor
    ("minidl.tensor.storage", "minidl.tensor.base"),  # a result is a tensor
    ("minidl.autograd.rules", "minidl.tensor.dispatch"),  # a gradient is computed like any other value
    ("minidl.autograd.views", "minidl.tensor.dispatch"),
    ("minidl.autograd.modes", "minidl.tracing.tracer"),  # the type of the trace in progress
}


def modules_of(package):
    return [module for module in GRAPH if within(module, package)]


@pytest.mark.parametrize("package", LAYERS)
def test_no_module_imports_a_later_layer(package):
    assert against_the_order(GRAPH, LAYERS[package]) == []


@pytest.mark.parametrize("package", LAYERS)
def test_every_part_of_a_package_has_its_layer(package):
    listed = set().union(*LAYERS[package])
    assert {module for module in modules_of(package) if module.count(".") == 1} <= listed <= GRAPH.keys()


@pytest.mark.parametrize("package", LAYERS)
def test_there_is_no_cycle_but_through_the_back_references(package):
    forward = {
        one: {other for other in GRAPH[one] if (one, other) not in BACK_REFERENCES} for one in modules_of(package)
    }
    TopologicalSorter(forward).prepare()  # its error names the cycle


@pytest.mark.parametrize(("one", "other"), sorted(BACK_REFERENCES))
def test_a_back_reference_is_in_use_and_stays_inside_tensors_layer(one, other):
    assert other in GRAPH[one]
    assert all(any(within(module, part) for part in TENSOR) for module in (one, other))


def test_the_core_knows_no_gpu_and_the_plugin_knows_only_the_seam():
    def imported_by(package):
        return set().union(*map(GRAPH.get, modules_of(package)))

    outside = {"cupy", "minidl_cupy", "cuda", "torch", "minidl_torch"}
    assert not {name.partition(".")[0] for name in imported_by("minidl")} & outside
    used = {".".join(name.split(".")[:2]) for name in imported_by("minidl_cupy")}
    others = {name for name in used if name.partition(".")[0] in ("minidl", "minidl_torch", "torch")}
    assert others == layer("minidl", "core fusion")


@pytest.mark.parametrize(
    "source",
    [
        "import app.high",
        "from app import high",
        "from app.high import *",
        "from . import high",
        "from .high import Thing as Other",
        "def late():\n    from app.high import Thing",
        "if TYPE_CHECKING:\n    from app.high import Thing",
        "def __getattr__(name):\n    import app.high",
        "importlib.import_module('app.high')",
        "from importlib import import_module as load\nload('.high', 'app')",
        "import_module(f'app.{name}')",
        "import_module('app.' + name)",
        "__import__(name)",
        "pkgutil.resolve_name('app.high.Thing')",
        "factory = partial(load, 'app.high:Thing')",
        "sys.modules['app.high']",
    ],
)
def test_every_kind_of_import_counts(source):
    graph = import_graph({"app.__init__": "", "app.low": source, "app.high": "import app.low"})
    assert against_the_order(graph, [{"app.low"}, {"app.high"}]) == [("app.low", "app.high")]


def test_tensors_methods_are_inherited():
    tensor = minidl.Tensor
    for name in ("sum", "add_", "T", "__add__", "__getitem__", "backward", "shape"):
        assert name not in vars(tensor) and any(name in vars(base) for base in tensor.__mro__[1:])
    assert type(minidl.ones(2).sum()) is tensor


def test_the_declared_tensor_is_never_taken_for_the_class_itself():
    """At run time it is a base, so it lacks the methods, and is the type of no tensor."""

    def used_as_class(node):
        match node:
            case ast.Call(ast.Name("getattr" | "hasattr" | "_new_object") | ast.Attribute(attr="__new__"), operands):
                return operands[:1]
            case ast.Call(value) | ast.Attribute(value):
                return [value]
            case ast.Compare(left, _, others):
                return [left, *others, *(item for other in others for item in getattr(other, "elts", ()))]
            case ast.ClassDef(bases=bases):
                return bases
        return []

    wrong = [
        (path, operand.lineno)
        for path, source in SOURCES.items()
        if "minidl.tensor.declaration" in GRAPH[path.removesuffix(".__init__")]
        for node in ast.walk(ast.parse(source))
        for operand in used_as_class(node)
        if isinstance(operand, ast.Name) and operand.id == "Tensor"
    ]
    assert wrong == []
