"""`python -m minidl` prints versions, backends, the card and the cache folder."""

import platform
from collections.abc import Iterator

import numpy as np

import minidl
from minidl.core.capabilities import ReportsSetup
from minidl.core.errors import BackendUnavailableError
from minidl.core.registry import backend_names, get_backend


def report() -> Iterator[str]:
    yield f"minidl {minidl.__version__}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, NumPy {np.__version__}"
    for name in backend_names():
        try:
            backend = get_backend(name)
        except BackendUnavailableError as error:
            yield f"backend {name}: unavailable: {error}"
            continue
        yield f"backend {name}: works"
        if isinstance(backend, ReportsSetup):
            yield from (f"  {label}: {fact}" for label, fact in backend.setup().items())


if __name__ == "__main__":
    print("\n".join(report()))
