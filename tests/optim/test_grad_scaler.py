import numpy as np
import pytest
import torch

import minidl
from tests.nn.oracle import assert_close, leaves, normal

pytestmark = pytest.mark.usefixtures("backend")

FACTORS = [np.inf, 1, 1, 1, np.nan, 1, 1, 1]


def plain_descent(library):
    class Descent(library.optim.Optimizer):
        @library.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= 0.1 * parameter.grad

    return lambda parameters: Descent(parameters, {})


def run(library, make_optimizer, wrap=lambda step: step):
    parameters = leaves(library, [normal(*shape).astype(np.float32) for shape in ((3, 4), (5,))])
    optimizer = make_optimizer(parameters)
    scaler = library.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)

    @wrap
    def step(factor):
        optimizer.zero_grad()
        scaler.scale(parameters[0].sin().sum() + parameters[1].square().sum() * factor).backward()
        scaler.unscale_(optimizer)
        library.nn.utils.clip_grad_norm_(parameters, 2.0)
        scaler.step(optimizer)
        scaler.update()

    states = []
    for factor in FACTORS:
        step(library.tensor(float(factor)))
        states.append(scaler.state_dict())
    return parameters, states


@pytest.mark.parametrize("kind", ["eager", "compiled", "the user's optimizer"])
def test_overflowed_steps_are_skipped_and_the_scale_moves_as_in_pytorch(kind):
    def maker(library):
        return plain_descent(library) if "user" in kind else lambda parameters: library.optim.Adam(parameters, 0.1)

    ours, states = run(minidl, maker(minidl), *[minidl.compile] * (kind == "compiled"))
    theirs, expected = run(torch, maker(torch))
    assert states == expected
    for got, wanted in zip(ours, theirs, strict=True):
        assert_close(got, wanted, 4 * len(FACTORS) * 2.0**-24)


def test_state_round_trips_and_a_disabled_scaler_does_nothing():
    state = {"scale": 8.0, "growth_factor": 3.0, "backoff_factor": 0.25, "growth_interval": 5, "_growth_tracker": 2}
    scaler, loss = minidl.amp.GradScaler(), minidl.ones(())
    scaler.load_state_dict(state)
    assert scaler.state_dict() == state and scaler.scale([loss])[0].item() == 8
    assert minidl.amp.GradScaler(enabled=False).scale(loss) is loss


def test_calls_out_of_order_are_refused():
    (parameter,) = leaves(minidl, [normal(2)])
    optimizer, scaler = minidl.optim.SGD([parameter]), minidl.amp.GradScaler()
    with pytest.raises(RuntimeError, match="needs a step"):
        scaler.update()
    scaler.scale(parameter.sum()).backward()
    scaler.step(optimizer)
    for again in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="already been called"):
            again(optimizer)
