"""Runs a script on ranks of this machine, under the real mpiexec."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent


def mpiexec(count, script, *arguments, seconds=120):
    """The finished job. With a count of None the script runs with no launcher."""
    command = [sys.executable, str(ROOT / script), *map(str, arguments)]
    if count is not None:
        launcher = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
        if launcher is None:
            pytest.skip('there is no mpiexec; pip install "minidl[mpi]"')
        command = [launcher, "-n", str(count), *command]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            job.terminate()  # mpiexec takes its ranks with it
            try:
                output, _ = job.communicate(timeout=10)
            finally:
                job.kill()
            pytest.fail(f"the job was still running after {seconds} s:\n{output}")
    return subprocess.CompletedProcess(command, job.returncode, output)
