"""Checks of a tensor's values that also work where the values are not known yet: on a GPU, and in a trace."""

from minidl.core import dtypes
from minidl.core.primitives import Check
from minidl.ops.elementary import cast, gathered, reshaped
from minidl.tensor.declaration import Tensor
from minidl.tensor.dispatch import apply
from minidl.tracing.declarations import is_tracing


def checked(values: Tensor, valid: Tensor, error: type[Exception], rule: str, *, wait: bool = False) -> Tensor:
    """`values`, unless `valid` is false somewhere. Go on with the result, since a trace drops what nothing uses.

    A GPU raises the error when the host next waits for it. With `wait`, that is now, except in a trace.
    """
    check, backend = Check(error, rule), values._backend
    if not is_tracing() and (wait or not backend.runs_checks):
        if not valid.all():
            check.verify(values.detach()._to_host(), valid._to_host())
        return values
    if backend.takes_checks_in_programs:
        return apply(check, values, valid)[0]
    # A compiler that doesn't know Check still refuses an index out of range.
    row = (1, *values.shape)
    return reshaped(gathered(reshaped(values, row), 0, reshaped(cast(~valid, dtypes.int64), row)), values.shape)
