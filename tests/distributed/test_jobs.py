"""Real jobs of several processes. What they check is in scenarios.py."""

import functools
import re
from pathlib import Path

import pytest

import minidl
from tests.distributed.launching import mpiexec
from tests.distributed.scenarios import SCENARIOS

DISAGREEING = "ranks_that_disagree_get_an_error_that_names_the_difference"


def run(count, backend, transport, *names):
    return mpiexec(count, "tests/distributed/scenarios.py", backend, transport, *names, seconds=300)


def assert_all_pass(count, backend, transport, names, chosen):
    job = run(count, backend, transport, *names)
    assert job.returncode == 0, job.stdout
    assert [line for line in job.stdout.splitlines() if line.startswith("passed")] == [
        f"passed {name} by {chosen}" for name in names
    ]


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("count", [2, 3])
def test_on_host_ranks(count, name):
    job = on_host_ranks(count)
    assert f"passed {name} by mpi" in job.stdout and job.returncode == 0, job.stdout


@functools.cache
def on_host_ranks(count):
    return run(count, "numpy", "default")


def test_the_cupy_backends_programs_exchange_through_mpi(device):
    from tests.emulator import EmulatedDevice

    backend = "emulator" if isinstance(device, EmulatedDevice) else "cupy"
    names = [
        "a_program_keeps_collectives_that_repeat_or_go_unused",
        "compiled_uneven_and_empty_batches_match_one_process",
    ]
    assert_all_pass(2, backend, "mpi", names, "mpi")


@pytest.mark.gpu
def test_nccl_runs_in_a_world_of_one():
    assert_all_pass(None, "cupy", "nccl", [name for name in SCENARIOS if name != DISAGREEING], "nccl")


@pytest.mark.gpu
def test_two_ranks_use_nccl_if_each_has_a_card_and_mpi_if_they_share_one():
    shared = minidl.cuda.device_count() == 1
    names = [name for name in SCENARIOS if shared or name != DISAGREEING]  # NCCL does not compare the calls
    assert_all_pass(2, "cupy", "default", names, "mpi" if shared else "nccl")


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("raises", "ValueError: a bad sample\nminidl: rank 1 ends the job"),
        ("exits", "rank 1: the end of its script"),
        ("stalls", "rank 0 waited 1 s for the others to reach all_reduce"),
        ("killed", "(?i)killed|signal 9"),
    ],
)
def test_a_failing_rank_ends_the_job_and_leaves_the_checkpoint_whole(tmp_path, way, message):
    job = mpiexec(2, "tests/distributed/failing.py", way, tmp_path / "checkpoint", seconds=40)
    assert job.returncode != 0 and re.search(message, job.stdout), job.stdout
    saved = minidl.load(tmp_path / "checkpoint")
    assert saved["step"] in (2, 3) and saved["model"]["weight"].shape == (300, 300)


@pytest.mark.parametrize(("way", "message"), [("raises-early", "rank 1 ends the job"), ("exits-early", "Timeout")])
def test_a_rank_that_never_joins_ends_the_job(tmp_path, way, message):
    job = mpiexec(2, "tests/distributed/failing.py", way, tmp_path / "checkpoint", seconds=40)
    assert job.returncode != 0 and message in job.stdout, job.stdout


def test_an_mpi_that_allows_no_threads_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("MPI4PY_RC_THREAD_LEVEL", "funneled")
    job = mpiexec(2, "tests/distributed/failing.py", "raises", tmp_path / "checkpoint", seconds=40)
    assert job.returncode != 0 and "started for the main thread alone" in job.stdout, job.stdout


def test_the_example_learns_and_only_rank_0_prints(tmp_path):
    checkpoint = tmp_path / "weights"
    options = ["--backend", "numpy", "--samples", 301, "--batch-size", 16, "--checkpoint", checkpoint]
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist, since a test must not download")
    job = mpiexec(2, "examples/data_parallel.py", *options)
    assert job.returncode == 0, job.stdout
    accuracies = re.findall(r"accuracy ([\d.]+)%", job.stdout)
    assert len(accuracies) == 2 and float(accuracies[-1]) > 50, job.stdout  # chance is 10
    assert minidl.load(checkpoint)["1.num_batches_tracked"] == 2 * 19
