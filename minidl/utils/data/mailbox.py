"""A worker's answers, pickled. On Linux their large arrays go by a file in memory, which is far quicker than a pipe."""

import io
import os
import pickle
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any, Self

import numpy as np

from minidl.core.parallel import in_parts
from minidl.tensor import Tensor
from minidl.utils.data.pinning import arrived, room_for

_LARGE_BYTES = 256 << 10
_SLOT_BYTES = 1 << 36  # of the file's addresses; only what is written takes memory
_HAS_FILES = hasattr(os, "memfd_create")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A worker has the host backend only. Its tensors arrive on the backend that is current for the reader.
        return (arrived, (np.array(value._to_host()),)) if type(value) is Tensor else NotImplemented


class Mailbox:
    """Each answer that is awaited has a slot of the file. A message is a pickle, its arrays' sizes, and their count."""

    def __init__(self, file: int | None) -> None:
        self._file = file
        self._awaited: deque[int] = deque()

    @classmethod
    def sent(cls, connection: Any, pid: int) -> Self:
        """The reader's end. The worker calls `received`, before it reads anything else."""
        from multiprocessing import reduction  # slow to import

        file = os.memfd_create("minidl-batches") if _HAS_FILES else None
        if file is not None:
            with suppress(ConnectionError):  # a death is reported with the first answer
                reduction.send_handle(connection, file, pid)
            os.set_blocking(connection.fileno(), True)  # a default timeout for sockets has just changed that
        return cls(file)

    @classmethod
    def received(cls, connection: Any) -> Self:
        from multiprocessing import reduction

        if not _HAS_FILES:
            return cls(None)
        file = reduction.recv_handle(connection)
        os.set_blocking(connection.fileno(), True)
        return cls(file)

    def reserve(self) -> int:
        """The slot for the next answer."""
        self._awaited.append(next(slot for slot in count() if slot not in self._awaited))
        return self._awaited[-1]

    def pack(self, answer: Any, slot: int) -> memoryview:
        stream, sizes = io.BytesIO(), list[int]()

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            data, start = buffer.raw(), sum(sizes)
            if self._file is not None and _LARGE_BYTES <= len(data) <= _SLOT_BYTES - start:
                with suppress(OSError):  # a limit on the size of files leaves the pipe
                    if os.pwrite(self._file, data, slot * _SLOT_BYTES + start) == len(data):
                        sizes.append(len(data))
                        return False
            return True

        _Pickler(stream, protocol=5, buffer_callback=stays_in_pickle).dump(answer)
        stream.write(np.array([*sizes, len(sizes)], np.int64).tobytes())
        return stream.getbuffer()

    def unpack(self, message: bytes) -> Any:
        """The oldest answer that is awaited."""
        start, arrays = self._awaited.popleft() * _SLOT_BYTES, []
        (number,) = np.frombuffer(message[-8:], np.int64).tolist()
        for size in np.frombuffer(message[-8 * (number + 1) : -8], np.int64).tolist():
            arrays.append(self._read(start, size))
            start += size
        return pickle.loads(message, buffers=arrays)

    def _read(self, start: int, size: int) -> np.ndarray:
        array = room_for(size)

        def read(part: slice) -> None:
            assert self._file is not None
            if os.preadv(self._file, [array[part].data], start + part.start) != part.stop - part.start:
                raise OSError("DataLoader: a worker's batch was cut short")

        in_parts(read, size, size)
        return array

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None
