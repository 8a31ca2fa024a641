"""Measures a card, and refits the weights of the cost models to its timings.

    python -m benchmarks.tune                 all three steps
    python -m benchmarks.tune compile         may run beside other work
    python -m benchmarks.tune measure         needs the card to itself
    python -m benchmarks.tune fit             needs no card

A file of timings has a line of JSON for the card and the profile that it was planned with, and one for each problem.
"""

import argparse
import dataclasses
import json
import multiprocessing
import sys
import time
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.tuning_problems import conv_problem, layer_of, listed, planned, problems
from minidl_cupy.benchmark.command import card
from minidl_cupy.benchmark.table import table_layers
from minidl_cupy.device.batch import Batch
from minidl_cupy.device.cubins import CompileError
from minidl_cupy.device.interface import Device, DeviceProperties
from minidl_cupy.device.rates import Rates
from minidl_cupy.tuning.cost import Cost
from minidl_cupy.tuning.plan import Plan
from minidl_cupy.tuning.problem import PASSES
from minidl_cupy.tuning.profile import H200, Profile, ProfiledCard, parse_profile, profile_of, read_profile

TIMINGS = Path(__file__).with_name("timings") / "h200.jsonl"
STEPS = ("compile", "measure", "fit")
FOLDS = 4
# A problem's plans: how many it needs, how many are compiled for it, and how many are timed if they are at hand.
NEEDED, COMPILED, TIMED = 2, 6, 20
CLOSE, FAR = 1.6, 3.0  # times the best estimate: worth compiling, and worth timing

Rows = dict[str, dict[str, float]]  # microseconds by problem, then by algorithm


def write_timings(path: Path, gpu: ProfiledCard, rows: Rows) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(line_of, [dataclasses.asdict(gpu), *rows.items()])))


def line_of(value: object) -> str:
    return json.dumps(value, separators=(",", ":")) + "\n"


def read_timings(path: Path) -> tuple[ProfiledCard, Rows]:
    """Features that are newer than the timings have the weights of the package's profile."""
    card, *rows = map(json.loads, path.read_text().splitlines())
    then, now = card["profile"]["weights"], read_profile(H200).weights
    weights = {model: {name: then.get(model, {}).get(name, now[model][name]) for name in now[model]} for model in now}
    profile, rates = parse_profile(card["profile"] | {"weights": weights}), Rates(**card.get("rates", {}))
    return ProfiledCard(**card | {"profile": profile, "rates": rates}), dict(rows)


def is_h200(gpu: DeviceProperties) -> bool:
    return "H200" in gpu.name and gpu.has.wgmma  # and so it acts as no other card


def leading(plans: tuple[Plan, ...], count: int, slowest: float) -> list[Plan]:
    """The best by estimate, and the best of each family, since estimates are least sure across families."""
    best = plans[0].estimate_us
    leaders = {plan.family: plan for plan in reversed(plans)}.values()
    close = [plan for at, plan in enumerate(plans[:count]) if at < NEEDED or plan.estimate_us <= slowest * best]
    return close + [plan for plan in leaders if plan not in close and plan.estimate_us <= 2 * slowest * best]


def compile_candidates(device: Device, gpu: ProfiledCard, texts: list[str], in_full: list[str], seconds: float) -> Rows:
    """Compiles for one problem after another until the time is up. Returns the plans to time, with their estimates."""
    deadline, built, plans_of = time.time() + seconds, set(), {}
    with device.compiler() as compile_kernel:

        def build(kernel):
            try:
                if time.time() < deadline:
                    compile_kernel(kernel)
                    built.add(kernel)
            except CompileError as error:
                print(error, file=sys.stderr)

        with closing(Batch(build)) as batch:
            for text in dict.fromkeys([*in_full, *texts]):
                if time.time() < deadline:
                    plans = plans_of[text] = planned(text, gpu).plans
                    wanted = plans if text in in_full else leading(plans, COMPILED, CLOSE)
                    batch.add(launch.kernel for plan in wanted for launch in plan.launches)
            list(batch.results())
    rows = {}
    for text, plans in plans_of.items():
        ready = tuple(plan for plan in plans if all(launch.kernel in built for launch in plan.launches))
        if len(ready) >= NEEDED and ready[:NEEDED] == plans[:NEEDED]:
            timed = ready if text in in_full else leading(ready, TIMED, FAR)
            rows[text] = {plan.algorithm: round(plan.estimate_us, 2) for plan in timed}
    print(f"compiled {len(built)} kernels, for {sum(map(len, rows.values()))} plans of {len(rows)} problems")
    return rows


def measure_from(first: int, estimates: Path, timings: Path, deadline: float) -> int | None:
    """Adds to the timings. After a fault, which may have ruined this process's context, returns where to go on."""
    from minidl_cupy.tuning.measure import measure_plans

    device, (gpu, rows) = card(), read_timings(estimates)
    for at, (text, names) in list(enumerate(rows.items()))[first:]:
        if time.time() > deadline:
            break
        plans, sizes, dtype = planned(text, gpu)
        plans = [plan for plan in plans if plan.algorithm in names]
        try:
            times = measure_plans(plans, sizes, dtype, device)
        except Exception as error:
            print(f"{text}: {error!r}, in one of {', '.join(names)}", file=sys.stderr)
            return at + 1
        with timings.open("a") as file:
            file.write(line_of([text, {plan.algorithm: round(us, 2) for plan, us in zip(plans, times, strict=True)}]))
    return None


def measure(estimates: Path, timings: Path, seconds: float) -> None:
    deadline, first, draft = time.time() + seconds, 0, timings.with_suffix(".partial")
    write_timings(draft, read_timings(estimates)[0], {})
    while first is not None and time.time() < deadline:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            first = process.submit(measure_from, first, estimates, draft, deadline).result()
    if not (rows := read_timings(draft)[1]):
        sys.exit(f"no problem was timed in {seconds} s, so {timings} is left as it was")
    draft.replace(timings)
    print(f"timed {sum(map(len, rows.values()))} plans of {len(rows)} problems")


def with_costs(gpu: ProfiledCard, rows: Rows) -> dict[str, list[tuple[Cost, float]]]:
    """The timings of the plans that are still offered."""
    found = {
        text: [(plan.cost, times[plan.algorithm]) for plan in planned(text, gpu).plans if plan.algorithm in times]
        for text, times in rows.items()
    }
    return {text: timed for text, timed in found.items() if len(timed) >= NEEDED}


def fit(gpu: ProfiledCard, rows: Rows, keep: list[str]) -> Profile:
    """Returns the new profile, and prints how well it chooses."""
    from minidl_cupy.tuning.fit import Timings  # SciPy's import would come out of the time to measure in

    found = with_costs(gpu, rows)
    timings = Timings(list(found.values()))
    weights, new = timings.refit(np.array([zlib.crc32(layer_of(text).encode()) % FOLDS for text in found]), keep)
    sections = {
        model: {
            name: float(f"{weights[model, name]:.4g}") if (model, name) in weights else old for name, old in own.items()
        }
        for model, own in gpu.profile.weights.items()
    }
    refitted = dataclasses.replace(gpu, profile=dataclasses.replace(gpu.profile, weights=sections))
    untimed = np.array([planned(text, refitted).plans[0].algorithm not in rows[text] for text in found])
    families = np.array([min(rows[text], key=rows[text].get).partition(":")[0] for text in found])
    kinds = np.char.add([text.split()[0] + " " for text in found], families)
    groups = {kind: kinds == kind for kind, _ in Counter(kinds.tolist()).most_common()}
    groups |= {"listed": np.isin(list(found), listed()), "all": np.ones(len(found), bool)}
    old = timings.regrets(timings.weights)
    print(f"{gpu.name}: {len(timings.measured)} of {sum(map(len, rows.values()))} timings are of plans still offered.")
    print("Regret is the chosen plan's time over the fastest timed one's: the geometric mean, and the worst.\n")
    print(
        "| Fastest family | Problems | Old weights | Refitted, held out | New choices with no timing |\n"
        + "|---" * 5
        + "|"
    )
    for label, members in groups.items():
        if members.any():
            cells = (f"{np.exp(each[members].mean()):.3f} ({np.exp(each[members].max()):.2f})" for each in (old, new))
            print(f"| {label} | {members.sum()} | {' | '.join(cells)} | {untimed[members].sum()} |")
    changed = {model for model, _ in weights}
    print(f"\nRefitted: {', '.join(sorted(changed)) or 'none'}. Kept: {', '.join(sorted(set(sections) - changed))}.")
    return refitted.profile


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", nargs="?", choices=STEPS)
    parser.add_argument("--timings", type=Path, default=TIMINGS)
    parser.add_argument("--compile-seconds", type=float, default=300)
    parser.add_argument("--measure-seconds", type=float, default=120)
    parser.add_argument("--problems", type=int, default=800, help="the most to plan")
    parser.add_argument("--in-full", nargs="+", default=[], help="layers of the table, to time every plan of")
    parser.add_argument("--bandwidth", type=float, help="TB/s that kernels reach, if not 83% of the driver's figure")
    parser.add_argument("--keep", nargs="+", default=[], choices=read_profile(H200).weights, help="models not to refit")
    parser.add_argument("--profile", type=Path, help="the file to write; for an H200, the package's by default")
    options = parser.parse_args(arguments)
    steps, estimates = [options.step] if options.step else STEPS, options.timings.with_suffix(".estimates")
    layers = {layer.name: layer.geometry for layer in table_layers()}
    if unknown := set(options.in_full) - set(layers):
        parser.error(f"--in-full takes the names in conv-shapes.csv, got {unknown.pop()!r}")
    if steps[0] != "compile" and not (needed := estimates if options.step == "measure" else options.timings).exists():
        parser.error(f"{needed} is missing; run the step {STEPS[STEPS.index(options.step) - 1]!r} first")

    if "compile" in steps:
        device = card()
        if options.timings == TIMINGS and not is_h200(device.properties):
            parser.error(f"{TIMINGS} is for an H200; give --timings for {device.properties.name}")
        profile = profile_of(device.properties)
        if options.bandwidth:
            rate = options.bandwidth * 1e6 / device.properties.sm_count
            profile = dataclasses.replace(profile, bytes_per_us_per_sm=rate)
        gpu = ProfiledCard(**vars(device.properties), profile=profile)
        in_full = [conv_problem(layers[name], conv_pass) for name in options.in_full for conv_pass in PASSES]
        rows = compile_candidates(device, gpu, problems(options.problems), in_full, options.compile_seconds)
        write_timings(estimates, gpu, rows)
    if "measure" in steps:
        measure(estimates, options.timings, options.measure_seconds)
    if "fit" in steps:
        gpu, rows = read_timings(options.timings)
        profile = fit(gpu, rows, options.keep)
        if path := options.profile or (H200 if is_h200(gpu) else None):
            facts = read_profile(path) if path.exists() else profile
            path.write_text(json.dumps(dataclasses.asdict(facts) | {"weights": profile.weights}, indent=2) + "\n")
            print(f"Wrote {path}")


if __name__ == "__main__":
    main()
