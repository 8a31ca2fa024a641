import pytest

import minidl
from minidl.nn import functional as F
from minidl.tensor.autocast import autocast_operands


def test_products_narrow_and_gradients_keep_the_weights_dtype(backend):
    weight, x = minidl.ones(2, 3, requires_grad=True), minidl.ones(4, 3)
    with minidl.autocast(backend.device_type, minidl.bfloat16):
        y = F.linear(x, weight)
        assert F.linear(x.double(), weight.double()).dtype is minidl.float64
        with minidl.autocast(backend.device_type, enabled=False):
            assert F.linear(x, weight).dtype is minidl.float32
    y.sum().backward()
    assert (y.dtype, weight.grad.dtype, weight.grad.tolist()) == (minidl.bfloat16, minidl.float32, [[4] * 3] * 2)


def test_autocast_for_another_device_changes_nothing():
    with minidl.autocast("cuda"):
        assert (minidl.ones(1, 1) @ minidl.ones(1, 1)).dtype is minidl.float32


WRITES = {
    "in place": lambda weight: weight.add_(1),
    "through a view": lambda weight: weight[:].add_(1),
    "through data": lambda weight: weight.data.add_(1),
    "through detach": lambda weight: weight.detach().add_(1),
    "by new data": lambda weight: setattr(weight, "data", weight + 1),
    "by a composite": minidl.tracing.composite(lambda weight: weight.add_(1)),
    "by a compiled function": lambda weight: minidl.compile(lambda: weight.add_(1))(),
    "through DLPack": lambda weight: minidl.from_dlpack(Foreign(weight.detach())).add_(1),
}


class Foreign:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_weights_copy_is_kept_until_any_write(backend, write, compiled):
    weight = minidl.ones(2, requires_grad=True)
    read = minidl.compile(lambda: autocast_operands(weight)[0] * 1, disable=not compiled)
    with minidl.autocast(backend.device_type, minidl.bfloat16), minidl.no_grad():
        assert read().tolist() == [1, 1]
        assert autocast_operands(weight)[0]._buffer() is autocast_operands(weight)[0]._buffer()
        write(weight)
        assert read().tolist() == [2, 2]


def test_an_eager_optimizer_step_renews_the_copies_and_spares_those_that_backward_needs(backend):
    weights = [minidl.ones(2, requires_grad=True) for _ in range(2)]
    with minidl.autocast(backend.device_type, minidl.bfloat16):
        old = autocast_operands(*weights)
        (old[0] + 2 * old[1]).sum().backward()
        minidl.optim.SGD(weights, lr=1).step()
        assert all(weight._storage.low_copy.copied_at == weight._storage.changes for weight in weights)
        assert [copy.tolist() for copy in (*autocast_operands(*weights), *old)] == [[0, 0], [-1, -1], [1, 1], [1, 1]]


@pytest.mark.parametrize("layer", [F.linear, F.conv1d], ids=["linear", "conv1d"])
def test_second_derivatives_reach_the_weight_through_its_copy(backend, layer):
    shape = (1, 2) if layer is F.linear else (1, 2, 1)
    x, weight = (minidl.full(shape, value, requires_grad=True) for value in (3.0, 2.0))
    with minidl.autocast(backend.device_type, minidl.bfloat16):
        y = layer(x, weight)
    (slope,) = minidl.autograd.grad(y.sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert (slope.dtype, weight.grad.dtype, weight.grad.flatten().tolist()) == (minidl.float32,) * 2 + ([4, 4],)
