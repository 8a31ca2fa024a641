"""Trains with everything that has state, saving after each step. Usage: BACKEND MODE CHECKPOINT [STEP TO DIE IN]."""

import os
import signal
import sys

import minidl
from minidl import nn
from minidl.utils.data import DataLoader, TensorDataset, random_crop, random_flip

backend, mode, path, *fatal_step = sys.argv[1:]
minidl.set_backend(backend)
minidl.manual_seed(0)
loader = DataLoader(TensorDataset(minidl.randn(30, 3, 6, 6), minidl.randint(4, (30,))), 8, shuffle=True)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(128, 4))
optimizer = minidl.optim.AdamW(model.parameters())
schedule = minidl.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)
parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}


def train_step(images, labels):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(random_crop(random_flip(images), padding=1)), labels).backward()
    optimizer.step()


step, steps = minidl.compile(train_step) if mode == "compiled" else train_step, 0
if os.path.exists(path):
    saved = minidl.load(path)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    minidl.set_rng_state(saved["random"])
    steps = saved["steps"]

while steps < 12:
    for batch in loader:
        step(*batch)
        schedule.step()
        steps += 1
        if [str(steps)] == fatal_step:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        states = {name: part.state_dict() for name, part in parts.items()}
        minidl.save(states | {"random": minidl.get_rng_state(), "steps": steps}, path)
