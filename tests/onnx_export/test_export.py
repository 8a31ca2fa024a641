import io
import sys

import pytest

import minidl
from minidl import nn
from minidl.onnx import OnnxExporterError, TrainingMode, export
from tests.onnx_export.runtime import assert_same_outputs, onnx, session


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(300, 2), nn.BatchNorm1d(2)
        self.register_buffer("scale", minidl.tensor([1.0, 2.0]))

    def forward(self, left, right, negate=False):
        self.last = self.norm(self.layer(left)) * float(self.scale.sum()) + right.T
        return {"sum": -self.last if negate else self.last, "both": (minidl.cat([left, left]), None)}


def examples(batch):
    return minidl.randn(batch, 300), minidl.randn(2, batch)


def declared(values):
    return {each.name: [d.dim_param or d.dim_value for d in each.type.tensor_type.shape.dim] for each in values}


def test_pytorchs_usual_call_writes_a_file_and_leaves_the_model_as_it_was(tmp_path, backend):
    model = Pair()
    model.layer.eval()
    export(
        model,
        examples(1),
        tmp_path / "pair.onnx",
        export_params=True,
        opset_version=17,
        do_constant_folding=True,
        input_names=["a", "b"],
        output_names=["sum"],
        dynamic_axes={"a": {0: "n"}, "b": {1: "n"}, "sum": {0: "n"}},
    )
    assert (model.training, model.layer.training, hasattr(model, "last")) == (True, False, False)
    assert model.norm.num_batches_tracked.item() == 0
    onnx.checker.check_model(tmp_path / "pair.onnx", full_check=True)
    graph = onnx.load(tmp_path / "pair.onnx").graph
    assert declared(graph.input) == {"a": ["n", 300], "b": [2, "n"]}
    assert declared(graph.output) == {"sum": ["n", 2], "output_1": [0, 300]}
    assert "layer.weight" in [each.name for each in graph.initializer]
    assert_same_outputs(session(tmp_path / "pair.onnx"), model.eval(), *examples(3))


@pytest.mark.parametrize(
    "extra, options",
    [
        ((True,), dict(dynamic_shapes=({0: "n"}, [None, "n"], None))),
        (({"negate": True},), dict(dynamic_axes={"left": [0], "right": [-1]})),
        ((), dict(kwargs={"negate": True}, dynamic_shapes={"left": {0: "n"}, "right": {1: "n"}}, dynamo=True)),
    ],
)
def test_the_ways_to_give_arguments_and_axes_agree(extra, options):
    model, stream = Pair().eval(), io.BytesIO()
    export(minidl.compile(model), (*examples(2), *extra), stream, **options)
    assert_same_outputs(session(stream.getvalue()), lambda *inputs: model(*inputs, True), *examples(3))


def test_a_model_on_the_card_exports(kernel_backend):
    layer = nn.Linear(8, 64).half()

    def attend(x):
        heads = layer(x.half())
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)

    program = export(attend, minidl.randn(1, 2, 4, 8), dynamic_axes={"x": [0]})
    layer.cpu()
    assert_same_outputs(session(program), attend, minidl.randn(3, 2, 4, 8, device="cpu"))


def test_the_older_entry_point_returns_the_models_output(tmp_path):
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(2, 2)), minidl.ones(1, 2)
    assert minidl.onnx._export(model, x, tmp_path / "file", opset_version=11).tolist() == model[1](x).tolist()


def test_weights_beyond_protobufs_limit_go_into_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr("minidl.onnx.protos.MAX_INLINE_BYTES", 1000)
    model = Pair().eval()
    program = export(model, examples(2), tmp_path / "pair.onnx")
    program.save(tmp_path / "pair.onnx")
    assert (tmp_path / "pair.onnx.data").stat().st_size == model.layer.weight.nbytes
    assert_same_outputs(session(tmp_path / "pair.onnx"), model, *examples(2))
    with pytest.raises(OnnxExporterError, match="f must be a path"):
        program.save(io.BytesIO())


def test_a_model_can_tell_that_it_is_being_exported():
    program = export(lambda x: x + minidl.onnx.is_in_onnx_export(), minidl.zeros(1))
    assert_same_outputs(session(program), lambda x: x + 1 + minidl.onnx.is_in_onnx_export(), minidl.zeros(1))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x if x.sum() > 0 else -x, r"branch on a tensor needs values that depend on the input"),
        (lambda x: x[x > 0], "depend on the input"),
        (lambda x: minidl.from_numpy(x.numpy()), "depend on the input"),
        (lambda x: x + minidl.randn_like(x), "random numbers"),
        (lambda x: x.long() << 1, "no translation of shift_left"),
    ],
)
def test_what_a_graph_cannot_do_is_refused_at_its_line(function, message):
    with pytest.raises(
        OnnxExporterError, match=rf"(?s){message}.*test_export.py\", line {function.__code__.co_firstlineno}"
    ):
        export(function, minidl.ones(2))


@pytest.mark.parametrize(
    "options, error, message",
    [
        (dict(training=TrainingMode.PRESERVE), OnnxExporterError, "changes one of its own tensors"),
        (dict(opset_version=9), ValueError, "opset_version must be from 11"),
        (dict(dynamic_axes={"input": [0]}), ValueError, r"names \['input'\].*\['left', 'right'\]"),
        (dict(dynamic_axes={"left": [2]}), ValueError, "has no axes"),
        (dict(dynamic_axes={"left": {0: "n", 1: "width"}}), ValueError, "only one size"),
        (dict(dynamic_axes={"left": {0: "n"}, "right": {1: "m"}}), ValueError, "only one size"),
        (dict(dynamic_axes={"left": [0]}), OnnxExporterError, "a batch of 1,009 fails"),
        (dict(dynamic_shapes=({0: "n"},)), ValueError, "must nest"),
        (dict(input_names="x"), ValueError, "input_names must be a list"),
        (dict(output_names=["left"]), ValueError, "different names"),
        (dict(kwargs={"other": 1}), TypeError, "don't fit"),
        (dict(export_params=False), NotImplementedError, "export_params"),
    ],
)
def test_bad_arguments_are_refused_and_lose_no_file(tmp_path, options, error, message):
    (path := tmp_path / "old.onnx").write_text("old")
    with pytest.raises(error, match=message):
        export(Pair(), examples(2), path, **options)
    assert path.read_text() == "old"


def test_an_opset_that_lacks_an_operator_is_refused():
    with pytest.raises(OnnxExporterError, match=r"opset_version=17.*BitwiseAnd"):
        export(lambda x: x & 1, minidl.arange(2), opset_version=17)


def test_a_lazy_layer_has_to_run_first():
    with pytest.raises(OnnxExporterError, match="weight belongs to a lazy layer"):
        export(nn.LazyLinear(2), minidl.ones(1, 3))


def test_the_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'minidl\[onnx\]'"):
        export(abs, minidl.ones(1))
