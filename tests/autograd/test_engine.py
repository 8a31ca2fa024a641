import gc
import threading
import weakref

import pytest

import minidl
from minidl.autograd import Function, GradcheckError, grad, gradcheck, once_differentiable
from minidl.numpy_backend import NumpyBackend


def leaf(*values, dtype=None):
    return minidl.tensor(values, dtype=dtype, requires_grad=True)


def test_gradients_accumulate_in_place(backend):
    x = leaf(1.0, 2.0)
    (x * x + x).sum().backward()
    first = x.grad
    (x * 10).backward(minidl.tensor([1.0, 0.0]))
    assert x.grad is first and first.tolist() == [13, 5]


def test_a_second_pass_needs_retain_graph_and_a_refused_one_changes_nothing(backend):
    x, z = leaf(3.0), leaf(1.0)
    y = x * x + z
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()
    assert (x.grad.item(), z.grad.item()) == (12, 2)


def test_grad_reaches_any_order_and_leaves_grad_alone(backend):
    x = leaf(2.0)
    y, derivatives = x**4, []
    for _ in range(4):
        (y,) = grad(y, x, create_graph=True)
        derivatives.append(y.item())
    assert derivatives == [32, 48, 48, 24] and x.grad is None


def test_grad_of_an_intermediate_and_of_an_unused_input(backend):
    x, unused = leaf(2.0), leaf(1.0)
    middle = x * 3
    assert [item.item() for item in grad(middle * middle, [middle, x], retain_graph=True)] == [12, 36]
    assert grad(middle, unused, allow_unused=True) == (None,)
    with pytest.raises(RuntimeError, match="allow_unused"):
        grad(middle, unused)
    (middle * unused).backward(inputs=[unused])
    assert (x.grad, unused.grad.item()) == (None, 6)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: leaf(1.0, 2.0).backward(), "scalar outputs"),
        (lambda: leaf(1.0, 2.0).backward(minidl.ones(3)), r"got \(3,\)"),
        (lambda: minidl.ones(1).backward(), "does not require grad"),
        (lambda: minidl.arange(2).requires_grad_(), "floating point"),
        (lambda: (leaf(1.0) * 2).requires_grad_(False), "leaf tensors only"),
        (lambda: setattr(leaf(1.0), "grad", minidl.ones(2)), "must be like it"),
    ],
)
def test_misuse_is_named(action, message):
    with pytest.raises(RuntimeError, match=message):
        action()


def test_hooks_see_and_replace_gradients_until_removed(backend):
    x, seen = leaf(1.0), []
    y = x * 2
    y.retain_grad()
    handle = y.register_hook(lambda gradient: gradient * 10)
    x.register_hook(lambda gradient: seen.append(gradient.item()))
    (y + y).backward(retain_graph=True)
    handle.remove()
    (y + y).backward()
    assert (seen, y.grad.item(), x.grad.item()) == ([40, 4], 22, 44)


def test_a_leaf_is_finished_before_earlier_layers_run(backend):
    first, last, events = leaf(1.0), leaf(1.0), []
    hidden = first * 2
    hidden.register_hook(lambda _: events.append("hidden"))
    last.register_post_accumulate_grad_hook(lambda tensor: events.append(tensor.grad.item()))
    (hidden * last).backward()
    assert events == [2, "hidden"]


def test_only_needed_tensors_are_saved_and_backward_frees_them_without_the_collector():
    gc.disable()
    try:
        x = leaf(1.0)
        unneeded = x * 2
        needed = unneeded * 3
        result = needed.sin()
        memory = weakref.ref(unneeded._storage), weakref.ref(needed._storage)
        del unneeded, needed
        assert [reference() is None for reference in memory] == [True, False]
        result.backward()
        assert memory[1]() is None
    finally:
        gc.enable()


def test_a_graph_100000_operations_deep_runs_and_is_freed():
    y = x = leaf(1.0)
    for _ in range(100_000):
        y = -y
    y.backward()
    del y
    assert x.grad.item() == 1


def test_modes_nest_decorate_and_survive_errors():
    @minidl.no_grad
    def generate():
        yield minidl.is_grad_enabled()
        with minidl.enable_grad():
            inner = minidl.is_grad_enabled()
        yield inner

    assert [(inside, minidl.is_grad_enabled()) for inside in generate()] == [(False, True), (True, True)]
    with pytest.raises(KeyError), minidl.set_grad_enabled(False):
        assert not (leaf(1.0) * 2).requires_grad
        raise KeyError
    assert minidl.inference_mode()(lambda: (minidl.is_inference_mode_enabled(), minidl.is_grad_enabled()))() == (1, 0)
    assert minidl.is_grad_enabled()


def test_threads_have_their_own_modes_backends_and_traces():
    meeting, results = threading.Barrier(2, timeout=30), {}

    def work(recording):
        def function(x):
            meeting.wait()  # both are tracing now
            return x * x

        with minidl.use_backend(NumpyBackend()) as own, minidl.set_grad_enabled(recording):
            y = minidl.compile(function)(leaf(2.0 + recording))
            results[recording] = y.item(), y.requires_grad, y._backend is own

    threads = [threading.Thread(target=work, args=(recording,)) for recording in (False, True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {False: (4, False, True), True: (9, True, True)}


class Cube(Function):
    @staticmethod
    def forward(ctx, x, scale):
        square = x * x
        ctx.save_for_backward(x, square)
        ctx.scale = scale
        return square * x * scale, square

    @staticmethod
    def backward(ctx, of_cube, of_square):
        x, square = ctx.saved_tensors
        return of_cube * 3 * square * ctx.scale + of_square * 2 * x, None


@pytest.mark.parametrize("wrap", [lambda function: function, minidl.tracing.composite], ids=["eager", "composite"])
def test_function_is_differentiable_twice_through_saved_inputs_and_outputs(wrap):
    function, x = wrap(lambda x: Cube.apply(x.sin(), 2.0)), leaf(0.5, 1.5, dtype=minidl.float64)
    assert gradcheck(function, x) and minidl.autograd.gradgradcheck(function, x)


def test_function_may_write_its_input(backend):
    class Double(Function):
        forward = staticmethod(lambda ctx, x: (ctx.mark_dirty(x), x.mul_(2))[1])
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    x = leaf(1.0, 1.0)
    y = x * 1
    Double.apply(y[1:])
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([1, 2], [1, 2])


def function_with(backward):
    return type("Custom", (Function,), {"forward": lambda ctx, x: x * 2, "backward": backward}).apply


def test_a_wrong_backward_is_caught():
    x = leaf(1.0, 2.0, dtype=minidl.float64)
    with pytest.raises(GradcheckError):
        gradcheck(function_with(lambda ctx, gradient: gradient * 2.01), x)
    with pytest.raises(RuntimeError, match="must have shape"):
        function_with(lambda ctx, gradient: gradient[:1])(x).sum().backward()
    with pytest.raises(RuntimeError, match="must return 1 gradients"):
        function_with(lambda ctx, gradient: (gradient, gradient))(x).sum().backward()
    y = function_with(once_differentiable(lambda ctx, gradient: gradient * 2))(x)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad((y * y).sum(), x, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("transposed", [False, True])
def test_a_linear_layers_input_may_change_before_backward_only_if_it_had_to_be_copied(transposed):
    weight, x = minidl.ones(1, 3, requires_grad=True), minidl.ones(2, 3, 3)
    total = minidl.nn.functional.linear(x.transpose(1, 2) if transposed else x, weight).sum()
    x.add_(1)
    if transposed:
        total.backward()
        assert weight.grad.tolist() == [[6, 6, 6]]
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()
