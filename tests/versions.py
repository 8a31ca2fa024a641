"""The oracle is PyTorch 2.13, but a machine with a card may have an older one."""

import pytest
import torch

mended_in_pytorch = pytest.mark.skipif(torch.__version__ < "2.13", reason="this PyTorch is older, and gets it wrong")


def marking_mended(names, mended):
    return [pytest.param(name, marks=[mended_in_pytorch] * (name == mended)) for name in names]
