"""Steps whose Python must run, and steps that fail."""

import contextlib
import gc
import itertools
import sys

import pytest

import minidl
from minidl import nn
from minidl.nn import functional as F
from minidl.tracing import explain, trace_count
from minidl.tracing.inspection import programs_of
from minidl.utils.checkpoint import checkpoint
from tests.tracing.test_histories import network, whole_numbers
from tests.tracing.training import agree
from tests.tracing.twins import is_replayed, never_replaying, same_in_every_tier


def compiled_like(run, function):
    return minidl.compile(function, disable=run.step == run.train_step)


def test_a_scheduler_may_step_inside_and_the_step_stays_one_program(backend):
    def scenario(run):
        schedule = minidl.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.5, total_steps=12)
        run.step = compiled_like(run, lambda *batch: (run.train_step(*batch), schedule.step())[0])
        run.train(10)

    step = agree(scenario).step
    assert trace_count(step) == 1 and "lr_scheduler" in explain(step)


RATE_CHANGES = {
    "set before": (lambda group, rate: group.update(lr=rate), lambda group, rate: None),
    "set after": (lambda group, rate: None, lambda group, rate: group.update(lr=rate)),
    "set and put back": (lambda group, rate: group.update(lr=rate), lambda group, rate: group.update(lr=0.1)),
    "decayed": (lambda group, rate: None, lambda group, rate: group.update(lr=group["lr"] * 0.9)),
}


@pytest.mark.parametrize(("before", "after"), RATE_CHANGES.values(), ids=RATE_CHANGES)
def test_a_rate_that_the_step_writes_acts_when_it_would_eagerly(backend, before, after):
    def scenario(run):
        def step(batch, rate):
            before(run.optimizer.param_groups[0], rate)
            run.train_step(*batch)
            after(run.optimizer.param_groups[0], rate)

        fast = compiled_like(run, step)
        for rate in (0.1, 0.1, 0.1, 0.3, 0.1, 0.3, 0.3, 0.1, 0.1):
            fast(run.batch(), rate)

    agree(scenario)


def test_gradients_accumulate_by_a_counter_that_wraps_with_a_replay_for_each_value(backend):
    def scenario(run):
        run.phase = 0

        def step(*batch):
            run.loss(*batch).backward()
            run.phase = (run.phase + 1) % 3
            if not run.phase:
                run.optimizer.step()
                run.optimizer.zero_grad()

        run.step = compiled_like(run, step)
        for _ in range(12):
            run.step(*run.batch())

    step = agree(scenario).step
    assert is_replayed(step) and trace_count(step) == 3


@pytest.mark.parametrize("place", range(3))
def test_reading_the_loss_anywhere_in_a_step_changes_no_number(backend, place):
    def scenario(run):
        def step(*batch):
            run.optimizer.zero_grad()
            loss = run.loss(*batch)
            for at, work in enumerate((lambda: None, loss.backward, run.optimizer.step)):
                work()
                if at == place:
                    found = loss.item()
            return minidl.tensor([found], dtype=minidl.float64)

        run.step = compiled_like(run, step)
        run.train(8)

    assert trace_count(agree(scenario, dropout=0.2).step) <= 2


def test_a_host_scalar_sees_what_the_step_wrote_before_it(backend):
    def script(compile):
        state = {"scale": 1.0}

        @compile
        def function(value):
            kept, state["scale"] = state["scale"], value
            scalar = minidl.tracing.host_scalar(lambda: state["scale"], backend)
            state["scale"] = kept
            return scalar * 1

        return [function(value) for value in (2.0, 2.0, 1.0, 1.0, 2.0)]

    same_in_every_tier(script)


def bad_label(run, images, labels):
    return F.cross_entropy(run.model(images), labels)


def bad_target(run, images, labels):
    return F.binary_cross_entropy(run.model(images).sigmoid(), (labels / 2).double()[:, None].expand(-1, 3))


@pytest.mark.parametrize("loss", [bad_label, bad_target])
@pytest.mark.parametrize("tier", [contextlib.nullcontext, never_replaying])
@pytest.mark.parametrize("good_steps", [0, 3])
def test_a_bad_label_raises_from_its_step_which_changes_nothing(backend, loss, tier, good_steps):
    def scenario(run):
        is_compiled = run.step != run.train_step
        run.loss = lambda *batch: loss(run, *batch)
        with tier():
            run.step = compiled_like(run, lambda *batch: (run.train_step(*batch), None)[1])
        for _ in range(good_steps):
            run.step(*run.batch())
        images, labels = run.batch()
        if is_compiled:
            with pytest.raises(RuntimeError, match="got"):
                run.step(images, labels + 3)
        for _ in range(2):
            run.step(*run.batch())

    agree(scenario, dropout=0.2)


def test_state_that_a_failed_step_would_have_replaced_keeps_its_values(backend):
    weight, state = minidl.zeros(1, 3, requires_grad=True), {"total": minidl.zeros(())}

    @minidl.compile
    def step(labels):
        print(end="")
        weight.grad = None
        loss = F.cross_entropy(weight, labels)
        loss.backward()
        weight.data = weight.data - weight.grad
        state["total"] = state["total"] + loss.detach()

    for _ in range(8):
        step(minidl.tensor([0]))
        before = weight.tolist(), state["total"].item()
        with pytest.raises(IndexError):
            step(minidl.tensor([7]))
        assert (weight.tolist(), state["total"].item()) == before


def python_calls_into(code, work):
    calls, outer = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: calls.append(1) if event == "call" and frame.f_code is code else None)
    try:
        work()
    finally:
        sys.setprofile(outer)
    return len(calls)


class Tower(nn.Module):
    gain = 1

    def __init__(self):
        super().__init__()
        self.lower, self.upper = network(4), network(4)

    def forward(self, x, more=0):
        return self.upper(self.lower(x) % 3) % 3 * self.gain + more


MODEL_CHANGES = {
    "nothing": lambda model, log: None,
    "a class attribute": lambda model, log: setattr(type(model), "gain", 2),
    "a frozen layer": lambda model, log: model.lower.requires_grad_(False),
    "a new layer": lambda model, log: model.upper.__setitem__(1, nn.Identity()),
    "new data": lambda model, log: setattr(model.lower[0].bias, "data", whole_numbers(3)),
    "a hook that keeps": lambda model, log: model.lower.register_forward_hook(lambda *args: log.append(args[2])),
    "a backward hook": lambda model, log: model.upper[0].register_full_backward_hook(lambda *args: log.append(args[2])),
    "a hook that reads": lambda model, log: model.upper.register_forward_hook(
        lambda *args: args[2] + args[2].max().item()
    ),
    "the input as result": lambda model, log: model.lower.register_forward_hook(lambda module, args, output: args[0]),
}


@pytest.mark.parametrize("change", MODEL_CHANGES.values(), ids=MODEL_CHANGES)
def test_a_model_skips_its_python_inside_a_step_that_cannot_and_follows_changes(backend, change):
    skipped = []

    def script(compile):
        model, log, numbers = type("Own", (Tower,), {})(), [], itertools.count()

        @compile
        def step(x):
            model.zero_grad()
            output = model(x, more=1)
            (output * next(numbers)).sum().backward()
            return output.detach()

        for start in range(16):
            if start == 8:
                skipped.append(not python_calls_into(Tower.forward.__code__, lambda: step(whole_numbers(2, 3))))
                change(model, log)
            yield step(whole_numbers(2, 3, start=start)), [parameter.grad for parameter in model.parameters()], log[:]

    same_in_every_tier(script)
    assert skipped == [False, True, True]


@pytest.mark.parametrize("tier", [contextlib.nullcontext, never_replaying])
def test_checkpoints_shrink_the_memory_of_a_compiled_step(kernel_backend, tier):
    def peak(call):
        minidl.manual_seed(0)
        blocks = [
            nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.Tanh())]) for _ in range(6)
        ]

        def step(x):
            for block in blocks:
                block.zero_grad()
                x = call(block, x)
            x.sum().backward()

        with tier():
            step = minidl.compile(step)
        x, memory = minidl.randn(512, 16), kernel_backend.engine.memory
        gc.collect()  # or what earlier tests left might be freed on the way
        memory.peak = before = memory.allocated
        for _ in range(4):
            step(x)
        assert len(programs_of("test", step)) == 1 and is_replayed(step) == (tier is not never_replaying), explain(step)
        return memory.peak - before, blocks[0][0].weight.grad.tolist()

    plain, saving = peak(lambda block, x: block(x)), peak(checkpoint)
    # 24 activations against 6 and one block's 4, and on both sides a few gradients.
    assert saving[0] < 0.7 * plain[0] and saving[1] == plain[1]
