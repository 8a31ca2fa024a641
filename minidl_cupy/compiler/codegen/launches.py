"""Sweeps as launches: one alone, or many as a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate

from minidl_cupy.compiler.codegen.sweeps import Sweep
from minidl_cupy.compiler.codegen.tiling import THREADS
from minidl_cupy.device.headers import declarations, include
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.device.kernel import Fields, Kernel, Launch, joined, pack, round_up

SMALLEST_BATCH = 3  # fewer sweeps are not worth compiling another kernel for
MAX_BATCH_WORDS = 4094  # a kernel's parameters may have 32,764 bytes
MAX_BATCH_KINDS = 12
_WORD_STEP = 256  # tables come in few sizes, so that few kernels are compiled

Kind = tuple[str, tuple[tuple[str, frozenset[str]], ...]]  # all of a sweep that is source code


def _kind(sweep: Sweep) -> Kind:
    return sweep.template, tuple((struct.text, struct.headers) for struct in sweep.structs)


@lru_cache(maxsize=4096)
def _kernel(kinds: tuple[Kind, ...], words: int = 0) -> Kernel:
    texts = list(dict.fromkeys(text for _, structs in kinds for text, _ in structs))
    headers = {header for _, structs in kinds for _, needed in structs for header in needed}
    prelude = include("compiler/codegen/batch.cuh" if words else "compiler/codegen/sweeps.cuh", *sorted(headers))
    code = declarations(prelude + "".join(text.replace("SELF", f"Body{number}") for number, text in enumerate(texts)))
    types = [template.format(*(f"Body{texts.index(text)}" for text, _ in structs)) for template, structs in kinds]
    if words:
        return Kernel("fused_batch", code.Batch(words, *map(code.evaluate, types)))
    return Kernel(f"fused_{types[0].partition('<')[0].lower()}", code.Alone(code.evaluate(types[0])))


def launch_alone(sweep: Sweep) -> Launch:
    return Launch(_kernel((_kind(sweep),)), (sweep.blocks,), THREADS, sweep.params, sweep.shared_bytes)


def one_to_an_sm(launch: Launch, gpu: DeviceProperties) -> Launch:
    """A small launch that is started early would crowd onto the first SMs to come free, and take twice as long there.

    So its blocks ask for more shared memory than two can have.
    """
    if not gpu.has.dependent_launch or launch.grid[0] > gpu.sm_count:
        return launch
    return replace(launch, shared_bytes=gpu.room_for_only(1, launch.shared_bytes))


def _launch_batch(sweeps: Sequence[Sweep], alone: Sequence[Launch]) -> Launch:
    kinds = sorted(dict.fromkeys(map(_kind, sweeps)), key=lambda kind: (kind[0], [text for text, _ in kind[1]]))
    first_blocks = list(accumulate((sweep.blocks for sweep in sweeps), initial=0))
    first_words = list(accumulate((len(launch.packed.template) // 8 for launch in alone), initial=len(sweeps)))
    kernel = _kernel(tuple(kinds), min(round_up(first_words[-1], _WORD_STEP), MAX_BATCH_WORDS))
    entries = [
        pack(kernel.operation.Entry, Fields(first_block=block, sweep=kinds.index(_kind(sweep)), word=word))
        for sweep, block, word in zip(sweeps, first_blocks, first_words, strict=False)
    ]
    params = Fields(entry_count=len(sweeps), words=joined([*entries, *(launch.packed for launch in alone)]))
    return Launch(kernel, (first_blocks[-1],), THREADS, params, max(sweep.shared_bytes for sweep in sweeps))


def launch_together(sweeps: Sequence[Sweep]) -> Iterator[tuple[Launch, range]]:
    """As few launches as hold these independent sweeps, each with the positions of those that it runs."""
    alone = [launch_alone(sweep) for sweep in sweeps]
    if len(sweeps) < SMALLEST_BATCH:
        yield from ((launch, range(at, at + 1)) for at, launch in enumerate(alone))
        return
    sizes = [len(launch.packed.template) // 8 for launch in alone]
    first, words, kernels = 0, 0, set()
    for at, size in enumerate(sizes):
        words += size + 1
        kernels.add(alone[at].kernel)
        if words > MAX_BATCH_WORDS or len(kernels) > MAX_BATCH_KINDS:
            yield _launch_batch(sweeps[first:at], alone[first:at]), range(first, at)
            first, words, kernels = at, size + 1, {alone[at].kernel}
    yield _launch_batch(sweeps[first:], alone[first:]), range(first, len(sweeps))
