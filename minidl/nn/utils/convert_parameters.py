"""All parameters as one vector, and back."""

from collections.abc import Iterable

from minidl import ops
from minidl.autograd import no_grad
from minidl.tensor import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return ops.cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copies consecutive pieces of `vec` into the parameters."""
    parameters = list(parameters)
    with no_grad():
        for parameter, piece in zip(parameters, vec.split([item.numel() for item in parameters]), strict=True):
            parameter.copy_(piece.reshape(parameter.shape))
