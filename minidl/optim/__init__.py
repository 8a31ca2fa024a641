"""Optimizers and learning-rate schedules."""

from importlib import import_module
from typing import Any

from minidl.namespaces import missing
from minidl.optim import lr_scheduler
from minidl.optim.adam import Adam, AdamW
from minidl.optim.adaptive import Adadelta, Adagrad, RMSprop
from minidl.optim.optimizer import Optimizer
from minidl.optim.sgd import SGD

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler", "swa_utils"]


def __getattr__(name: str) -> Any:
    if name == "swa_utils":  # on demand, since nothing else here needs `nn`
        return import_module(f"{__name__}.{name}")
    raise missing(__name__, name, __all__)
