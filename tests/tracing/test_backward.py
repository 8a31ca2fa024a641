import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl

STEPS = [
    lambda a, b: a * b,
    lambda a, b: a - b.detach(),
    lambda a, b: a.tanh(),
    lambda a, b: a.relu(),
    lambda a, b: a.t(),
    lambda a, b: a @ b / 3,
    lambda a, b: a * b.mean(0),
    lambda a, b: a / (b.var(1, keepdim=True) + 1),
    lambda a, b: a.softmax(1),
    lambda a, b: minidl.where(a > b + 0.1, a, b * 2),
    lambda a, b: minidl.cat([a[:1], b[1:]]),
    lambda a, b: (a * 1).mul_(b).sin_(),
    lambda a, b: a * minidl.rand_like(a),
]


def derivatives(function, used):
    """The results, and the first and second derivatives of those that are used."""
    minidl.manual_seed(0)
    inputs = [minidl.randn(3, 3, dtype=minidl.float64, requires_grad=True) for _ in range(2)]
    outputs = function(*inputs)
    loss = sum(outputs[at].square().sum() for at in used)
    options = {"retain_graph": True, "materialize_grads": True}
    fused = minidl.autograd.grad(loss, inputs, **options)
    first = minidl.autograd.grad(loss, inputs, create_graph=True, **options)
    second = minidl.autograd.grad(loss + sum(item.square().sum() for item in first), inputs, **options)
    return [tensor.tolist() for tensor in (*outputs, *fused, *first, *second)]


@settings(max_examples=40)
@given(
    steps=st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=7),
    used=st.sets(st.integers(0, 2), min_size=1),
)
def test_drawn_functions_have_the_same_derivatives_traced_and_untraced(steps, used):
    def function(*tensors):
        for step, first, second in steps:
            tensors = (*tensors, step(tensors[-first % len(tensors)], tensors[-second % len(tensors)]))
        return tensors[-3:]

    expected = derivatives(function, used)
    np.testing.assert_allclose(derivatives(minidl.compile(function), used), expected, rtol=1e-9, atol=1e-9)
