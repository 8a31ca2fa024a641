"""Runs every kernel family and the generated kernels under compute-sanitizer: python -m tests.minidl_cupy.sanitize

Each group first runs bare, which compiles its kernels. Then each tool takes each group in a process of its own, which
starts no compiler and has a time limit. Plans are made for a card of two SMs, so persistent blocks loop at small sizes.
With MINIDL_ACT_AS=sm_80 in the environment, every process runs that card's kernels.

Don't put several processes under one sanitizer, as `--target-processes all pytest -n 6` does. Some of those that start
together then wait for ever in their first CUDA call, before any kernel is loaded.
"""

import argparse
import faulthandler
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

TOOLS = ("memcheck", "racecheck", "synccheck")
FIRST_PORT, PORTS_EACH = 49152, 16  # a sanitizer has only a few, which those that run together would compete for


class Layer(NamedTuple):
    """Runs in each pass, on the best plan whose name has one of `algorithms` in it. Shapes are channels-last."""

    algorithms: tuple[str, ...]
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    dtype: str = "bfloat16"
    stride: int = 1
    sm_count: int = 2
    architecture: int | None = None  # another card's plans


LAYERS = {
    "wgmma": (
        Layer(("wgmma:128x128-turns-halo", "wgmma:64x192x128-halo"), (6, 13, 12, 128), (128, 3, 3, 128)),
        Layer(("wgmma:256x128", "wgmma:128x256x64"), (4, 18, 18, 136), (136, 3, 3, 136), stride=2),
        Layer(("wgmma:128x128-turns-halo", "wgmma:64x288x128-halo"), (6, 13, 12, 96), (80, 3, 3, 96)),
        Layer(("wgmma:",), (6, 13, 12, 72), (72, 3, 3, 72), "float32"),
        Layer(("-halo-split2", "wgmma:64x64-split4"), (5, 7, 9, 256), (256, 1, 3, 256), sm_count=132),
        Layer(("wgmma:shifted",), (5, 21, 35, 24), (56, 3, 3, 24)),
        Layer(("wgmma:shifted",), (2, 4, 9, 18, 16), (16, 3, 3, 3, 16), "float16"),
    ),
    "narrow": (
        Layer(("narrow:",), (40, 16, 19, 16), (16, 3, 3, 16)),
        Layer(("narrow:",), (12, 15, 14, 64), (64, 3, 3, 4), stride=2),
        Layer(("narrow:",), (6, 13, 12, 24), (24, 3, 3, 24), "float32", architecture=80),
    ),
    "strips": (
        Layer(("rolling:",), (6, 9, 37, 32), (24, 3, 3, 32)),
        Layer(("rolling:",), (6, 9, 23, 40), (40, 3, 3, 4), "float16"),
        Layer(("rolling:",), (2, 4, 7, 21, 16), (16, 3, 3, 3, 16), architecture=80),
        Layer(("depthwise:banded",), (7, 9, 37, 40), (40, 7, 7, 1)),
        Layer(("depthwise:banded",), (3, 4, 5, 19, 12), (12, 3, 3, 3, 1), "float16"),
    ),
    "depthwise": (
        Layer(("depthwise:sliding",), (5, 19, 13, 72), (72, 3, 3, 1)),
        Layer(("depthwise:toeplitz", "depthwise:hankel"), (3, 37, 41, 24), (24, 7, 7, 1), "float16"),
        Layer(("depthwise:direct",), (2, 5, 6, 7, 12), (24, 3, 3, 3, 1), "float32"),
    ),
    "general": (
        Layer(("stem:",), (6, 40, 38, 3), (32, 7, 7, 3), stride=2),
        Layer(("-wgmma",), (6, 40, 56, 3), (64, 7, 7, 3), stride=2),
        Layer(("window:",), (6, 40, 56, 3), (64, 7, 7, 3), stride=2),
        Layer(("window:",), (9, 13, 22, 24), (40, 3, 3, 24), "float16", stride=2),
        Layer(("mma:",), (3, 11, 12, 40), (72, 3, 3, 20), stride=2),
        Layer(("mma:256x128",), (2, 13, 11, 136), (136, 3, 3, 136), architecture=80),
        Layer(("mma:256x128-halo",), (2, 13, 11, 96), (160, 3, 3, 96), architecture=80),
        Layer(("mma:abreast",), (16, 5, 7, 72), (64, 3, 3, 72), architecture=80),
        Layer(("mma:stacked",), (11, 7, 7, 72), (72, 3, 3, 72), architecture=80),
        Layer(("mma:stacked",), (3, 3, 13, 5, 64), (64, 3, 3, 3, 64), "float16", architecture=89),
        Layer(("-tma",), (5, 13, 11, 128), (192, 3, 3, 128), stride=2, architecture=120),
        Layer(("-split",), (1, 5, 4, 136), (48, 3, 3, 136), sm_count=108, architecture=80),
        Layer(("mma:128x128",), (2, 13, 11, 136), (136, 3, 3, 136), "float16", architecture=75),
        Layer(("fma:",), (3, 9, 7, 7), (19, 3, 3, 7), "float64"),
        Layer(("padded:",), (3, 9, 7, 19), (21, 3, 3, 19)),
        Layer(("thin:",), (7, 19, 13, 24), (144, 1, 1, 24), "float16"),
    ),
}
GROUPS = (*LAYERS, "by_sample", "matmul", "attention", "step", "sweeps")


def run_layers(device, layers):
    """Each plan's values are checked too, once on finite operands and once through its repair of NaN."""
    from minidl.core import dtypes
    from minidl_cupy.device.capabilities import capabilities_of
    from minidl_cupy.tuning.problem import PASSES
    from tests.minidl_cupy.kernels.conv.harness import check_plan, make_problem, plans_of
    from tests.minidl_cupy.kernels.conv.test_non_finite import check_reach

    cases = []
    for layer in layers:
        own = device.properties.architecture
        can_stand_in = capabilities_of(layer.architecture or own).instructions <= device.properties.has.instructions
        architecture = (layer.architecture or own) if can_stand_in else own
        shared_bytes = min(capabilities_of(architecture).block_shared_bytes, device.properties.shared_bytes)
        gpu = replace(device.properties, sm_count=layer.sm_count, architecture=architecture, shared_bytes=shared_bytes)
        groups, padding = layer.input_shape[-1] // layer.weight_shape[-1], [r // 2 for r in layer.weight_shape[1:-1]]
        shapes, dtype = (layer.input_shape, layer.weight_shape), getattr(dtypes, layer.dtype)
        for conv_pass in PASSES:
            problem = make_problem(conv_pass, *shapes, dtype, stride=layer.stride, padding=padding, groups=groups)
            bias = conv_pass == "forward"
            plans = plans_of(problem, gpu, bias=bias)
            plan = next((plan for plan in plans if any(name in plan.algorithm for name in layer.algorithms)), None)
            if plan:
                cases.append((problem, plan, bias))
            else:
                print(f"this card has no {conv_pass} plan for {layer}")
    device.prepare(launch.kernel for _, plan, _ in cases for launch in plan.launches)
    for problem, plan, bias in cases:
        print(problem.conv_pass, problem.dtype.name, plan.algorithm, flush=True)
        check_plan(device, problem, plan, bias=bias)
        check_reach(device, problem, plan, bias=bias)


def run_sums_by_sample(device):
    from tests.minidl_cupy.kernels.conv.test_by_sample import LAYERS, check_by_sample

    for name, (kind, *_) in LAYERS.items():
        if kind != "wgmma" or device.properties.has.wgmma:
            print(name, flush=True)
            check_by_sample(device, name, "forward", sm_count=12, limit=1)


def run_products(device):
    from tests.minidl_cupy.kernels.matmul.harness import check_plans
    from tests.minidl_cupy.kernels.matmul.test_kernels import CASES

    cases = [(case, plan) for case in CASES if (plan := case.plan(device.properties))]
    device.prepare(launch.kernel for _, plan in cases for launch in plan.launches)
    for case, plan in cases:
        print(case.majors, case.dtype.name, plan.algorithm, flush=True)
        check_plans(device, case.problem, [plan], case.kind)


def run_step():
    """A compiled training step whose convolutions have generated epilogues, in each family."""
    import minidl
    import minidl.nn.functional as F
    from minidl import nn

    shapes = ((3, 32, 3, 1), (32, 32, 3, 8), (32, 32, 7, 32), (32, 128, 1, 1), (128, 128, 3, 128))
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, size, padding="same", groups=groups), nn.BatchNorm2d(outputs))
        for inputs, outputs, size, groups in shapes
    ]
    residual, norm, head = nn.Conv2d(128, 128, 3, padding=1), nn.LayerNorm(128), nn.Linear(128, 10)
    optimizer = minidl.optim.AdamW(nn.ModuleList([*blocks, residual, norm, head]).parameters())

    @minidl.compile
    def step(x, labels):
        with minidl.autocast("cuda", minidl.bfloat16):
            for block in blocks:
                x = block(x).relu()
            x = F.max_pool2d(x + residual(x), 3, 2, 1)
            loss = F.cross_entropy(head(F.dropout(norm(x.mean((2, 3))))), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    print("a training step", flush=True)
    assert step(minidl.randn(6, 3, 14, 13), minidl.randint(0, 10, (6,))).isfinite().item()


def run_attention():
    from minidl.core.registry import current_backend
    from tests.minidl_cupy.kernels.attention.test_kernels import CASES, check_case

    for name, case in CASES.items():
        print(name, flush=True)
        check_case(current_backend(), case)


def run_sweeps():
    """The generated kernels that no training step needs."""
    import minidl

    def layer_norm_gradients(x):
        weight = minidl.randn(x.shape[1], requires_grad=True)
        minidl.nn.functional.layer_norm(x.requires_grad_(), weight.shape, weight).backward(x.detach())
        return x.grad + weight.grad

    def pool_gradient(x):
        minidl.nn.functional.max_pool2d(x.requires_grad_(), 3, 2, 1).sum().backward()
        return x.grad

    x, index = minidl.randn(37, 300), minidl.randint(0, 37, (50, 300))
    F, images = minidl.nn.functional, minidl.randn(3, 32, 5, 6)
    for name, compute in {
        "transposing": lambda: x.T + minidl.ones(300, 37),
        "reducing": lambda: x.sum(0) + x.amax(1).sum() + x.argmax(),
        "rows of a warp": lambda: x[:, :40].softmax(1),
        "rows of a block": lambda: layer_norm_gradients(minidl.randn(37, 776)),
        "resampling": lambda: F.interpolate(F.interpolate(images, (9, 14), mode="bilinear"), 3, mode="area"),
        "bordering": lambda: F.pad(F.pad(images, (2, 1, 1, 3), "reflect"), (1, 0, 0, 1)),
        "shuffling": lambda: F.pixel_unshuffle(F.pixel_shuffle(images, 2), 2),
        "pooling": lambda: pool_gradient(minidl.randn(3, 32, 9, 11).half()),
        "sorting": lambda: x.sort(1).values,
        "scanning": lambda: x.cumsum(1),
        "indexing": lambda: x.scatter_add(0, index, x.gather(0, index)),
        "masking": lambda: x[x > 0],
    }.items():
        print(name, flush=True)
        assert compute().isfinite().all().item()


def run_on(device, group):
    from minidl.core.registry import use_backend
    from minidl_cupy.executor.backend import CupyBackend

    if group in LAYERS:
        return run_layers(device, LAYERS[group])
    if group == "matmul":
        return run_products(device)
    if group == "by_sample":
        return run_sums_by_sample(device)
    device.properties = replace(device.properties, sm_count=2)
    with use_backend(CupyBackend(device)):
        {"attention": run_attention, "step": run_step, "sweeps": run_sweeps}[group]()


def run_group(group):
    os.environ["MINIDL_TEST_SANITIZER"] = "1"
    import cupy

    from minidl_cupy.device.cupy_device import current_device

    cupy.cuda.set_allocator(None)  # within a pool's block, a stray access would not show
    device = current_device()
    run_on(device, group)
    device.synchronize()


def run_process(command, log, seconds):
    """Whether it passed. Its log ends with what it was doing, and if it stalled with every thread's stack."""
    start = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            outcome = f"exit status {status}" if (status := process.wait(seconds + 2)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    last_line = "".join(log.read_text(errors="replace").splitlines()[-1:])
    print(f"{log.stem:22} {outcome} in {time.monotonic() - start:.0f} s: {last_line}", flush=True)
    return outcome == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=TOOLS)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--seconds", type=int, default=100, help="the limit for each process")
    parser.add_argument("--logs", type=Path, default=Path("build/sanitizer"))
    parser.add_argument("--only", choices=GROUPS, help="run this group here, with no sanitizer")
    options = parser.parse_args()
    if options.only:
        faulthandler.dump_traceback_later(options.seconds)
        return run_group(options.only)

    def run(number, tool, group):
        command = [sys.executable, "-m", __spec__.name, "--only", group, "--seconds", str(options.seconds)]
        flags = {
            "--tool": tool,
            "--target-processes": "application-only",
            "--launch-timeout": options.seconds,
            "--port": FIRST_PORT + number * PORTS_EACH,
            "--report-api-errors": "no",  # libraries probe for what the driver has, and ours raise on errors
            "--show-backtrace": "device",
            "--print-limit": 20,
            "--error-exitcode": 9,
        }
        prefix = ["compute-sanitizer", *(str(word) for pair in flags.items() for word in pair)] if tool else []
        return run_process(prefix + command, options.logs / f"{tool or 'bare'}-{group}.log", options.seconds)

    options.logs.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(TOOLS) * len(GROUPS)) as pool:
        passed = list(pool.map(lambda group: run(0, None, group), options.groups))
        ready = [group for group, bare in zip(options.groups, passed, strict=True) if bare]
        jobs = [(tool, group) for tool in options.tools for group in ready]
        passed += pool.map(lambda number: run(number, *jobs[number]), range(len(jobs)))
    return 0 if all(passed) else f"not all passed; the logs are in {options.logs}"


if __name__ == "__main__":
    sys.exit(main())
