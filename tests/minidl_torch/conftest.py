import pytest
import torch

from minidl_torch import execution
from tests.emulator import emulated_device
from tests.minidl_torch.emulated import EmulatedCard

ON_A_CARD = pytest.param("cuda", marks=pytest.mark.gpu)


def _start(name, monkeypatch):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a PyTorch with CUDA")
    if name == "emulator":
        card = EmulatedCard(emulated_device())
        monkeypatch.setattr(execution, "card_of", lambda device: card)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")


@pytest.fixture(params=["cpu", ON_A_CARD])
def place(request, monkeypatch):
    """A PyTorch device: the CPU, which the NumPy backend serves, and a card. TF32 is off, and nothing is compiled."""
    return _start(request.param, monkeypatch)


@pytest.fixture(params=["emulator", ON_A_CARD])
def card(request, monkeypatch):
    """Likewise, but our kernels run on both: the emulator serves the CPU."""
    return _start(request.param, monkeypatch)


@pytest.fixture(params=[ON_A_CARD])
def cuda(request, monkeypatch):
    return _start(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "emulator", ON_A_CARD])
def anywhere(request, monkeypatch):
    return _start(request.param, monkeypatch)
