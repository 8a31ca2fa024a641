"""Prints versions, backends, the card and the cache folder; or runs a command."""

import argparse
import platform
import sys
from collections.abc import Iterator
from importlib.metadata import entry_points

import numpy as np

import minidl
from minidl.check.report import anonymous, check
from minidl.core.capabilities import ReportsSetup
from minidl.core.errors import BackendUnavailableError
from minidl.core.registry import backend_names, get_backend

COMMANDS = "minidl.commands"  # the entry points of functions that take the rest of the command line


def setup_lines(with_paths: bool = True) -> Iterator[str]:
    yield f"minidl {minidl.__version__}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, NumPy {np.__version__}"
    for name in backend_names():
        try:
            backend = get_backend(name)
        except (BackendUnavailableError, ValueError) as error:
            yield f"backend {name}: unavailable: {error}"
            continue
        yield f"backend {name}: works"
        if isinstance(backend, ReportsSetup):
            yield from (f"  {key}: {fact}" for key, fact in backend.setup().items() if with_paths or key != "cache")


def run_check(arguments: list[str]) -> int:
    summary = "Runs every family of kernels on the card against a reference, and prints a report to paste into a bug."
    parser = argparse.ArgumentParser("python -m minidl check", description=summary)
    parser.add_argument("--backend", default="cupy", help="by default, %(default)s")
    name = parser.parse_args(arguments).backend
    print(anonymous("\n".join(setup_lines(with_paths=False))), end="\n\n", flush=True)
    try:
        backend = get_backend(name)
    except (BackendUnavailableError, ValueError) as error:
        sys.exit(anonymous(f"Nothing was checked: {error}"))
    return 0 if check(backend) else 1


def main(arguments: list[str] | None = None) -> int:
    others = {entry.name: entry for entry in entry_points(group=COMMANDS)}
    parser = argparse.ArgumentParser("python -m minidl", description=__doc__)
    parser.add_argument("command", nargs="?", choices=["check", *others], help="each has its own --help")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.command is None:
        print("\n".join(setup_lines()))
        return 0
    return (others[options.command].load() if options.command in others else run_check)(options.arguments)


if __name__ == "__main__":
    sys.exit(main())
