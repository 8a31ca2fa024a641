"""benchmarks/tune.py from end to end, on a simulated card."""

import contextlib
import copy
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks import tune
from benchmarks.tuning_problems import planned, problems
from minidl_cupy.device.interface import DeviceProperties
from minidl_cupy.tuning.profile import H200, ProfiledCard, read_profile

GPU = DeviceProperties("simulated", 90, 132, 227 << 10)
WIDE_LAYERS = [
    f"conv weight_grad bfloat16 high {batch}x{channels}x14x14 {outputs}x{channels}x3x3 1 1 1 1"
    for batch in (8, 32, 128)
    for channels in (128, 256, 512)
    for outputs in (128, 384)
]


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the command on a card whose clusters are slower than the profile has it, and where one problem traps."""
    weights = copy.deepcopy(read_profile(H200).weights)
    weights["hopper_wgrad"]["cluster_square"] *= 6
    true_card = ProfiledCard(**vars(GPU), profile=replace(read_profile(H200), weights=weights))
    texts = {tuple(planned(text, true_card).sizes.values()): text for text in WIDE_LAYERS}

    def measure_plans(plans, sizes, dtype, device):
        if (text := texts[tuple(sizes.values())]) == WIDE_LAYERS[3]:
            raise RuntimeError("cudaErrorLaunchFailure")
        times = {plan.algorithm: plan.estimate_us for plan in planned(text, true_card).plans}
        return [times[plan.algorithm] for plan in plans]

    device = SimpleNamespace(properties=GPU, compiler=lambda: contextlib.nullcontext(id))
    monkeypatch.setattr(tune, "card", lambda: device)
    monkeypatch.setattr(tune, "problems", lambda count: WIDE_LAYERS)
    monkeypatch.setattr(tune, "ProcessPoolExecutor", lambda count, context: ThreadPoolExecutor(count))
    monkeypatch.setitem(sys.modules, "minidl_cupy.tuning.measure", SimpleNamespace(measure_plans=measure_plans))
    return lambda *words: tune.main([*words, f"--timings={tmp_path}/timings.jsonl", f"--profile={tmp_path}/card.json"])


def test_one_command_measures_and_refits_and_the_timings_alone_give_the_same_profile(
    run, tmp_path, capsys, monkeypatch
):
    run()
    assert "cudaErrorLaunchFailure" in capsys.readouterr().err
    assert list(tune.read_timings(tmp_path / "timings.jsonl")[1]) == WIDE_LAYERS[:3] + WIDE_LAYERS[4:]
    written, old = (tmp_path / "card.json").read_text(), read_profile(H200).weights
    new = json.loads(written)["weights"]
    assert [model for model in old if new[model] != old[model]] == ["hopper_wgrad"]
    assert new["hopper_wgrad"]["cluster_square"] > 4 * old["hopper_wgrad"]["cluster_square"]

    monkeypatch.delattr(tune, "card")
    (tmp_path / "card.json").unlink()
    run("fit")
    assert (tmp_path / "card.json").read_text() == written


def test_a_run_that_times_nothing_keeps_the_last_timings(run, tmp_path):
    (tmp_path / "timings.jsonl").write_text("precious")
    with pytest.raises(SystemExit, match="no problem was timed"):
        run("--compile-seconds=0")
    assert (tmp_path / "timings.jsonl").read_text() == "precious"


def test_the_problems_reach_every_family():
    families = {plan.family for text in problems(160) for plan in planned(text, GPU).plans[:3]}
    assert families >= {"wgmma", "mma", "narrow", "rolling", "stem", "depthwise", "padded", "thin", "window"}


def test_every_buffer_that_a_plan_names_is_given_a_size():
    texts = problems(24)
    assert {text.split()[0] for text in texts} == {"conv", "matmul"}
    for plans, sizes, _ in (planned(text, GPU) for text in texts):
        holes = [hole for plan in plans[:3] for launch in plan.launches for _, hole in launch.packed.holes]
        assert {getattr(hole, "pointer", hole).buffer for hole in holes} - {"workspace"} == {at.buffer for at in sizes}


@pytest.mark.parametrize("path", sorted(tune.TIMINGS.parent.glob("*.jsonl")), ids=lambda path: path.stem)
def test_the_stored_timings_are_of_plans_that_are_still_offered(path):
    """If this fails, the planners have changed so much that the card must be measured again."""
    gpu, rows = tune.read_timings(path)
    sample = dict(list(rows.items())[:: len(rows) // 40 + 1])
    assert sum(map(len, tune.with_costs(gpu, sample).values())) >= 0.8 * sum(map(len, sample.values()))
