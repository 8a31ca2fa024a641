"""Orders the uses of each block across streams.

A program orders the tensors that it knows of. It cannot know of a lazy copy that still reads its source's memory, a
cached table, a 16-bit weight or the random counter, so every launch waits for what other streams did to its operands.
While one stream does all the work, nothing is tracked.
"""

import threading
from collections.abc import Collection, Hashable, Iterable, Sequence

from minidl_cupy.device.interface import Device
from minidl_cupy.executor.buffer import Block, History, Use, block_of

CALLS_TO_BE_SOLE = 1000  # in a row on one stream; a step that shares its work with a second stream has fewer

_SEVERAL = object()
_UNKNOWN = object()


class StreamOrder:
    """Work goes between `enter` and `leave`. Each may be skipped if the current stream is `sole` at that moment."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.sole: Hashable = device.stream_key()
        self._sole_stream = device.current_stream()
        self._untracked: Use | None = None  # all that the last sole stream did
        self._latest: dict[Hashable, Use] = {}
        self._streak: tuple[Hashable, int] = self.sole, 0
        self._lock = threading.RLock()

    def _tracks(self, stream: Hashable) -> bool:
        if stream == self.sole or self.device.is_capturing():  # a graph's uses count when it is launched
            return False
        if self.sole is not _SEVERAL:
            # In this order, another thread's launch is either before the event, or followed by `leave`.
            sole, self.sole = self.sole, _SEVERAL
            self._untracked = self._latest[sole] = Use(self.device.mark(self._sole_stream), {sole})
            self._streak = sole, 0
        return True

    def enter(self, stream: Hashable, operands: Sequence[object], written: Collection[int] = ()) -> None:
        """Makes the current stream wait for each operand's last write, and for the reads of those it will write."""
        with self._lock:
            if not self._tracks(stream):
                return
            uses = [self._untracked]
            for at, block in enumerate(map(block_of, operands)):
                if block and block.history:
                    uses += [block.history.write, *(block.history.reads.values() if at in written else ())]
            for use in uses:
                if use and stream not in use.followed_by:
                    self.device.wait_for(use.event)
                    use.followed_by.add(stream)

    def leave(
        self, stream: Hashable, operands: Sequence[object], written: Collection[int] = (), made: Iterable[Block] = ()
    ) -> None:
        """Notes the work that was just queued. `made` are the blocks that were allocated for it."""
        with self._lock:
            if not self._tracks(stream):
                return
            use = self._latest[stream] = Use(self.device.mark(), {stream})
            for new in made:
                new.history = History(stream, use)
            for at, block in enumerate(map(block_of, operands)):
                if block:
                    history = _history(block)
                    if stream != history.home:
                        block.memory.away[id(block)] = history
                    if at in written:
                        history.write, history.reads = use, {}
                    else:
                        history.reads[stream] = use
            self._count_call(stream)

    def _count_call(self, stream: Hashable) -> None:
        calls = self._streak[1] + 1 if self._streak[0] == stream else 1
        self._streak = stream, calls
        if calls >= CALLS_TO_BE_SOLE and all(use.event.done for key, use in self._latest.items() if key != stream):
            self.sole, self._sole_stream, self._latest = stream, self.device.current_stream(), {}

    def record_stream(self, buffer: object, stream: object) -> None:
        """For work that we don't see: the memory is not reused until all that `stream` has when it is freed is done."""
        with self._lock:
            if block := block_of(buffer):
                history = block.memory.away[id(block)] = _history(block)
                if stream not in history.recorded_streams:
                    history.recorded_streams.append(stream)


def _history(block: Block) -> History:
    if block.history is None:
        block.history = History(_UNKNOWN, None)
    return block.history
