"""Users' captures and the choice of stream, against stand-ins for CuPy and the driver."""

import ctypes
from types import SimpleNamespace

import pytest

pytest.importorskip("cupy")
driver = pytest.importorskip("cuda.bindings.driver")

from minidl_cupy.device import captured, streams  # noqa: E402

SUCCESS = driver.CUresult.CUDA_SUCCESS
GLOBAL = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class Cuda:
    """`with` keeps a stack that `use` passes by, as in CuPy."""

    runtime = SimpleNamespace(getDevice=lambda: 0)

    def __init__(self):
        self.stack = [self.stream(0)]
        self.current, self.graph, self.mode, self.destructors = self.stack[0], None, GLOBAL, {}

    def stream(cuda, handle):
        class Stream:
            ptr, begin_capture = handle, None

            def use(self):
                cuda.current = self

            def __enter__(self):
                cuda.stack.append(self)
                self.use()

            def __exit__(self, *exception):
                cuda.stack.pop()
                cuda.stack[-1].use()

            def is_capturing(self):
                return cuda.graph is not None

        return Stream()

    def get_current_stream(self):
        return self.current

    def Memory(self, size):
        assert self.mode != GLOBAL
        return SimpleNamespace(size=size, device_id=0)

    def MemoryPointer(self, memory, offset):
        return SimpleNamespace(mem=memory)

    def cuStreamGetCaptureInfo(self, stream):
        return SUCCESS, 1, driver.cuuint64_t(self.graph), self.graph, [], [], 0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self.mode = self.mode, mode
        return SUCCESS, previous

    def cuUserObjectCreate(self, argument, function, count, flags):
        return SUCCESS, lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)  # without the GIL

    def cuGraphRetainUserObject(self, graph, destructor, count, flags):
        self.destructors[graph] = destructor
        return (SUCCESS,)


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    for module in (captured, streams):
        monkeypatch.setattr(module, "cupy", SimpleNamespace(cuda=cuda))
    for name, value in {"driver": cuda, "_captures": {}, "_spare": []}.items():
        monkeypatch.setattr(captured, name, value)
    return cuda


def test_a_workspace_belongs_to_one_branch_of_one_graph_until_that_graph_is_destroyed(cuda):
    def workspace(graph, nbytes=1000):
        cuda.graph = graph
        return captured.current_capture().workspace(nbytes).mem

    assert captured.current_capture() is None
    first = workspace(1)
    assert workspace(1, 600) is first and workspace(1, 5000).size >= 5000
    second = workspace(2)
    with cuda.stream(7):
        branch = workspace(2)
    assert len({id(first), id(second), id(branch)}) == 3 and cuda.mode == GLOBAL
    cuda.destructors[1]()
    assert workspace(3) is first and workspace(4) is not second


def test_a_block_gives_back_a_stream_that_was_chosen_by_use(cuda):
    chosen, outer, inner = map(cuda.stream, (1, 2, 3))
    chosen.use()
    ours = streams.Stream(outer, lambda: None)
    with pytest.raises(KeyError), ours:
        with streams.on_stream(inner), ours:
            assert cuda.current is outer
        with inner:
            pass
        assert cuda.current is outer
        raise KeyError
    assert cuda.current is chosen and len(cuda.stack) == 1
