"""Jobs with no MPI, all on the loopback address. Threads stand for ranks where no tensor is needed."""

import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import minidl
import minidl.distributed as dist
import minidl.multiprocessing as mp
from minidl.distributed.rendezvous.meeting import meet
from minidl.distributed.rendezvous.places import place_of
from minidl.distributed.rendezvous.ranks import SocketRanks
from tests.distributed import spawned
from tests.distributed.launching import mpiexec


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def url(port):
    return f"tcp://127.0.0.1:{port}"


def job(url, work, places=((0, 3), (1, 3), (2, 3)), timeout=20):
    """What each rank returned, or the text of its error."""

    def run(place):
        try:
            ranks = SocketRanks(*place, timeout, meet(place_of(url), *place, timeout))
        except dist.DistError as error:
            return str(error)
        try:
            return work(ranks)
        except dist.DistError as error:
            return str(error)
        finally:
            ranks.close()

    with ThreadPoolExecutor(len(places)) as pool:
        return list(pool.map(run, places))


@pytest.mark.parametrize("scheme", ["env", "tcp", "file"])
def test_ranks_meet_and_exchange_plain_values_again_and_again(scheme, port, url, tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port))
    (path := tmp_path / "meeting place").write_text(f"127.0.0.1 {port}\n")  # left by a job that was killed
    url = {"env": "env://", "tcp": url, "file": path.as_uri()}[scheme]
    value = {(1, "é"): [None, True, 2**70, float("inf"), 0.1, bytes(range(256)) * 999, {3}, {"bytes": ()}]}
    for _ in range(2):
        assert (
            job(url, lambda ranks: ranks.gather("test", (ranks.rank, value))) == [[(at, value) for at in range(3)]] * 3
        )
    assert path.exists() == (scheme != "file")


def test_rank_0_listens_on_its_address_alone_and_turns_away_what_is_no_rank(port, url, tmp_path, monkeypatch):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    listeners, create = [], socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda *a, **k: listeners.append(create(*a, **k)) or listeners[-1])
    with ThreadPoolExecutor() as pool:
        first = pool.submit(job, url, lambda ranks: ranks.gather("test", 0), [(0, 2)])
        while not (listeners or first.done()):
            time.sleep(0.01)
        assert listeners[0].getsockname() == ("127.0.0.1", port)
        bodies = pickle.dumps(Call()), b'{"other": 1}', b"[" * 1000, b"[1, 1, 2]"
        for content in (b"", b"GET / HTTP/1.1\r\n\r\n", *(len(body).to_bytes(8) + body for body in bodies)):
            with socket.create_connection(("127.0.0.1", port)) as stray:
                stray.sendall(content)
        assert job(url, lambda ranks: ranks.gather("test", 1), [(1, 2)]) == first.result() == [[0, 1]]
    assert listeners[0].fileno() == -1 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("places", "timeout", "message"),
    [
        ([(0, 3)], 0.2, "never joined: 1, 2"),
        ([(1, 2)], 0.2, "rank 1 has not met the others at 127.0.0.1"),
        ([(0, 2), (1, 3)], 20, "rank 1 has world_size=3"),
        ([(0, 3), (1, 3), (1, 3)], 20, "another process says it is rank 1"),
    ],
)
def test_ranks_that_cannot_meet_all_say_why(url, places, timeout, message):
    assert all(message in result for result in job(url, repr, places, timeout))


def test_a_port_in_use_is_named(port, url):
    with socket.create_server(("127.0.0.1", port)):
        assert f"cannot listen on 127.0.0.1:{port}" in job(url, repr, [(0, 2)])[0]


def test_a_rank_that_leaves_stalls_or_does_something_else_is_named(url):
    def stall(ranks):
        ranks.timeout = 20 if ranks.rank else 0.2
        return time.sleep(1) if ranks.rank == 2 else ranks.gather("barrier", None)

    assert job(url, stall)[:2] == ["rank 0 waited 0.2 s for rank 2 to reach barrier"] * 2
    left = job(url, lambda ranks: ranks.rank == 2 or ranks.gather("barrier", None))
    assert all("rank 2 left the job before barrier" in result for result in left[:2])
    differing = job(url, lambda ranks: ranks.gather("ab"[ranks.rank % 2], None))
    assert all("ranks 0, 2: a; rank 1: b" in result for result in differing)


def test_an_object_that_would_need_a_pickle_is_refused():
    with pytest.raises(TypeError, match=r"got .*Tensor; convert it"):
        SocketRanks(0, 2, 1, {}).gather("test", [minidl.ones(1)])


@pytest.mark.parametrize(
    "url", ["env://", "tcp://127.0.0.1", "tcp://:80", "tcp://127.0.0.1:0", "file://here", "etcd://a"]
)
def test_an_incomplete_address_is_refused(url, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises((dist.DistError, ValueError), match=r"must (give a host and a port|be 'env://')"):
        place_of(url)


def test_on_the_cpu_it_says_that_mpi_is_needed(url):
    if minidl.cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.raises(dist.DistError, match=r"On the CPU, MPI is needed: .*mpiexec"):
        dist.init_process_group("nccl", url, world_size=2, rank=0)


@pytest.fixture
def emulator():
    from tests.emulator import emulated_device

    return emulated_device()  # it skips with no compiler


def test_spawned_ranks_train_together(url, emulator, capfd):
    mp.spawn(spawned.join_and_train, (2, url), nprocs=2)
    assert sorted(capfd.readouterr().out.splitlines()) == ["rank 0 of 2 trained", "rank 1 of 2 trained"]


def test_torchrun_starts_ranks_that_meet_through_its_store(port, emulator, tmp_path):
    (launcher := tmp_path / "torchrun.py").write_text("from torch.distributed.run import main; main()")
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    ended = mpiexec(None, launcher, *options, spawned.__file__)
    assert ended.returncode == 0 and ended.stdout.count("of 2 trained") == 4, ended.stdout


@pytest.mark.gpu
def test_on_a_card_a_spawned_rank_runs_nccl_and_two_that_share_it_are_refused(url):
    mp.spawn(spawned.on_the_card_alone)
    with pytest.raises(mp.ProcessRaisedException, match="NCCL needs a card for each rank"):
        mp.spawn(spawned.on_one_card, (url,), nprocs=2)


@pytest.mark.parametrize(
    ("way", "kind", "message"),
    [
        ("raises", mp.ProcessRaisedException, "ValueError: a bad sample"),
        ("exits", mp.ProcessExitedException, "exit code 3"),
        ("killed", mp.ProcessExitedException, "signal SIGKILL"),
    ],
)
def test_a_failing_process_ends_the_others(way, kind, message):
    context = mp.spawn(spawned.fail, (way,), nprocs=2, join=False)
    with pytest.raises(kind, match=message) as raised:
        while not context.join():
            pass
    assert pickle.loads(pickle.dumps(raised.value)).error_index == 1
    assert not any(process.is_alive() for process in context.processes)


def test_each_process_gets_its_number_and_the_arguments():
    queue = mp.get_context("spawn").SimpleQueue()
    assert mp.spawn(spawned.report, (queue, minidl.ones(1)), nprocs=2) is None
    assert sorted([queue.get(), queue.get()]) == [(0, 0, [1]), (1, 1, [2])]
