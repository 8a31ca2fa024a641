"""IDX, the format of MNIST's files."""

import gzip
import math
import struct
import zlib
from typing import BinaryIO

import numpy as np

from minidl.vision.datasets.base import DataError

MAX_BYTES = 1 << 30  # MNIST's largest file has 47 MB, and EMNIST's 547 MB
MAX_AXES = 4


def read_idx(file: BinaryIO) -> np.ndarray:
    """Reads an IDX array of bytes, gzipped or not."""
    gzipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    try:
        return _parse_idx(gzip.GzipFile(fileobj=file) if gzipped else file)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"its gzip stream is damaged or cut short ({error})") from None


def _parse_idx(stream: BinaryIO | gzip.GzipFile) -> np.ndarray:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:3] != b"\0\0\x08" or not 1 <= magic[3] <= MAX_AXES:
        if (magic + stream.read(64)).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise DataError("it is a web page, probably from a failed download")
        raise DataError(f"it is not an IDX file of bytes with 1 to {MAX_AXES} axes: it starts with {magic!r}")
    sizes = stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise DataError("it is cut short inside its header")
    shape = struct.unpack(f">{magic[3]}I", sizes)
    if math.prod(filter(None, shape)) > MAX_BYTES:
        raise DataError(f"it claims shape {shape}, and the limit is {MAX_BYTES:,} bytes")
    count = math.prod(shape)
    body = stream.read(count + 1)
    if len(body) < count:
        raise DataError(f"it is cut short: shape {shape} needs {count:,} bytes, and it has {len(body):,}")
    if len(body) > count:
        raise DataError(f"it goes on past the {count:,} bytes of shape {shape}")
    return np.frombuffer(body, np.uint8).reshape(shape).copy()
