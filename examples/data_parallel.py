"""Trains one CNN on several processes: mpiexec -n 2 python examples/data_parallel.py

It runs the same under srun, on GPUs under torchrun, or with no launcher.
Each process takes its own GPU if there is one.
"""

import argparse
from pathlib import Path

from fashion_data import load_images

import minidl
import minidl.distributed as dist
import minidl.nn.functional as F
from minidl import nn
from minidl.utils.data import DataLoader, DistributedSampler, TensorDataset


def stage(in_channels, channels):
    conv = nn.Conv2d(in_channels, channels, 3, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--checkpoint", type=Path, default=Path("data_parallel.safetensors"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--samples", type=int, help="use only the first so many, of both training and test images")
    parser.add_argument("--batch-size", type=int, default=128, help="of all ranks together")
    options = parser.parse_args()
    dist.init_process_group()
    minidl.set_backend(options.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    minidl.manual_seed(rank)  # for dropout; the weights will be rank 0's

    if rank > 0:
        dist.barrier()  # rank 0 goes first, in case the data must be downloaded
    data = load_images(options.data)
    if rank == 0:
        dist.barrier()

    def dataset(images, labels, part):
        return TensorDataset(
            minidl.tensor(images[: options.samples][part, None]), minidl.tensor(labels[: options.samples][part])
        )

    train_set = dataset(data.train_images, data.train_labels, slice(None))
    # Not a DistributedSampler, which would count some test images twice to give all ranks as many.
    test_set = dataset(data.test_images, data.test_labels, slice(rank, None, size))
    sampler = DistributedSampler(train_set)
    batches = DataLoader(train_set, max(1, options.batch_size // size), sampler=sampler)

    head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, len(data.classes))]
    network = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(*stage(1, 16), *stage(16, 32), *head))
    model = nn.parallel.DistributedDataParallel(network, broadcast_buffers=False)  # SyncBatchNorm keeps them equal
    optimizer = minidl.optim.AdamW(model.parameters())
    schedule = minidl.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, options.epochs * len(batches))
    if rank == 0:
        print(f"{data.name} on {size} x {minidl.current_backend().name}")

    @minidl.compile
    def train_step(images, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(images / 255), labels).backward()
        optimizer.step()

    for epoch in range(1, options.epochs + 1):
        sampler.set_epoch(epoch)
        model.train()
        for images, labels in batches:
            train_step(images, labels)
            schedule.step()
        model.eval()
        counts = minidl.tensor([0, len(test_set)])
        with minidl.no_grad():
            for images, labels in DataLoader(test_set, 500):
                counts[0] += (model(images / 255).argmax(1) == labels).sum()
        dist.all_reduce(counts)
        if rank == 0:
            right, total = counts.tolist()
            print(f"Epoch {epoch}: test accuracy {right / total:.2%} of {total}", flush=True)
            minidl.save(network.state_dict(), options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
