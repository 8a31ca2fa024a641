"""Times a whole training step beside PyTorch's best: bfloat16 autocast, SGD with momentum, the same weights.

The sides are minidl alone, torch.compile with our backend and with Inductor, and `convert` beside eager PyTorch.
PyTorch gets channels-last, cudnn.benchmark and its fused optimizer. Each side of each network has a process and
empty caches of its own. They compile side by side, and are timed one at a time while the others are idle.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # for when it is run as a script

from benchmarks import networks
from benchmarks.processes import Remote, RemoteError
from benchmarks.training_report import TABLES, Figures, report
from benchmarks.training_sides import Backend, Convert, Inductor, Minidl

SIDES = {"minidl": Minidl, "backend": Backend, "inductor": Inductor, "convert": Convert}
CONVERTED = ("mobilenet_v2", "convnext_tiny", "resnext50_32x4d")
CACHES = ("MINIDL_CACHE", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# Each side rounds every activation to bfloat16, whose steps are 2^-8 of a value. A loss is a mean over the batch, so it
# gets one such step for the logits and one for the drift of the weights.
LOSS_TOLERANCE = 2 * 2.0**-8
DROPOUT_DEVIATIONS = 5
ROUNDS, ROUND_SECONDS, LEAST_STEPS = 5, 0.05, 3

Who = tuple[str, str]  # a side and a network


class Benchmark:
    def __init__(self, options: argparse.Namespace, folder: str) -> None:
        self.options, self.folder, self.began = options, folder, time.perf_counter()
        self.remotes: dict[Who, Remote] = {}
        self.results: dict[str, Figures] = {name: {} for name in options.networks}
        self.prepared: dict[Who, set[str]] = defaultdict(set)
        self.expected: dict[Who, tuple[list[float], float]] = {}
        self.failures: list[str] = []
        self.device = "no device"

    def say(self, text: str) -> None:
        print(f"[{time.perf_counter() - self.began:5.1f} s] {text}", flush=True)

    def fail(self, who: Who, what: str, why: str) -> None:
        self.failures.append(f"- {' '.join(who)}, {what}: {why.strip().splitlines()[-1]}")
        self.say(f"{' '.join(who)}: {what} failed: {why}")

    def having(self, label: str | None, *sides: str) -> list[Who]:
        return [who for who in self.remotes if who[0] in sides and (label is None or label in self.prepared[who])]

    def start(self, group: Iterable[Who], *call: Any) -> None:
        for who in group:
            self.remotes[who].start(*call)

    def gather(self, group: Iterable[Who], *call: Any) -> dict[Who, Any]:
        """The answers of those that do not fail."""
        answers = {}
        for who in group:
            try:
                answers[who] = self.remotes[who].result()
            except RemoteError as error:
                self.fail(who, " ".join(map(str, call)), str(error))
        return answers

    def together(self, group: list[Who], *call: Any) -> dict[Who, Any]:
        self.start(group, *call)
        return self.gather(group, *call)

    def prepare(self, *groups: tuple[list[Who], str]) -> dict[Who, float]:
        """Each group makes the step with its label, all side by side. Returns the seconds of their first calls."""
        seconds: dict[Who, float] = {}
        for group, label in groups:
            self.start(group, "prepare", label)
        for group, label in groups:
            for who, first in self.gather(group, "prepare", label).items():
                self.prepared[who].add(label)
                seconds[who] = first
        if seconds:
            self.say(f"prepared {', '.join(f'{len(group)} x {label}' for group, label in groups if group)}")
        return seconds

    def note(self, what: str, figures: dict[Who, float], unit: str) -> None:
        for (side, name), value in figures.items():
            self.results[name][f"{side} {what}"] = value
            self.say(f"{name}: {side} {what} {value:.3f} {unit}")

    def open(self) -> None:
        options = self.options
        for side in [*options.sides, *(["warm"] if "minidl" in options.sides else [])]:
            own = "minidl" if side == "warm" else side  # a new process on the caches that minidl's has filled
            for name in options.networks:
                if name in (CONVERTED if side == "convert" else networks.INPUT_SHAPES):
                    caches = {variable: f"{self.folder}/{own}/{name}/{variable.lower()}" for variable in CACHES}
                    self.remotes[side, name] = Remote(
                        SIDES[own], name, options, f"{self.folder}/turn", environment=caches, patience=options.patience
                    )
        devices = self.together(list(self.remotes), "open")
        self.close([who for who in self.remotes if who not in devices])
        self.device = next(iter(devices.values()), self.device)
        self.say(f"{len(devices)} processes are ready on {self.device}")

    def close(self, group: list[Who]) -> None:
        remotes = [self.remotes.pop(who) for who in group]
        for remote in remotes:
            remote.stop()
        for remote in remotes:
            remote.join()

    def first_steps(self, label: str, *sides: str, what: str = "first") -> None:
        group = self.having(None, *sides)
        for some in [[who] for who in group] if self.options.alone else [group]:
            self.note(what, self.prepare((some, label)), "s")

    def peaks(self, side: str, label: str, what: str = "peak") -> None:
        if self.options.device == "cuda":
            self.note(what, self.together(self.having(label, side), "peak_mib", label), "MiB")
            self.together(self.having(label, side), "release")

    def find_expected_losses(self, *sides: str) -> None:
        """Those of the eager step of the first of these sides that is there."""
        chosen = {who[1]: who for side in reversed(sides) for who in self.having(None, side)}
        for (_, name), expected in self.together(list(chosen.values()), "expected_losses").items():
            self.expected.update({(side, name): expected for side in sides})
        self.together(list(chosen.values()), "release")

    def is_right(self, who: Who, label: str) -> bool:
        for losses in self.together([who], "losses", label).values():
            self.say(f"{who[1]}: {who[0]} {label} has losses {', '.join(f'{loss:.4f}' for loss in losses)}")
            if who not in self.expected:
                self.fail(who, label, "there is no eager step to check it against")
                return False
            expected, deviation = self.expected[who]
            bounds = [LOSS_TOLERANCE * loss + DROPOUT_DEVIATIONS * deviation for loss in expected]
            if all(abs(got - loss) <= bound for got, loss, bound in zip(losses, expected, bounds, strict=True)):
                return True
            self.fail(who, label, f"its losses are {losses}, not {expected} within {bounds}")
        return False

    def race(self, name: str, steps: Iterable[tuple[str, str]]) -> None:
        """Checks and times these sides' steps. They take turns, so that a drifting clock or heat meets them all."""
        entries = [((side, name), label) for side, label in steps if (side, name) in self.having(label, side)]
        rounds: dict[tuple[Who, str], list[float]] = {entry: [] for entry in entries if self.is_right(*entry)}
        for _ in range(1 + ROUNDS):  # the first warms up
            for (who, label), times in list(rounds.items()):
                count = max(LEAST_STEPS, round(ROUND_SECONDS / min(times))) if times else LEAST_STEPS
                if answer := self.together([who], "seconds", label, count):
                    times.append(answer[who] / count)
                else:
                    del rounds[who, label]
        for (who, label), times in rounds.items():
            self.note(label, {who: statistics.median(times[1:]) * 1e3}, "ms")

    def compile_with_empty_caches(self) -> None:
        self.first_steps("compiled", "minidl")
        self.peaks("minidl", "compiled")
        self.first_steps("compiled", "warm")
        self.close(self.having(None, "warm"))
        self.first_steps("default", "backend")
        self.peaks("backend", "default")
        # Nothing compiles during cuDNN's searches. They spend most of their time on the host, building plans.
        self.first_steps("eager", "inductor", "convert", what="search")
        self.peaks("inductor", "eager", "eager peak")
        self.find_expected_losses("convert")
        self.find_expected_losses("inductor", "minidl", "backend")
        self.first_steps("default", "inductor")
        self.peaks("inductor", "default")

    def time_compiled_steps(self) -> None:
        compiled = self.having("default", "backend", "inductor")
        self.prepare((compiled if self.options.device == "cuda" else [], "graph"))
        for name in self.options.networks:
            ours = [who for who in self.having("compiled", "minidl") if who[1] == name]
            steps = [(side, label) for label in ("graph", "default") for side in ("backend", "inductor")]
            self.race(name, [("minidl", "compiled"), *steps])
            if ours and not self.together(ours, "require_replay"):
                self.results[name].pop("minidl compiled", None)
            for table in self.together(ours if self.options.table else [], "kernel_table").values():
                print(f"\n{name}\n{table}\n", flush=True)
            if self.options.autotune and self.prepare((ours, "tuned")):
                self.race(name, [("minidl", "tuned")])
        self.together(self.having(None, "minidl") + compiled, "release", "graph", "compiled", "tuned")

    def time_other_steps(self) -> None:
        """All that still needs compiling is compiled at once, on no clock."""
        ours, extras = self.having(None, "minidl"), ["recorded", "reading", "eager reading"] * self.options.recorded
        compiled = self.having("default", "backend", "inductor") if self.options.device == "cuda" else []
        self.prepare((compiled, "reduce-overhead"), (self.having(None, "convert"), "converted"), (ours, "eager"))
        for label in extras:
            self.prepare((ours, label))
        for steps in (
            [("backend", "reduce-overhead"), ("inductor", "reduce-overhead")],
            [("convert", "converted"), ("convert", "eager")],
            [*(("minidl", label) for label in ("eager", *extras)), ("inductor", "eager")],
        ):
            for name in self.options.networks:
                self.race(name, steps)
                self.together([who for who in self.having(None, "convert", "minidl") if who[1] == name], "release")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    known = list(dict.fromkeys([*networks.INPUT_SHAPES, *CONVERTED]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES), help="all by default")
    parser.add_argument("--only-minidl", action="store_const", const=["minidl"], dest="sides", help="--sides minidl")
    parser.add_argument("--alone", action="store_true", help="first steps and cuDNN's searches, one network at a time")
    parser.add_argument("--autotune", action="store_true", help="also time minidl with autotuned convolutions")
    parser.add_argument("--recorded", action="store_true", help="also time minidl steps whose Python must run")
    parser.add_argument("--table", action="store_true", help="print the time of each of minidl's kernels")
    parser.add_argument("--contiguous", action="store_true", help="give convert and its peer NCHW tensors")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU only tries the script")
    parser.add_argument("--batch", type=int, help="in place of each network's own")
    parser.add_argument("--patience", type=float, default=600, help="seconds before a silent process is given up")
    options = parser.parse_args(arguments)
    if unknown := set(options.networks) - set(known):
        parser.error(f"there is no network named {unknown.pop()!r}; there are {', '.join(known)}")
    if options.batch is not None and options.batch < 2:
        parser.error(f"--batch must be 2 or more, got {options.batch}")
    options.networks, options.sides = list(dict.fromkeys(options.networks or known)), list(dict.fromkeys(options.sides))
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        benchmark = Benchmark(options, folder)
        try:
            benchmark.open()
            benchmark.compile_with_empty_caches()
            benchmark.time_compiled_steps()
            benchmark.time_other_steps()
        finally:  # an interrupted run keeps its rows
            cold = "one network at a time" if options.alone else "a side's networks all at once"
            tables = {title.format(cold=cold): columns for title, columns in TABLES.items()}
            print(f"\n## On {benchmark.device}\n\n{report(benchmark.results, tables)}", flush=True)
            if benchmark.failures:
                print("\nFailures:", *benchmark.failures, sep="\n", flush=True)
            benchmark.close(list(benchmark.remotes))
    return bool(benchmark.failures)


if __name__ == "__main__":
    sys.exit(main())
