"""The collective calls, with PyTorch's arguments. Autograd does not see them."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from minidl.autograd import no_grad
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.primitives.collectives import Exchange
from minidl.distributed.exchanging import Work, exchanged, start_exchange
from minidl.distributed.world import World, current_world
from minidl.ops.calling import require_tensor
from minidl.ops.elementary import copied
from minidl.tensor import Tensor
from minidl.tensor.aliasing import mixed_backends
from minidl.tracing import is_tracing, refuse_tracing


class ReduceOp(Enum):
    SUM = "sum"
    AVG = "avg"
    PRODUCT = "prod"
    MIN = "min"
    MAX = "max"


def _call(
    world: World, exchange: Exchange, tensor: Tensor, deliver: Callable[[Tensor], None], async_op: bool
) -> Work | None:
    with no_grad():
        vector = tensor.reshape(-1)
        if async_op and not is_tracing():  # a program could not tell whether its user will wait
            return start_exchange(world, exchange, copied(vector), deliver)
        deliver(exchanged(world, exchange, vector))
    return Work(world) if async_op else None


def _into(*targets: Tensor) -> Callable[[Tensor], None]:
    def deliver(vector: Tensor) -> None:
        for at, target in enumerate(targets):
            size = target.numel()
            target._assign(vector[at * size : (at + 1) * size].reshape(target.shape)._lazy_copy())

    return deliver


def _check_rank(name: str, label: str, rank: object, world: World) -> None:
    if not isinstance(rank, int) or not 0 <= rank < world.ranks.size:
        raise ValueError(f"{name}: {label} must be a rank from 0 to {world.ranks.size - 1}, got {rank!r}")


def _check_output(name: str, label: str, output: Tensor, tensor: Tensor, copies: int) -> None:
    require_tensor(name, label, output)
    if output._backend is not tensor._backend:
        raise mixed_backends(name, tensor._backend, output._backend)
    if output.dtype is not tensor.dtype:
        raise DTypeError(f"{name}: {label} must be {tensor.dtype.name} like the input, got {output.dtype.name}")
    if output.numel() != copies * tensor.numel():
        raise ShapeError(f"{name}: {label} needs {copies * tensor.numel()} elements, got shape {tuple(output.shape)}")


def _reduction(name: str, tensor: Tensor, op: ReduceOp) -> Exchange:
    require_tensor(name, "tensor", tensor)
    if not isinstance(op, ReduceOp):
        raise TypeError(f"{name}: op must be one of {', '.join(map(str, ReduceOp))}, got {op!r}")
    return Exchange("all_reduce", op.value)


def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: object = None, async_op: bool = False
) -> Work | None:
    """Combines the ranks' tensors element by element, and leaves the result in each."""
    world = current_world("all_reduce", group)
    return _call(world, _reduction("all_reduce", tensor, op), tensor, _into(tensor), async_op)


def reduce(
    tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: object = None, async_op: bool = False
) -> Work | None:
    """As `all_reduce`, but only rank `dst` gets the result."""
    world = current_world("reduce", group)
    _check_rank("reduce", "dst", dst, world)
    deliver = _into(tensor) if world.ranks.rank == dst else _into()
    return _call(world, _reduction("reduce", tensor, op), tensor, deliver, async_op)


def broadcast(tensor: Tensor, src: int, group: object = None, async_op: bool = False) -> Work | None:
    """Gives every rank's tensor the values of rank `src`'s."""
    world = current_world("broadcast", group)
    require_tensor("broadcast", "tensor", tensor)
    _check_rank("broadcast", "src", src, world)
    deliver = _into() if world.ranks.rank == src else _into(tensor)
    return _call(world, Exchange("broadcast", root=src), tensor, deliver, async_op)


def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: object = None, async_op: bool = False
) -> Work | None:
    """Fills `tensor_list` with each rank's tensor. All have one size."""
    name, world = "all_gather", current_world("all_gather", group)
    require_tensor(name, "tensor", tensor)
    if len(tensor_list) != world.ranks.size:
        raise ValueError(
            f"{name}: tensor_list needs a tensor for each of {world.ranks.size} ranks, got {len(tensor_list)}"
        )
    for output in tensor_list:
        _check_output(name, "each of tensor_list", output, tensor, 1)
    return _call(world, Exchange("all_gather"), tensor, _into(*tensor_list), async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: object = None, async_op: bool = False
) -> Work | None:
    """Fills `output_tensor` with the ranks' inputs, stacked or joined along the first axis."""
    name = "all_gather_into_tensor"
    world = current_world(name, group)
    require_tensor(name, "input_tensor", input_tensor)
    _check_output(name, "output_tensor", output_tensor, input_tensor, world.ranks.size)
    return _call(world, Exchange("all_gather"), input_tensor, _into(output_tensor), async_op)


def _host_world(name: str, group: object) -> World:
    refuse_tracing(name)
    return current_world(name, group)


def all_gather_object(object_list: list[Any], obj: Any, group: object = None) -> None:
    """Fills `object_list` with each rank's object. By MPI they travel as pickles; else they must be plain values."""
    ranks = _host_world("all_gather_object", group).ranks
    if len(object_list) != ranks.size:
        raise ValueError(f"all_gather_object: object_list needs {ranks.size} places, got {len(object_list)}")
    object_list[:] = ranks.gather("all_gather_object", obj)


def broadcast_object_list(object_list: list[Any], src: int = 0, group: object = None) -> None:
    """Replaces the items of `object_list` with those of rank `src`."""
    world = _host_world("broadcast_object_list", group)
    _check_rank("broadcast_object_list", "src", src, world)
    is_source = world.ranks.rank == src
    purpose = f"broadcast_object_list of {len(object_list)} from rank {src}"
    found = world.ranks.gather(purpose, object_list if is_source else None)
    if not is_source:
        object_list[:] = found[src]


def barrier(group: object = None, async_op: bool = False, device_ids: Sequence[int] | None = None) -> Work | None:
    """Returns when every rank has called it, and has finished its earlier collectives. It always waits at once."""
    world = _host_world("barrier", group)
    for work in list(world.unfinished):
        work.wait()
    for backend in world.connected:
        backend.synchronize()
    world.ranks.gather("barrier", None)
    return Work(world) if async_op else None
