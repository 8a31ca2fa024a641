import pytest

from minidl.testing.suite import *  # noqa: F403

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
