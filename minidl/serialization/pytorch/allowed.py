"""The fixed list of globals that a file may name, and what it means when it names another."""

from minidl.core import dtypes
from minidl.serialization.pytorch.pickles import Call, Pickle
from minidl.serialization.pytorch.storages import STORAGE_DTYPES
from minidl.serialization.structure import CheckpointError


def _names(module: str, names: str) -> set[str]:
    return {f"{module}.{name}" for name in names.split()}


DTYPES = {f"torch.{dtype.name}": dtype for dtype in dtypes.ALL}
FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int, float)} | {"builtins.long": int}
PATHS = _names("pathlib", "Path PosixPath WindowsPath PurePosixPath PureWindowsPath")
ALLOWED = frozenset().union(
    DTYPES,
    STORAGE_DTYPES,
    FACTORIES,
    PATHS,
    _names("builtins", "frozenset bytes bytearray complex"),
    _names("collections", "OrderedDict Counter defaultdict"),
    _names("torch", "Tensor Size device nn.parameter.Parameter torch_version.TorchVersion"),
    _names("torch._utils", "_rebuild_tensor _rebuild_tensor_v2 _rebuild_parameter _rebuild_parameter_with_state"),
    _names("numpy", "dtype ndarray _core.multiarray.scalar _core.multiarray._reconstruct _core.numeric._frombuffer"),
    {"torch._tensor._rebuild_from_type_v2", "argparse.Namespace", "_codecs.encode"},
)

# By a part of the name of one of PyTorch's globals.
_KINDS_OF_TENSOR = {
    "sparse": "a sparse tensor; in PyTorch, save its to_dense()",
    "qtensor": "a quantized tensor; in PyTorch, save its dequantize()",
    "meta_tensor": "a tensor on the meta device, which has no values",
    "nested": "a nested tensor; in PyTorch, save its unbind()",
    "Complex": "a complex tensor; in PyTorch, save its view_as_real()",
}
_TELLING_ATTRIBUTES = {"_modules": "module", "param_groups": "optimizer"}


def _whole_object(call: Call) -> str | None:
    keys = call.state.items[:200:2] if type(call.state) is Call else ()
    return next((_TELLING_ATTRIBUTES[key] for key in keys if type(key) is str and key in _TELLING_ATTRIBUTES), None)


def check_globals(pickle: Pickle) -> None:
    others = [name for name in pickle.names if name not in ALLOWED]
    if not others:
        return
    listed = ", ".join(repr(name[:80]) for name in others[:4]) + ", ..." * (len(others) > 4)
    for kind in filter(None, map(_whole_object, pickle.with_state)):
        raise CheckpointError(
            f"it holds a whole pickled {kind} ({listed}), and loading that would run code; "
            f"in PyTorch, save the {kind}'s state_dict() instead"
        )
    for part, kind in _KINDS_OF_TENSOR.items():
        if any(name.startswith("torch.") and part in name for name in others):
            raise CheckpointError(f"it holds {kind}")
    if "torch._utils._rebuild_tensor_v3" in others:  # for the dtypes that came after typed storages
        lacking = ", ".join(name[:40] for name in others[:20] if name.startswith("torch.") and name.count(".") == 1)
        raise CheckpointError(f"it holds a tensor of a dtype that minidl lacks ({lacking}); convert it in PyTorch")
    raise CheckpointError(
        f"it needs {listed}, and minidl never runs a file's code, whatever weights_only says; "
        "where that code is installed, save only the tensors and plain values"
    )
