"""What the ranks of a job with no MPI run. As a script, it is one rank under torchrun."""

import os
import signal
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import numpy as np

import minidl
import minidl.distributed as dist
from minidl.core.launch import find_launch


def use_stand_in_for_nccl():
    """An emulated card for each rank, whose vectors go through the rendezvous."""
    from minidl_cupy.executor import collectives
    from minidl_cupy.executor.backend import CupyBackend
    from tests.emulator import emulated_device

    def joined(ranks):
        identity = ranks.gather("starting NCCL", None if ranks.rank else bytes(range(128)))[0]
        assert identity == bytes(range(128)) and os.environ["NCCL_SOCKET_IFNAME"] == "lo"
        return SimpleNamespace(run=run)

    def run(primitive, operands, results):
        (kind, op, root), spec = primitive.exchange, operands[0].layout.spec
        if primitive.phase != "start":
            emulated_device().download(own := np.empty(spec.shape, spec.dtype.numpy), operands[0].address)
            parts = np.stack([np.frombuffer(part, own.dtype) for part in primitive.ranks.gather(kind, own.tobytes())])
            result = parts[root] if kind == "broadcast" else {"sum": np.sum, "avg": np.mean}[op](parts, 0)
            emulated_device().upload(results[0].address, result)

    name = f"card {find_launch().local_rank}"
    collectives.nccl = SimpleNamespace(card_name=lambda: name, is_installed=lambda: True, joined=joined)
    minidl.register_backend("cupy", lambda: CupyBackend(emulated_device()))


def train():
    rank, size = dist.get_rank(), dist.get_world_size()
    layer = minidl.nn.Linear(1, 1, bias=False, device="cuda")
    minidl.nn.init.constant_(layer.weight, 5 + rank)
    model = minidl.nn.parallel.DistributedDataParallel(layer)
    model(minidl.full((1, 1), 1.0 + rank, device="cuda")).sum().backward()
    assert (layer.weight.item(), layer.weight.grad.item(), dist.get_backend()) == (5, (size + 1) / 2, "nccl")
    try:
        dist.all_reduce(minidl.ones(1, device="cpu"))
    except dist.DistError as error:
        assert "tensors on the CPU need MPI" in str(error)
        dist.barrier()
        print(f"rank {rank} of {size} trained\n", end="", flush=True)


def join_and_train(rank, size, init_method):
    use_stand_in_for_nccl()
    dist.init_process_group("nccl", init_method, timedelta(seconds=120), size, rank)
    train()
    dist.destroy_process_group()


def on_the_card_alone(rank):
    dist.init_process_group("nccl", world_size=1, rank=rank)
    dist.all_reduce(total := minidl.ones(2, device="cuda"))
    assert total.tolist() == [1, 1]


def on_one_card(rank, init_method):
    minidl.cuda.set_device(0)
    dist.init_process_group("nccl", init_method, timedelta(seconds=60), 2, rank)
    dist.all_reduce(minidl.ones(2, device="cuda"))


def fail(rank, way):
    if rank == 0:
        time.sleep(600)
    if way == "raises":
        raise ValueError("a bad sample" + "!" * 100_000)  # more than a pipe holds
    os.kill(os.getpid(), signal.SIGKILL) if way == "killed" else sys.exit(3)


def report(rank, queue, tensor):
    queue.put((rank, dist.get_node_local_rank(), (tensor + rank).tolist()))


if __name__ == "__main__":
    use_stand_in_for_nccl()
    for _ in range(2):
        dist.init_process_group(timeout=timedelta(seconds=120))
        train()
        dist.destroy_process_group()
