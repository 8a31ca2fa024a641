"""The errors that bad input raises."""


class ShapeError(RuntimeError, ValueError):
    """Shapes or geometry that don't fit. Ported programs catch RuntimeError and array users ValueError."""


class DTypeError(RuntimeError, TypeError):
    """An element type that the operation doesn't take."""


class IndexRangeError(RuntimeError, IndexError):
    """An index tensor that points outside its axis. PyTorch raises IndexError for `x[i]`, RuntimeError for `gather`."""


class BackendUnavailableError(RuntimeError):
    """A backend that cannot run here. The message gives the cause and the cure."""


class DistError(RuntimeError):
    """The processes of a job cannot meet, or disagree about what to do."""


def type_name(value: object) -> str:
    """For a message that asks for a tensor, where another library's "Tensor" must not read like ours."""
    kind = type(value)
    library = kind.__module__.partition(".")[0]
    if kind.__name__ in ("Tensor", "Parameter") and library != "minidl":
        return f"{library}.{kind.__name__} (convert it with minidl.as_tensor)"
    return kind.__name__
