"""The conformance suite. To run it, put this in a test file that can see a fixture named `backend`:

from minidl.testing.suite import *
"""

from minidl.testing.suite.attention import *  # noqa: F403
from minidl.testing.suite.checking import *  # noqa: F403
from minidl.testing.suite.conv import *  # noqa: F403
from minidl.testing.suite.indexing import *  # noqa: F403
from minidl.testing.suite.matmul import *  # noqa: F403
from minidl.testing.suite.memory import *  # noqa: F403
from minidl.testing.suite.pointwise import *  # noqa: F403
from minidl.testing.suite.pooling import *  # noqa: F403
from minidl.testing.suite.programs import *  # noqa: F403
from minidl.testing.suite.reductions import *  # noqa: F403
from minidl.testing.suite.resampling import *  # noqa: F403

__all__ = [name for name in dir() if name.startswith("test_")]
