"""torchvision, as the oracle. Its compiled operators load only beside the PyTorch that they were built for."""

from unittest import mock

import torch

with mock.patch.object(torch.library, "register_fake", lambda *names, **options: lambda function: function):
    import torchvision

HAS_OPERATORS = torchvision.extension._has_ops()
