import gzip
import json
import time

import pytest

import minidl
from minidl import nn, profiler
from minidl.profiler import DeviceType, ProfilerActivity, profile, record_function
from minidl.tracing.tiers import Tiers

CPU = [ProfilerActivity.CPU]


def by_key(recorded, **options):
    return {row.key: row for row in recorded.key_averages(**options)}


def test_labels_nest_and_operations_are_counted():
    layer, x = nn.Linear(3, 2), minidl.ones(4, 3)

    @record_function("inner")
    def inner():
        time.sleep(0.002)
        layer(x).sum().backward()

    with profile(activities=CPU, record_shapes=True) as recorded, record_function("outer"):
        inner()
        inner()
    inner()
    rows = by_key(recorded)
    assert [rows[key].count for key in ("outer", "inner", "linear", "backward", "linear (backward)")] == [1, 2, 2, 2, 2]
    assert rows["inner"].cpu_time_total > rows["inner"].self_cpu_time_total >= 4000
    assert rows["outer"].self_cpu_time_total == pytest.approx(
        rows["outer"].cpu_time_total - rows["inner"].cpu_time_total
    )
    assert recorded.events().self_cpu_time_total == pytest.approx(rows["outer"].cpu_time_total)
    assert by_key(recorded, group_by_input_shape=True)["linear"].input_shapes == [[4, 3], [2, 3], [2]]
    lines = recorded.key_averages().table(sort_by="cpu_time_total", row_limit=2).splitlines()
    assert [line.split()[0] for line in lines[3:-2]] == ["outer", "inner"]


def test_a_label_stays_text_in_the_trace_and_the_table(tmp_path):
    label = '"}],\\ </script>\n\x1b[2J{0} %s \udc80 é\\'
    with profile(activities=CPU) as recorded, record_function(label):
        pass
    recorded.export_chrome_trace(tmp_path / "trace.json.gz")
    text = gzip.decompress((tmp_path / "trace.json.gz").read_bytes())
    assert rb'\\"' not in text  # which Perfetto misreads
    events = json.loads(text)["traceEvents"]
    assert [event["name"] for event in events if event["ph"] == "X"] == [label.replace("\udc80", "?")]
    lines = recorded.key_averages().table().splitlines()
    assert len(lines) == 6 and all(map(str.isprintable, lines))


@pytest.mark.parametrize(
    "options",
    [
        {"wait": 1, "warmup": 2, "active": 2, "repeat": 2, "skip_first": 1},
        {"wait": 0, "warmup": 1, "active": 3},
        {"wait": 2, "warmup": 1, "active": 1, "skip_first": 3, "skip_first_wait": 1, "repeat": 2},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_schedule_records_the_steps_that_pytorchs_does(options):
    def cycles(module):
        seen = []

        def ready(recorded):
            seen.append((recorded.step_num, sorted(event.name for event in recorded.events() if "work" in event.name)))

        activities, schedule = [module.ProfilerActivity.CPU], module.schedule(**options)
        with module.profile(activities=activities, schedule=schedule, on_trace_ready=ready) as recorded:
            for step in range(14):
                with module.record_function(f"work {step}"):
                    pass
                recorded.step()
        return seen

    assert cycles(profiler) == cycles(pytest.importorskip("torch").profiler) != []


def test_the_handler_writes_a_file_for_each_cycle_and_events_can_accumulate(tmp_path):
    schedule, handler = (
        profiler.schedule(wait=1, warmup=0, active=1),
        profiler.tensorboard_trace_handler(tmp_path / "a"),
    )
    with profile(activities=CPU, schedule=schedule, on_trace_ready=handler, acc_events=True) as recorded:
        for _ in range(4):
            recorded.step()
    assert len(list(tmp_path.glob("a/*.pt.trace.json"))) == by_key(recorded)["ProfilerStep*"].count == 2


def test_nothing_stays_wrapped_after_an_error():
    run = Tiers.run
    with pytest.raises(RuntimeError, match="another profiler"), profile(activities=CPU), profile(activities=CPU):
        pass
    assert Tiers.run is run and "run" not in vars(minidl.current_backend())
    with profile(activities=CPU) as recorded:
        minidl.ones(2).exp()
    assert "exp" in by_key(recorded)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="active must be an integer of 1 or more, got 0"):
        profiler.schedule(wait=1, warmup=1, active=0)
    with pytest.raises(ValueError, match=r"activities must hold .* got \['cpu'\]"):
        profile(activities=["cpu"])
    with pytest.raises(TypeError, match="name must be a string, got 3"):
        record_function(3)
    with pytest.warns(UserWarning, match="nothing is recorded for with_stack"):
        recorded = profile(with_stack=True)
    with pytest.raises(RuntimeError, match="no cycle has ended"):
        recorded.events()
    with recorded:
        pass
    with pytest.raises(ValueError, match=r"sort_by must be one of .* got 'speed'"):
        recorded.key_averages().table(sort_by="speed")


def test_a_labelled_step_is_replayed_and_its_kernels_are_timed(kernel_backend, tmp_path):
    total, x, index = minidl.zeros(8), minidl.ones(8), minidl.arange(8)

    @record_function("doubling")
    def double(x):
        return x * 2

    @minidl.compile(fullgraph=True)
    def step(x, index):
        with record_function("inside"):
            total.add_(double(x).gather(0, index) + x.sum())

    step(x, index)
    with profile(schedule=profiler.schedule(wait=0, warmup=3, active=5)) as recorded:
        for _ in range(8):
            with record_function("eager"):
                x.to("cpu", non_blocking=True).to(kernel_backend, non_blocking=True).exp()
            step(x, index)
            recorded.step()
    step(x, index)
    assert "was replayed" in minidl.tracing.explain(step) and total.tolist() == [100] * 8
    rows = by_key(recorded)
    on_card = [event for event in recorded.events() if event.device_type is DeviceType.CUDA]
    of_step = [event for event in on_card if event.cpu_parent.name == "step (compiled)"]
    kernels = [kernel.name for kernel in minidl.tracing.profile(step, x, index)]
    assert [event.name for event in of_step] == kernels * 5 and all(event.device_time > 0 for event in on_card)
    assert rows["step (compiled)"].device_time_total == pytest.approx(sum(event.device_time for event in of_step))
    assert rows["eager"].device_time_total > rows["exp"].device_time_total > 0
    assert rows["Memcpy HtoD (Pinned -> Device)"].count == rows["Memcpy DtoH (Device -> Pinned)"].count == 5
    assert "Self CUDA time total" in recorded.key_averages().table(sort_by="cuda_time_total")
    recorded.export_chrome_trace(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("cat") in ("kernel", "gpu_memcpy") for event in trace) == len(on_card)
    assert kernel_backend.engine.timeline is None
