import errno
import io
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl

TRAINING = Path(__file__).with_name("resumable_training.py")


@pytest.fixture
def checkpoint(tmp_path):
    path = tmp_path / "l'été 2.safetensors"
    minidl.save("the last good one", path)
    return path


def assert_untouched(checkpoint):
    assert minidl.load(checkpoint) == "the last good one"
    assert list(checkpoint.parent.iterdir()) == [checkpoint]


def test_a_write_that_runs_out_of_room_keeps_the_old_file(checkpoint):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match="nothing was changed") as raised:
            minidl.save(minidl.zeros(10_000), checkpoint)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(checkpoint))
    assert_untouched(checkpoint)


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_at_the_last_moment_keeps_the_old_file(checkpoint, monkeypatch, fault):
    def fail(_):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(fault)):
        minidl.save(minidl.zeros(3), checkpoint)
    assert_untouched(checkpoint)


@pytest.mark.parametrize(
    ("value", "error"),
    [(print, TypeError), (np.timedelta64(3, "ns"), TypeError), (np.zeros((1,) * 17), ValueError)],
    ids=["function", "time", "17 axes"],
)
def test_a_value_that_would_not_come_back_is_refused_and_keeps_the_old_file(checkpoint, value, error):
    with pytest.raises(error, match=r"obj\[1\]"):
        minidl.save([minidl.zeros(3), value], checkpoint)
    assert_untouched(checkpoint)


def test_a_write_protected_file_is_not_replaced(checkpoint, monkeypatch):
    checkpoint.chmod(0o444)
    if os.geteuid() == 0:  # whom no mode stops
        monkeypatch.setattr(os, "access", lambda path, mode: bool(os.stat(path).st_mode >> 6 & mode))
    with pytest.raises(PermissionError, match="write-protected"):
        minidl.save(2, checkpoint)
    assert_untouched(checkpoint)


class Trickle(io.RawIOBase):
    def __init__(self, room):
        self.taken, self.room = bytearray(), room

    def write(self, data):
        part = data[: min(100, self.room - len(self.taken))]
        self.taken += part
        return len(part) or None


def test_an_unbuffered_stream_gets_every_byte_or_raises():
    minidl.save(minidl.ones(500), stream := Trickle(10_000))
    assert minidl.load(io.BytesIO(stream.taken)).tolist() == [1] * 500
    with pytest.raises(BlockingIOError):
        minidl.save(minidl.ones(500), Trickle(1000))


def test_a_text_stream_is_refused(checkpoint):
    with open(checkpoint) as text, pytest.raises(TypeError, match="binary stream"):
        minidl.load(text)
    with pytest.raises(TypeError, match="binary stream"):
        minidl.save(1, io.StringIO())


def test_saving_again_keeps_links_and_permissions(checkpoint):
    link = checkpoint.with_name("latest")
    link.symlink_to(checkpoint)
    checkpoint.chmod(0o640)
    minidl.save(2, link)
    assert (minidl.load(checkpoint), link.is_symlink(), checkpoint.stat().st_mode & 0o777) == (2, True, 0o640)


def test_loaded_tensors_do_not_depend_on_the_file(checkpoint):
    minidl.save(minidl.ones(5000), checkpoint)
    loaded = minidl.load(checkpoint)
    checkpoint.write_bytes(b"")
    assert loaded.sum().item() == 5000


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_a_run_that_is_killed_and_resumed_gives_the_same_bits(backend, tmp_path, mode):
    def train(name, *fault):
        command = [sys.executable, TRAINING, backend.name, mode, tmp_path / name, *fault]
        return subprocess.run(command, timeout=300).returncode

    assert train("straight") == 0
    assert train("broken", "7") == -9  # in the middle of a save, in the second epoch
    assert minidl.load(tmp_path / "broken")["steps"] == 6
    assert train("broken") == 0
    assert minidl.load(tmp_path / "broken")["steps"] == 12
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "straight").read_bytes()
