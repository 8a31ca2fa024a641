"""A job whose last rank fails in the way that the first argument names, while rank 0 keeps saving to the second."""

import os
import signal
import sys
import time
from datetime import timedelta

import minidl
import minidl.distributed as dist
from minidl import nn

way, checkpoint = sys.argv[1:]
if way.endswith("early") and dist.get_node_local_rank() == 1:
    if way == "raises-early":
        raise ValueError("a bad setting")
    sys.exit(0)
dist.init_process_group(timeout=timedelta(seconds=1 if way == "exits-early" else 60))
model = nn.parallel.DistributedDataParallel(nn.Linear(300, 300))
if way == "stalls":
    dist.destroy_process_group()
    dist.init_process_group(timeout=timedelta(seconds=1))
try:
    for step in range(1000):
        model(minidl.ones(2, 300)).sum().backward()
        if dist.get_rank() == 0:
            minidl.save({"step": step, "model": model.module.state_dict()}, checkpoint)
        elif step == 3 and dist.get_rank() == dist.get_world_size() - 1:
            if way == "raises":
                raise ValueError("a bad sample")
            if way == "exits":
                sys.exit(0)
            if way == "stalls":
                time.sleep(1000)
            os.kill(os.getpid(), signal.SIGKILL)
finally:
    dist.destroy_process_group()
