"""Times a compiled data-parallel step on each count of ranks of this machine, with the same batch on every rank.

For a GPU it also estimates the step on 8 and 64 cards, from the measured step and the gradient's size.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import networks

import minidl
import minidl.distributed as dist
from minidl import nn

BUCKET_BYTES = 25 << 20
# Assumed, not measured: a ring's bytes a second, and seconds a hop. 8 cards share NVLink; 64 are in 8 machines that
# have one 400 Gbit/s link each.
ASSUMED_RINGS = {8: (300e9, 3e-6), 64: (45e9, 5e-6)}


def measure(options: argparse.Namespace) -> None:
    """What each rank runs. Rank 0 prints the result as one line of JSON."""
    minidl.set_backend(options.backend)
    dist.init_process_group(options.transport)
    minidl.manual_seed(dist.get_rank())
    model, (batch, *image) = networks.build(options.network, nn), networks.INPUT_SHAPES[options.network]
    if options.role == "wrapped":
        model = nn.parallel.DistributedDataParallel(model)
    batch = options.batch_size or batch
    images, labels = minidl.randn(batch, *image), minidl.randint(10, (batch,))
    optimizer = minidl.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    @minidl.compile
    def step(images: minidl.Tensor, labels: minidl.Tensor) -> minidl.Tensor:
        optimizer.zero_grad()
        with minidl.autocast("cuda", minidl.bfloat16):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    def now() -> float:
        minidl.current_backend().synchronize()
        dist.barrier()
        return time.perf_counter()

    losses = [step(images, labels).item() for _ in range(4)]
    sums: list[object] = [None] * dist.get_world_size()
    dist.all_gather_object(sums, [parameter.detach().cpu().numpy().sum() for parameter in model.parameters()])
    if not losses[-1] < losses[0] or any(other != sums[0] for other in sums):
        raise SystemExit(f"the loss must fall, and the ranks' weights must agree; the losses were {losses}")
    rounds = []
    for _ in range(options.rounds):
        began = now()
        for _ in range(options.steps):
            step(images, labels)
        rounds.append((now() - began) / options.steps)
    if dist.get_rank() == 0:
        nbytes = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
        print(json.dumps({"rounds": rounds, "batch": batch, "bytes": nbytes, "transport": dist.get_backend()}))


def launch(count: int, role: str) -> dict:
    environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    command = ["mpiexec", "-n", str(count), sys.executable, __file__, *sys.argv[1:], "--role", role]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def ring_seconds(nbytes: int, cards: int) -> float:
    bandwidth, hop = ASSUMED_RINGS[cards]
    return 2 * (cards - 1) * (nbytes / cards / bandwidth + -(-nbytes // BUCKET_BYTES) * hop)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--transport", choices=["nccl", "mpi"], help="nccl runs the exchanges on one rank too")
    parser.add_argument("--network", choices=networks.INPUT_SHAPES, default="fashion")
    parser.add_argument("--batch-size", type=int, help="on each rank")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10, help="in a round")
    parser.add_argument("--role", choices=["plain", "wrapped"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        measure(options)
        return

    plain = launch(1, "plain")
    alone = statistics.median(plain["rounds"])
    print(f"{options.network} on {options.backend}: batch {plain['batch']}, {plain['bytes'] / 1e6:.2f} MB of gradients")
    print("| Ranks | Step, ms (least to most) | Images a second | Efficiency |\n|---|---|---|---|")

    def show(label: str, count: int, seconds: float, spread: str = "") -> None:
        images = count * plain["batch"] / seconds
        print(f"| {label} | {seconds * 1e3:.2f}{spread} | {images:,.0f} | {alone / seconds:.0%} |")

    first = None
    for count in (None, *options.ranks):
        result = plain if count is None else launch(count, "wrapped")
        seconds, rounds = statistics.median(result["rounds"]), result["rounds"]
        label = "1, no wrapper" if count is None else f"{count}, {result['transport']}"
        show(label, count or 1, seconds, f" ({min(rounds) * 1e3:.2f} to {max(rounds) * 1e3:.2f})")
        first = seconds if count == 1 else first
    if options.backend != "numpy":
        for cards in ASSUMED_RINGS:
            show(f"{cards}, ESTIMATE with no overlap", cards, (first or alone) + ring_seconds(plain["bytes"], cards))


if __name__ == "__main__":
    main()
