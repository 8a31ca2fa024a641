"""`benchmark` turns autotuning on, `deterministic` overrules it, and `allow_tf32` is the convolutions' precision."""

import sys
from types import ModuleType

from minidl.backends.flags import Flags, flag
from minidl.namespaces import missing_names

benchmark: bool
deterministic: bool
allow_tf32: bool
enabled: bool


def is_available() -> bool:
    """minidl has its own kernels."""
    return False


def version() -> None:
    return None


class Cudnn(Flags, ModuleType):
    benchmark = flag("benchmark")
    deterministic = flag("deterministic")
    allow_tf32 = flag("conv_precision", "high", "highest")
    enabled = True  # either way the same kernels run


__getattr__ = missing_names(globals())
sys.modules[__name__].__class__ = Cudnn  # a module's attributes can be properties only on its class
