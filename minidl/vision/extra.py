"""The packages of the `vision` extra may be absent."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra() -> Iterator[None]:
    """Around their imports, so that the error names the cure."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'minidl.vision needs {error.name} for this; run pip install "minidl[vision]"'
        raise ModuleNotFoundError(message, name=error.name) from error
