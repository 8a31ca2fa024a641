"""What we use of PyTorch beyond its public API. It is tested with PyTorch 2.11 and 2.13."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import torch

with suppress(ImportError):  # `internal` says what is missing
    import torch._dynamo.backends.common
    import torch._dynamo.compiled_autograd


def internal(name: str) -> Any:
    try:
        return attrgetter(name)(torch)
    except AttributeError as error:
        raise ImportError(
            f"minidl_torch needs torch.{name}, which PyTorch {torch.__version__} lacks; "
            "install PyTorch 2.11 or 2.13, or a newer minidl"
        ) from error


assert_async = internal("_assert_async")
fp32_precision = internal("_C._get_fp32_precision_getter")
empty_strided_cuda = internal("_C._dynamo.guards._empty_strided_cuda")  # half of torch.empty_strided's time
aot_autograd = internal("_dynamo.backends.common.aot_autograd")
tracing_context = internal("_guards.TracingContext.get")
min_cut_partition = internal("_functorch.partitioners.min_cut_rematerialization_partition")
get_decompositions = internal("_decomp.get_decompositions")
FakeTensor = internal("_subclasses.FakeTensor")
functorch_settings = internal("_functorch.config.patch")
is_view_tensor = internal("Tensor._is_view")
release_saved_tensors = internal("_C._FunctionBase.maybe_clear_saved_tensors")  # unless the graph is retained
wraps_other_tensors = attrgetter("_python_dispatch")
internal("Tensor._python_dispatch")
write_count = attrgetter("_version")
_Overload = internal("_ops.OpOverload")

native_pad = internal("_C._nn.pad")  # what Dynamo makes of `F.pad`

# For converted layers.
ConvNd = internal("nn.modules.conv._ConvNd")
suggest_memory_format = internal("_prims_common.suggest_memory_format")
has_storage = internal("_C._has_storage")
dispatch_mode_count = internal("_C._len_torch_dispatch_stack")
_in_func_transform = internal("_C._are_functorch_transforms_active")
_forward_ad = internal("autograd.forward_ad")
internal("autograd.forward_ad._current_level")
_TensorGuards = internal("_C._dynamo.guards.TensorGuards")


def tensors_like(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A quick test that other tensors have these ones' types, sizes, strides, dtypes and devices, and that PyTorch
    would dispatch on them alike, given the modes that are on."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _in_func_transform() or _forward_ad._current_level >= 0


def cuda_state_getters() -> list[Any]:
    """For the current card, a card's current stream, and whether it is captured. Only a PyTorch with CUDA has them."""
    return [internal(f"_C._cuda_{name}") for name in ("getDevice", "getCurrentRawStream", "isCurrentStreamCapturing")]


def boxed(function: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
    """Has AOTAutograd pass one list of inputs, to which it keeps no other reference."""

    def call(inputs: list[Any]) -> list[Any]:
        return function(inputs)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def static_input_positions() -> list[int]:
    """The parameters and buffers among the inputs of the forward graph that is being compiled."""
    return list(tracing_context().fw_metadata.static_input_indices)


def decline_donated_buffers() -> None:
    """Or AOTAutograd assumes that backward overwrites what was saved, and refuses a later `retain_graph=True`."""
    tracing_context().fw_metadata.bw_donated_idxs = []


class Signature(NamedTuple):
    """Of a forward graph, by position."""

    output_count: int  # the outputs after these are saved for backward
    differentiable: tuple[int, ...]  # the outputs that get a tangent
    written: tuple[int, ...]  # the inputs whose version counts a write
    is_first_call_fake: bool  # as under DistributedDataParallel


def has_plain_tensors(gm: Any, example_inputs: Sequence[Any]) -> bool:
    """Whether Dynamo's graph takes tensors and sizes, and returns tensors, with no subclass among them."""
    returned = [getattr(node, "meta", {}).get("example_value") for node in gm.graph.output_node().args[0]]
    taken = [each for each in example_inputs if not isinstance(each, int | torch.SymInt)]
    owns_tensors = [*gm.parameters(), *gm.buffers()]  # which AOTAutograd would add to the inputs
    return not owns_tensors and {*map(type, taken + returned)} <= {torch.Tensor, torch.nn.Parameter, FakeTensor}


def plain_signature(input_count: int) -> Signature | None:
    """Of the forward graph that is being compiled. None if AOTAutograd must do more around it than call it."""
    context = tracing_context()
    meta = context.fw_metadata
    is_plain = (
        len(meta.input_info) == input_count  # none was merged with an alias
        and all(output.output_type.name in ("non_alias", "unsafe_view_alias") for output in meta.output_info)
        and meta.num_forward_returns == len(meta.output_info)
        and not any(meta.input_info[at].requires_grad for at in meta.mutated_graph_handled_indices)
        and not (meta.tokens or meta.num_tensors_saved_with_no_vc_check)
        and meta.grad_enabled_mutation is None
    )
    if not is_plain:
        return None
    differentiable = tuple(at for at, output in enumerate(meta.output_info) if output.requires_grad)
    written = tuple(meta.mutated_graph_handled_indices_seen_by_autograd)
    return Signature(len(meta.output_info), differentiable, written, context.fakify_first_call)


def autograd_is_compiled() -> bool:
    """Whether Dynamo will trace through backward graphs, in place of calling what we make of them."""
    is_entered = internal("_dynamo.compiled_autograd.compiled_autograd_enabled")
    return is_entered or internal("_dynamo.config.compiled_autograd")


def writes_to_an_argument(target: Any) -> bool:
    return isinstance(target, _Overload) and target._schema.is_mutable
