"""The functions on tensors, by topic. `methods.py` and `operators.py` gather them into Tensor's bases."""

from inspect import ismodule
from typing import TYPE_CHECKING

from minidl.ops.activations import *  # noqa: F403
from minidl.ops.arithmetic import *  # noqa: F403
from minidl.ops.comparison import *  # noqa: F403
from minidl.ops.contraction import *  # noqa: F403
from minidl.ops.copying import *  # noqa: F403
from minidl.ops.creation import *  # noqa: F403
from minidl.ops.diagonals import *  # noqa: F403
from minidl.ops.gathering import *  # noqa: F403
from minidl.ops.generator import *  # noqa: F403
from minidl.ops.indexing import *  # noqa: F403
from minidl.ops.joining import *  # noqa: F403
from minidl.ops.products import *  # noqa: F403
from minidl.ops.promotion import *  # noqa: F403
from minidl.ops.reductions import *  # noqa: F403
from minidl.ops.sampling import *  # noqa: F403
from minidl.ops.scans import *  # noqa: F403
from minidl.ops.sorting import *  # noqa: F403
from minidl.ops.statistics import *  # noqa: F403
from minidl.ops.strided import *  # noqa: F403
from minidl.ops.tensor_types import *  # noqa: F403
from minidl.ops.transcendental import *  # noqa: F403
from minidl.ops.views import *  # noqa: F403

if not TYPE_CHECKING:  # a type checker follows the imports above, each of which also names its module here
    __all__ = [name for topic in list(globals().values()) if ismodule(topic) for name in getattr(topic, "__all__", ())]
