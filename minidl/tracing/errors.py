"""The error for what cannot be traced, and the search for the user's line that it points to."""

import linecache
import os
import sys
from types import FrameType

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

Line = tuple[str, int]


class TraceError(RuntimeError):
    """A compiled function did something that a replay could not repeat."""


def user_line() -> Line:
    """The innermost line being run that is outside minidl."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def trace_error(message: str, line: Line | None = None) -> TraceError:
    path, number = line or user_line()
    return TraceError(f'{message}\n  File "{path}", line {number}\n    {linecache.getline(path, number).strip()}')
